"""One training example from one image. Pixels stay uint8 throughout."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from varifocal.inference.preprocessing import resized
from varifocal.overlaps import areas
from varifocal.training.sampling import Pick

MIN_VISIBLE = 0.8  # an object cut down to less is neither taught nor punished
PLAIN_TONES = np.arange(256.0).repeat(3).reshape(256, 3)


class Example(NamedTuple):
    pixels: ndarray  # [H, W, 3], uint8 RGB
    size: tuple[int, int]  # the width and height of the frame that the boxes are in
    boxes: ndarray
    labels: ndarray
    is_crowd: ndarray  # for each box, whether it only marks a region to ignore
    corner: tuple[int, int] = (0, 0)  # of a crop's pixels within that frame; until then, they stretch over all of it


def reframed(example: Example, size: tuple[int, int]) -> Example:
    """In a frame of another size. The pixels follow when they are next scaled."""
    return example._replace(size=size, boxes=example.boxes * np.tile(np.divide(size, example.size), 2))


def scaled(example: Example, size: tuple[int, int]) -> Example:
    return reframed(example, size)._replace(pixels=resized(example.pixels, size))


def mirrored(example: Example, axis: int) -> Example:
    """`axis` is 0 for x and 1 for y."""
    boxes = example.boxes.copy()
    boxes[:, [axis, axis + 2]] = example.size[axis] - boxes[:, [axis + 2, axis]]
    return example._replace(pixels=cv2.flip(example.pixels, 1 - axis), boxes=boxes)


def cropped(example: Example, canvas: tuple[int, int], pick: Pick) -> Example:
    """Zoomed and moved at random, on a canvas that it fills where it can and that holds the chosen object."""
    width, height = (max(1, round(side * pick.scale)) for side in example.size)
    spare = np.subtract(canvas, (width, height))
    min_shift = np.minimum(spare, 0)
    max_shift = np.maximum(spare, 0)
    if pick.focus is not None:
        box = example.boxes[pick.focus] * pick.scale
        min_shift, max_shift = np.clip([-box[:2], canvas - box[2:]], min_shift, max_shift)
    shift = min_shift + pick.rng.random(2) * (max_shift - min_shift)
    left, top = shift.round().astype(int).tolist()

    zoomed = scaled(example, (width, height))
    pixels = zoomed.pixels[max(-top, 0) : canvas[1] - top, max(-left, 0) : canvas[0] - left]
    moved = np.add(zoomed.boxes, [left, top, left, top])
    corner = max(left, 0), max(top, 0)
    return clipped(Example(pixels, canvas, moved, example.labels, example.is_crowd, corner), np.array([0, 0, *canvas]))


def clipped(example: Example, window: ndarray) -> Example:
    """With its boxes cut to the `xyxy` window."""
    boxes = example.boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
    visible = areas(boxes) / areas(example.boxes)
    keep = visible > 0
    is_crowd = example.is_crowd | (visible < MIN_VISIBLE)
    return example._replace(boxes=boxes[keep], labels=example.labels[keep], is_crowd=is_crowd[keep])


def random_tones(strength: float, rng: np.random.Generator) -> ndarray:
    """[256, 3]: what each value of each channel becomes, under another brightness, colour balance and gamma."""
    brightness = rng.uniform(-strength, strength)
    balance = rng.uniform(-strength, strength, 3) / 4
    gamma = math.exp(rng.uniform(-strength, strength))
    curve = np.linspace(0, 1, 256)[:, None] ** gamma
    return (255 * curve * np.exp(brightness + balance)).clip(0, 255)
