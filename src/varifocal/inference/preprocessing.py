"""From whatever a caller has to the array that a network takes."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from varifocal.data.images import Header, Picture, Source, as_picture, is_encoded, read_image
from varifocal.inference.metadata import Preprocessing

SIZE_MULTIPLE = 32
DECODED_MARGIN = 2  # at twice the final size, a reduced JPEG gives all but the same detections as a whole one

Size = tuple[int, int]  # width and height


class Prepared(NamedTuple):
    pixels: ndarray  # [H, W, 3], resized RGB of 0..255
    original: Size

    @property
    def resized(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    def to_original(self, boxes: ndarray) -> ndarray:
        """Boxes in the resized image, as boxes in the original. Each axis has its own scale."""
        original = np.array(self.original * 2, np.float32)
        scales = original / np.array(self.resized * 2, np.float32)
        return np.minimum(boxes * scales, original)


def prepare(source: Source, settings: Preprocessing, *, within: Size | None = None, bgr: bool = False) -> Prepared:
    """Decode and resize. `within` is the input size of a graph that has a fixed one.

    Only `Preprocessing.resized` chooses the size, and nothing here takes it to keep the aspect.
    """
    pixels, original = to_picture(source, settings, within=within, bgr=bgr)
    size = settings.resized(original, within)
    match settings.resize:
        case "halving":
            pixels = resized(pixels, size)
        case "torchvision":
            pixels = _resized_as_torchvision(pixels, size)
        case _:
            pixels = cv2.resize(pixels, size)
    return Prepared(pixels, original)


def to_picture(source: Any, settings: Preprocessing, *, within: Size | None = None, bgr: bool = False) -> Picture:
    """A large JPEG is decoded at a fraction of its size, which is several times as fast."""
    if not is_encoded(source):
        return as_picture(source, settings.levels, bgr=bgr)

    def long_side(header: Header) -> float:
        if settings.resize != "halving":
            return max(header.size)
        # Less the half pixel that rounding may have added.
        scales = [(new - 0.5) / old for new, old in zip(settings.resized(header.size, within), header.size)]
        return DECODED_MARGIN * max(scales) * max(header.size)

    return read_image(source, settings.levels, long_side=long_side, on_header=_warn_of_pages)


def _warn_of_pages(header: Header) -> None:
    if header.pages > 1:
        message = "an image has several pages or frames, and only the first is read; `stream(path)` reads them all"
        warnings.warn(message, stacklevel=1)


def _resized_as_torchvision(pixels: ndarray, size: Size) -> ndarray:
    import torch  # OpenCV's positions round otherwise, which moves boxes by hundredths of a pixel

    whole = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(whole, size[::-1], mode="bilinear")[0].permute(1, 2, 0).numpy()


def resized(pixels: ndarray, size: tuple[int, int]) -> ndarray:
    """Bilinear, after halving for as long as that would skip pixels: like area averaging, but faster."""
    while pixels.shape[1] > 2 * size[0] and pixels.shape[0] > 2 * size[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, size)


def padded_shape(values: ndarray) -> tuple[int, int]:
    height, width = (side + -side % SIZE_MULTIPLE for side in values.shape[:2])
    return height, width


def to_batch(images: Sequence[ndarray], settings: Preprocessing) -> ndarray:
    """[H, W, 3] images as one normalised [B, 3, H, W], channels last in memory and padded to the largest."""
    height, width = np.max([padded_shape(image) for image in images], axis=0)
    # Row by row, as NumPy is many times slower along an axis of three.
    batch = np.zeros((len(images), height, 3 * width), np.float32)
    mean = np.tile(np.array(settings.mean, np.float32), width)
    std = np.tile(np.array(settings.std, np.float32), width)
    for padded, image in zip(batch, images):
        rows = image.reshape(len(image), -1)
        length = rows.shape[1]
        target = padded[: len(rows), :length]
        np.subtract(rows, mean[:length], out=target)
        target /= std[:length]
    return batch.reshape(len(images), height, width, 3).transpose(0, 3, 1, 2)
