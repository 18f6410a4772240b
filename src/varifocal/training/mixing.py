"""Stronger augmentation, for a run that will see its images so often that it would learn them by heart."""

import cv2
import numpy as np
from numpy import ndarray

from varifocal.training.augmentation import Example, clipped, reframed

# The lengths of a whole run at which mixing begins and is at full strength. A shorter run has more to learn than that.
RAMP_EPOCHS = 60, 120
RAMP_STEPS = 1000, 2000
CLOSE_AT = 0.8  # of the way through; a run ends on images like those that it will be shown
MOSAIC_SHARE = 0.5  # of the crops, at full strength
MIXUP_SHARE = 0.25
EXTRA_ZOOM = 0.8, 1.15  # a crop has little room for its object to grow
MAX_ASPECT = 1.3
MOSAIC_CUT = 0.4, 0.6  # of the crop's side
OFF_CENTRE = 0.15  # of a strip's width: how far its object may lie from its middle


def strength_at(step: int, steps_per_epoch: int, progress: float) -> float:
    """From 0 to 1, by the run's length. That is judged from its pace, as a run may be given minutes and not steps."""
    if not 0 < progress < CLOSE_AT:
        return 0.0
    total_steps = step / progress
    by_epochs = np.interp(total_steps / steps_per_epoch, RAMP_EPOCHS, [0, 1])
    by_steps = np.interp(total_steps, RAMP_STEPS, [0, 1])
    return float(min(by_epochs, by_steps))


def distorted(example: Example, strength: float, rng: np.random.Generator) -> Example:
    """A whole image, zoomed further and with other proportions."""
    zoom = rng.uniform(*EXTRA_ZOOM)
    aspect = MAX_ASPECT ** rng.uniform(-0.5, 0.5)
    factors = np.array([zoom * aspect, zoom / aspect]) ** strength
    width, height = np.ceil(factors * example.size).astype(int).tolist()
    return reframed(example, (width, height))


def padded(crop: Example, colour: tuple[float, ...]) -> Example:
    """With pixels all over its frame."""
    left, top = crop.corner
    right = crop.size[0] - left - crop.pixels.shape[1]
    bottom = crop.size[1] - top - crop.pixels.shape[0]
    pixels = cv2.copyMakeBorder(crop.pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour)
    return crop._replace(pixels=pixels, corner=(0, 0))


def mixed(first: Example, second: Example, rng: np.random.Generator) -> Example:
    """Two padded crops of one size: side by side (mosaic), or one seen through the other (mixup)."""
    if rng.random() * (MOSAIC_SHARE + MIXUP_SHARE) >= MOSAIC_SHARE:
        return _with_objects_of(first, second, cv2.addWeighted(first.pixels, 0.5, second.pixels, 0.5, 0))
    axis = int(rng.integers(2))
    side = first.size[axis]
    cut = int(side * rng.uniform(*MOSAIC_CUT))
    first = _strip(first, axis, 0, cut, rng)
    second = _strip(second, axis, cut, side, rng)
    return _with_objects_of(first, second, np.concatenate([first.pixels, second.pixels], 1 - axis))


def _strip(crop: Example, axis: int, start: int, stop: int, rng: np.random.Generator) -> Example:
    """The part around one of its objects, moved to lie from `start` to `stop`. `axis` is 0 for x and 1 for y."""
    length = stop - start
    middle = crop.size[axis] / 2
    objects = crop.boxes[~crop.is_crowd]
    if len(objects):
        middle = rng.choice(objects)[axis::2].mean()
    middle += length * rng.uniform(-OFF_CENTRE, OFF_CENTRE)
    source = int(np.clip(middle - length / 2, 0, crop.size[axis] - length))

    moved = crop.boxes.copy()
    moved[:, axis::2] += start - source
    window = np.array([0, 0, *crop.size])
    window[axis::2] = start, stop
    pixels = crop.pixels.take(range(source, source + length), 1 - axis)
    return clipped(crop._replace(pixels=pixels, boxes=moved), window)


def _with_objects_of(first: Example, second: Example, pixels: ndarray) -> Example:
    return first._replace(
        pixels=pixels,
        boxes=np.concatenate([first.boxes, second.boxes]),
        labels=np.concatenate([first.labels, second.labels]),
        is_crowd=np.concatenate([first.is_crowd, second.is_crowd]),
    )
