"""Short descriptions of images, whose dot product says how alike two are.

An image's descriptor is the coarse pattern of its centre, without brightness or contrast. One image of a pair is seen
through a few small shifts, zooms and rotations, and the other through the eight flips and quarter turns. A view is one
of each, numbered as `move * len(FLIPS) + flip`.

Coordinates run from -1 to 1 across an image, and a transform is a 3x3 matrix.
"""

from functools import cache
from itertools import product
from typing import Literal

import numpy as np
from numpy import ndarray

CENTRE = 0.7  # of each side; crops and rotations change what lies outside
GRID = 6  # samples along each side of the centre
LENGTH = GRID**2
COARSE_SIDE = 16  # of the thumbnail that they are taken from


def _moves() -> ndarray:
    steps = (0, -0.12, 0.12)
    small_turns = product((0, -12, 12), (1, 0.82), steps, steps)
    large_turns = product((-24, 24, -36, 36), (1, 0.82), [0], [0])
    moves = []
    for degrees, zoom, x, y in (*small_turns, *large_turns):
        cosine = zoom * np.cos(np.radians(degrees))
        sine = zoom * np.sin(np.radians(degrees))
        moves.append([[cosine, -sine, x], [sine, cosine, y], [0, 0, 1]])
    return np.array(moves)


def _flips() -> ndarray:
    mirrors = [np.diag([x, y, 1.0]) for x, y in product((1, -1), repeat=2)]
    return np.array(mirrors + [mirror[[1, 0, 2]] for mirror in mirrors])


MOVES = _moves()  # the first of each is the identity
FLIPS = _flips()


def transform_of(view: int) -> ndarray:
    """From a place in a candidate's second image to the same place in its first."""
    moved, flipped = divmod(view, len(FLIPS))
    return MOVES[moved] @ FLIPS[flipped].T


def is_flipped(view: int) -> bool:
    return view % len(FLIPS) != 0


def describe(coarse: ndarray, through: Literal["moves", "flips"]) -> ndarray:
    """[images, transforms, LENGTH], of unit length, or zero for a blank image."""
    descriptors = (coarse @ _projection(through)).reshape(len(coarse), -1, LENGTH)
    lengths = np.sqrt(np.einsum("itd,itd->it", descriptors, descriptors))
    return descriptors / np.maximum(lengths, 0.1)[..., None]


@cache
def _projection(through: str) -> ndarray:
    """Blurring, sampling and the cosine transform are all linear, so one matrix does them for every view."""
    transforms = {"moves": MOVES, "flips": FLIPS}[through]
    samples = CENTRE * _cell_centres(GRID)
    places = samples @ transforms[:, :2, :2].transpose(0, 2, 1) + transforms[:, None, :2, 2]
    distances = np.linalg.norm(places[:, :, None] - _cell_centres(COARSE_SIDE), axis=-1)
    blur = np.exp(-0.5 * (distances / (0.8 * CENTRE / GRID)) ** 2)
    blur /= blur.sum(-1, keepdims=True)

    frequencies = np.arange(GRID)
    cosines = np.cos(np.pi * frequencies[:, None] * (frequencies + 0.5) / GRID)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    # Photographs are mostly slow gradients, which say little. This also removes the brightness.
    emphasis = np.hypot(frequencies[:, None], frequencies).reshape(-1, 1)
    basis = emphasis * np.kron(cosines, cosines)
    return (basis @ blur).reshape(-1, COARSE_SIDE**2).T.astype(np.float32)


def _cell_centres(side: int) -> ndarray:
    """[side * side, 2], as x and y, row after row."""
    steps = (2 * np.arange(side) + 1) / side - 1
    return np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
