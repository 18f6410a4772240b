"""The image size that a data set needs."""

import numpy as np
from numpy import ndarray

from varifocal.records import CROWD, Split

SMALL_OBJECT = 18  # pixels that we want across all but the smallest tenth of the objects
FEW_OBJECTS = 20  # a class with fewer counts for less, so that one stray label cannot set the size
MIN_LEARNABLE = 4  # pixels across; half a cell of the finest level
SMALLEST, LARGEST = 256, 1344


def relative_sizes(split: Split) -> ndarray:
    """Each box's side, as a square of its area, over its image's long side. NaN for a crowd."""
    sides = np.sqrt((split.boxes[:, 2:] - split.boxes[:, :2]).prod(1))
    long_sides = split.sizes.max(1)[split.box_images()]
    return np.where((split.kinds != CROWD) & (long_sides > 0), sides / long_sides.clip(1), np.nan)


def suitable_size(split: Split) -> int:
    """The long side, a multiple of 32, at which small objects show. Images are enlarged only for tiny ones."""
    relative, native = relative_sizes(split), float(np.median(split.sizes.max(1)))
    if not (known := ~np.isnan(relative)).any():
        return SMALLEST
    # AP counts every class alike, so a rare class of small objects matters as much as a common one.
    labels = split.labels[known]
    weights = 1 / np.bincount(labels)[labels].clip(FEW_OBJECTS)
    needed = SMALL_OBJECT / np.quantile(relative[known], 0.1, weights=weights, method="inverted_cdf")
    size = min(max(needed, SMALLEST), max(native, needed / 2), LARGEST)
    return max(64, 32 * round(size / 32))
