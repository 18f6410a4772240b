"""Whether a data set's square images were stretched from other frames, as Roboflow does by default."""

import math
from contextlib import suppress

import cv2
import numpy as np
from numpy import ndarray

from varifocal.data.copies.grouping import ROBOFLOW_SUFFIX
from varifocal.data.images import read_image
from varifocal.data.levels import Levels
from varifocal.data.symmetry import Choice
from varifocal.records import DataError, Split

MIN_SQUARE_SHARE = 0.9
MAX_IMAGES = 60
SIDE = 96
BAR_ROWS = 6  # fewer than padding a 4:3 frame leaves on each side
MAX_BAR_RANGE = 4  # of the values in padding, after JPEG
# Contrast across over contrast down. Photos have 0.85 to 1, and 1.17 or more when stretched from 16:9.
NATURAL_ANISOTROPY = 0.75, 1.1


def choose_stretch(split: Split, levels: Levels | None) -> Choice:
    widths, heights = split.sizes.T
    if (widths == heights).mean() < MIN_SQUARE_SHARE:
        return Choice(False, "the images are not all square")

    images = []
    for path in split.paths[:: math.ceil(len(split) / MAX_IMAGES)]:
        with suppress(DataError):  # it is reported when training meets it
            grey = cv2.cvtColor(read_image(path, levels, long_side=SIDE).pixels, cv2.COLOR_RGB2GRAY)
            images.append(cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA))
    if not images or 2 * sum(map(_is_padded, images)) > len(images):
        return Choice(False, "the images were padded to squares")
    if all(map(ROBOFLOW_SUFFIX.search, split.paths)):
        return Choice(True, "Roboflow made the images square")
    lowest, highest = NATURAL_ANISOTROPY
    if lowest <= np.median([_anisotropy(image) for image in images]) <= highest:
        return Choice(False, "the images are square, but do not look stretched")
    return Choice(True, "the images look stretched to squares")


def _is_padded(image: ndarray) -> bool:
    """Whether it has a flat bar on two opposite sides, and on those only."""
    edges = np.r_[:BAR_ROWS, -BAR_ROWS:0]
    return (np.ptp(image[edges]) <= MAX_BAR_RANGE) != (np.ptp(image[:, edges]) <= MAX_BAR_RANGE)


def _anisotropy(image: ndarray) -> float:
    """Narrowing a frame steepens its changes from left to right."""
    down, across = np.gradient(cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1))
    tiny = 1e-6  # a blank image counts as natural
    return math.sqrt((np.square(across).mean() + tiny) / (np.square(down).mean() + tiny))
