"""One training example from one image."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from varifocal.inference.card import Preprocessing
from varifocal.inference.preprocessing import normalised, resized
from varifocal.overlaps import areas
from varifocal.training.sampling import Pick

MIN_VISIBLE = 0.8  # an object cut down to less is neither taught nor punished
TONE = 0.15


class Example(NamedTuple):
    values: ndarray  # [H, W, 3]: uint8 pixels at first, and normalised in the end
    boxes: ndarray
    labels: ndarray
    crowd: ndarray  # for each box, whether it only marks a region to ignore


def whole(source: Example, size: tuple[int, int], settings: Preprocessing) -> Example:
    """Just as in prediction."""
    scaled = settings.resized(size)
    values = normalised(resized(source.values, scaled), settings)
    return source._replace(values=values, boxes=source.boxes * np.tile(np.divide(scaled, size), 2))


def cropped(
    source: Example, size: tuple[int, int], settings: Preprocessing, canvas: tuple[int, int], pick: Pick
) -> Example:
    """Zoomed, moved and toned at random, on a canvas that it fills where it can and that holds the chosen object."""
    rng = pick.rng
    width, height = (max(1, round(side * pick.scale)) for side in size)
    spare = np.subtract(canvas, (width, height))
    low, high = np.minimum(spare, 0), np.maximum(spare, 0)
    if pick.focus is not None:
        box = source.boxes[pick.focus] * pick.scale
        low, high = np.clip([-box[:2], canvas - box[2:]], low, high)
    left, top = (low + rng.random(2) * (high - low)).round().astype(int).tolist()
    x, y = max(left, 0), max(top, 0)
    crop = resized(source.values, (width, height))[y - top : canvas[1] - top, x - left : canvas[0] - left]
    gains = np.exp(rng.uniform(-TONE, TONE) + rng.uniform(-TONE, TONE, 3) / 4)
    tones = (255 * np.linspace(0, 1, 256)[:, None] ** math.exp(rng.uniform(-TONE, TONE)) * gains).clip(0, 255)
    below, right = canvas[1] - y - crop.shape[0], canvas[0] - x - crop.shape[1]
    values = cv2.copyMakeBorder(normalised(crop, settings, tones), y, below, x, right, cv2.BORDER_CONSTANT)

    moved = source.boxes * np.tile(np.divide((width, height), size), 2) + [left, top, left, top]
    boxes = moved.clip(0, canvas * 2)
    visible = areas(boxes) / areas(moved)
    keep = visible > 0
    return Example(values, boxes[keep], source.labels[keep], (source.crowd | (visible < MIN_VISIBLE))[keep])


def mirrored(source: Example, size: tuple[int, int], axis: int) -> Example:
    boxes = source.boxes.copy()
    boxes[:, [axis, axis + 2]] = size[axis] - boxes[:, [axis + 2, axis]]
    return source._replace(values=cv2.flip(source.values, 1 - axis), boxes=boxes)
