"""From whatever a caller has to the array that a network takes."""

import os
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy import ndarray
from PIL import Image

from varifocal.data import images
from varifocal.data.images import Picture
from varifocal.inference.card import Preprocessing

SIZE_MULTIPLE = 32
Source = str | os.PathLike[str] | Image.Image | ndarray | torch.Tensor | Picture


class Prepared(NamedTuple):
    values: ndarray  # [H, W, 3], float32, normalised and padded
    resized: tuple[int, int]  # the width and height before padding
    original: tuple[int, int]


def to_picture(source: Any, settings: Preprocessing, *, whole: bool = False) -> Picture:
    if isinstance(source, Picture):
        return source
    if isinstance(source, str | os.PathLike):
        # At twice the final size, a reduced JPEG gives all but the same detections as a whole one.
        reduced = settings.resize == "area" and not whole
        return images.read_image(source, settings.levels, long_side=2 * settings.long_side if reduced else None)
    if isinstance(source, Image.Image):
        return images.from_pillow(source, settings.levels)
    if isinstance(source, torch.Tensor):
        source = source.float() if source.is_floating_point() else source
        channels_first = source.ndim == 3 and source.shape[0] in (1, 3, 4)
        source = (source.permute(1, 2, 0) if channels_first else source).numpy(force=True)
    if not isinstance(source, ndarray):
        raise TypeError(f"expected a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    fractions = source.dtype.kind == "f" and source.max(initial=0) <= 1.001
    pixels = images.from_array(source, None if fractions else settings.levels)
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]))


def resized(pixels: ndarray, size: tuple[int, int]) -> ndarray:
    """Bilinear, after halving for as long as that would skip pixels: like area averaging, but faster."""
    while pixels.shape[1] > 2 * size[0] and pixels.shape[0] > 2 * size[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, size)


def normalised(pixels: ndarray, settings: Preprocessing, tones: ndarray | None = None) -> ndarray:
    """`tones` is [256, 3], and replaces each value on the way."""
    tones = np.arange(256)[:, None] if tones is None else tones
    return cv2.LUT(pixels, ((tones - settings.mean) / np.array(settings.std)).astype(np.float32)[None])


def padded(values: ndarray) -> ndarray:
    below, right = (-side % SIZE_MULTIPLE for side in values.shape[:2])
    return cv2.copyMakeBorder(values, 0, below, 0, right, cv2.BORDER_CONSTANT) if below or right else values


def prepare(source: Source, settings: Preprocessing) -> Prepared:
    pixels, original = to_picture(source, settings)
    rounding = 0 if settings.resize == "torchvision" else 0.5
    width, height = (max(1, int(side * settings.scale(original) + rounding)) for side in original)
    if settings.resize == "torchvision":
        whole = torch.from_numpy(normalised(pixels, settings)).permute(2, 0, 1)[None]
        values = torch.nn.functional.interpolate(whole, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()
    else:
        resize = resized if settings.resize == "area" else cv2.resize
        values = normalised(resize(pixels, (width, height)), settings)
    return Prepared(padded(values), (width, height), original)
