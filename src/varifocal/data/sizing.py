"""The image size that a data set needs."""

import numpy as np
from numpy import ndarray

from varifocal.overlaps import areas
from varifocal.records import CROWD, Split

SIDES_WANTED = {0.1: 18, 0.5: 34}  # pixels across, for the object at each of these quantiles of size
FEW_OBJECTS = 20  # a class with fewer counts for less, so that one stray label cannot set the size
MIN_LEARNABLE = 4  # pixels across; half a cell of the finest level
SMALLEST = 256
LARGEST = 1344


def relative_sizes(split: Split) -> ndarray:
    """Each box's side, as a square of its area, over its image's long side. NaN for a crowd."""
    sides = np.sqrt(areas(split.boxes))
    long_sides = split.sizes.max(1)[split.box_images()]
    return np.where((split.kinds != CROWD) & (long_sides > 0), sides / long_sides.clip(1), np.nan)


def class_shares(labels: ndarray) -> ndarray:
    """A weight for each object, under which all classes count alike, as they do in AP."""
    return 1 / np.bincount(labels)[labels].clip(FEW_OBJECTS)


def suitable_size(split: Split, detail: float = 1.0) -> int:
    """The long side, a multiple of 32, at which objects show well. Images are enlarged only for tiny ones."""
    relative = relative_sizes(split)
    known = ~np.isnan(relative)
    if not known.any():
        return SMALLEST
    weights = class_shares(split.labels[known])
    quantiles = np.quantile(relative[known], list(SIDES_WANTED), weights=weights, method="inverted_cdf")
    for_small, for_typical = np.divide(list(SIDES_WANTED.values()), quantiles)
    wanted = detail * max(for_small, for_typical, SMALLEST)
    native = float(np.median(split.sizes.max(1)))
    allowed = max(native, for_small / 2)
    size = min(wanted, allowed, LARGEST)
    return max(64, 32 * round(size / 32))
