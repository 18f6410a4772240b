"""From whatever a caller has to the array that a network takes."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import cv2
import numpy as np
from numpy import ndarray
from PIL import Image

from varifocal.data import images
from varifocal.data.images import Picture
from varifocal.inference.card import Preprocessing

if TYPE_CHECKING:
    from torch import Tensor

SIZE_MULTIPLE = 32
Source = Union[str, os.PathLike[str], Image.Image, ndarray, "Tensor", Picture]


class Prepared(NamedTuple):
    pixels: ndarray  # [H, W, 3], resized RGB of 0..255
    original: tuple[int, int]  # width and height

    @property
    def resized(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]


def to_picture(source: Any, settings: Preprocessing, *, whole: bool = False) -> Picture:
    if isinstance(source, Picture):
        return source
    if isinstance(source, str | os.PathLike):
        # At twice the final size, a reduced JPEG gives all but the same detections as a whole one.
        reduced = settings.resize == "halving" and not whole
        return images.read_image(source, settings.levels, long_side=2 * settings.long_side if reduced else None)
    return images.as_picture(source, settings.levels)


def resized(pixels: ndarray, size: tuple[int, int]) -> ndarray:
    """Bilinear, after halving for as long as that would skip pixels: like area averaging, but faster."""
    while pixels.shape[1] > 2 * size[0] and pixels.shape[0] > 2 * size[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, size)


def normalised(pixels: ndarray, settings: Preprocessing, tones: ndarray | None = None) -> ndarray:
    """`tones` is [256, 3], and replaces each value on the way."""
    if pixels.dtype != np.uint8:
        return (pixels - np.array(settings.mean, np.float32)) / np.array(settings.std, np.float32)
    tones = np.arange(256)[:, None] if tones is None else tones
    return cv2.LUT(pixels, ((tones - settings.mean) / np.array(settings.std)).astype(np.float32)[None])


def padded_shape(values: ndarray) -> tuple[int, int]:
    height, width = (side + -side % SIZE_MULTIPLE for side in values.shape[:2])
    return height, width


def stacked(images: Sequence[ndarray]) -> ndarray:
    """Normalised [H, W, 3] images as one channels-last batch, padded to the largest."""
    batch = np.zeros((len(images), *np.max([padded_shape(image) for image in images], 0), 3), np.float32)
    for target, image in zip(batch, images):
        target[: image.shape[0], : image.shape[1]] = image
    return batch.transpose(0, 3, 1, 2)


def prepare(source: Source, settings: Preprocessing) -> Prepared:
    pixels, original = to_picture(source, settings)
    width, height = settings.resized(original)
    if settings.resize == "torchvision":
        import torch  # OpenCV's positions round otherwise, which moves boxes by hundredths of a pixel

        whole = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
        pixels = torch.nn.functional.interpolate(whole, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()
    else:
        pixels = (resized if settings.resize == "halving" else cv2.resize)(pixels, (width, height))
    return Prepared(pixels, original)
