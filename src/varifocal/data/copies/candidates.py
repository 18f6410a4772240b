"""Proposing pairs of images that may be near-copies, in about linear time.

An image's descriptor is the coarse pattern of its centre, without brightness or contrast. One image of a pair is seen
through a few small shifts, zooms and rotations, and the other through the eight flips and quarter turns. The pair's
score is the best correlation among these views.

Coordinates run from -1 to 1 across an image, and a transform is a 3x3 matrix.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.console import progress_bar
from varifocal.data.copies.thumbnails import shrink

CENTRE = 0.7  # of each side; crops and rotations change what lies outside
GRID = 6  # samples along each side of the centre
COARSE_SIDE = 16  # of the thumbnail that they are taken from
MIN_SCORE = 0.7
NEIGHBOURS = 8  # kept for each image in each block
ALL_PAIRS = 1024  # up to this many images, each is compared with every other
BLOCK = 192  # with more, only within blocks of this size
ROWS_AT_ONCE = 16


class Candidates(NamedTuple):
    first: ndarray
    second: ndarray
    scores: ndarray
    views: ndarray  # for `transform_of`


def _views() -> ndarray:
    steps = (0, -0.12, 0.12)
    small_turns = product((0, -12, 12), (1, 0.82), steps, steps)
    large_turns = product((-24, 24, -36, 36), (1, 0.82), [0], [0])
    views = []
    for degrees, zoom, x, y in (*small_turns, *large_turns):
        cosine = zoom * np.cos(np.radians(degrees))
        sine = zoom * np.sin(np.radians(degrees))
        views.append([[cosine, -sine, x], [sine, cosine, y], [0, 0, 1]])
    return np.array(views)


def _flips() -> ndarray:
    mirrors = [np.diag([x, y, 1.0]) for x, y in product((1, -1), repeat=2)]
    return np.array(mirrors + [mirror[[1, 0, 2]] for mirror in mirrors])


VIEWS = _views()  # the first of each is the identity
FLIPS = _flips()


def transform_of(view: int) -> ndarray:
    """From a place in a candidate's second image to the same place in its first."""
    moved, flipped = divmod(view, len(FLIPS))
    return VIEWS[moved] @ FLIPS[flipped].T


def find_candidates(thumbnails: ndarray, images: ndarray) -> Candidates:
    """Pairs of places in `images`, which is in the order of their names. The best come first, and each comes once."""
    coarse = shrink(thumbnails[images], COARSE_SIDE).reshape(len(images), -1)
    blocks = list(_blocks(coarse))
    parts = []
    with progress_bar() as bar:
        task = bar.add_task("Comparing images", total=len(blocks), note="")
        for block in blocks:
            parts.extend(_compare_within(block, coarse[block]))
            bar.advance(task)
    first, second, scores, views = map(np.concatenate, zip(*parts))
    best_first = np.argsort(-scores, kind="stable")
    pair_numbers = np.minimum(first, second) * len(images) + np.maximum(first, second)
    _, unique = np.unique(pair_numbers[best_first], return_index=True)
    rows = best_first[np.sort(unique)]
    return Candidates(first[rows], second[rows], scores[rows], views[rows])


def _blocks(coarse: ndarray) -> Iterator[ndarray]:
    """Sets of images within which all pairs are compared."""
    name_order = np.arange(len(coarse))
    if len(coarse) <= ALL_PAIRS:
        yield name_order
        return
    # Frames and exported copies usually sort together. Blocks overlap, so that no neighbours are parted.
    for start in range(0, len(coarse), BLOCK):
        yield name_order[start : start + BLOCK + NEIGHBOURS]
    plain = _describe(coarse, "flips")[:, 0]
    rng = np.random.default_rng(0)
    for features in plain, plain, _without_orientation(plain), _without_orientation(plain):
        yield from _halve(name_order, features, rng)


def _without_orientation(descriptors: ndarray) -> ndarray:
    """A flip changes the signs of cosine coefficients, and a quarter turn transposes them."""
    strengths = np.abs(descriptors).reshape(-1, GRID, GRID)
    return (strengths + strengths.transpose(0, 2, 1)).reshape(len(descriptors), -1)


def _halve(images: ndarray, features: ndarray, rng: np.random.Generator) -> Iterator[ndarray]:
    """The leaves of a random projection tree, which tends to keep like images together."""
    if len(images) <= BLOCK:
        yield images
        return
    one, other = features[rng.choice(images, 2, replace=False)]
    order = np.argsort(features[images] @ (one - other), kind="stable")
    for half in np.array_split(images[order], 2):
        yield from _halve(half, features, rng)


def _compare_within(block: ndarray, coarse: ndarray) -> Iterator[Candidates]:
    count = len(block)
    moved = _describe(coarse, "views")
    flipped = _describe(coarse, "flips")
    columns = np.ascontiguousarray(flipped.transpose(2, 1, 0)).reshape(GRID**2, -1)
    scores = np.empty((count, count), np.float32)
    for start in range(0, count, ROWS_AT_ONCE):
        rows = moved[start : start + ROWS_AT_ONCE]
        correlations = rows.reshape(-1, GRID**2) @ columns
        scores[start : start + ROWS_AT_ONCE] = correlations.reshape(len(rows), -1, count).max(1)
    np.fill_diagonal(scores, -1)

    wanted = np.eye(count, k=1, dtype=bool)  # in the order of the names, this is the next frame
    nearest = np.argsort(-scores, axis=1)[:, :NEIGHBOURS]
    np.put_along_axis(wanted, nearest, True, axis=1)
    first, second = np.nonzero(wanted & (scores >= MIN_SCORE))
    correlations = moved[first] @ flipped[second].transpose(0, 2, 1)
    correlations[:, 0, 0] += 0.02  # a symmetrical picture fits several ways, and unmoved is the likeliest
    views = correlations.reshape(len(first), len(VIEWS) * len(FLIPS)).argmax(1)
    yield Candidates(block[first], block[second], scores[first, second], views)


def _describe(coarse: ndarray, through: str) -> ndarray:
    """[images, transforms, GRID * GRID], of unit length, or zero for a blank image."""
    descriptors = (coarse @ _projection(through)).reshape(len(coarse), -1, GRID**2)
    lengths = np.sqrt(np.einsum("itd,itd->it", descriptors, descriptors))
    return descriptors / np.maximum(lengths, 0.1)[..., None]


@cache
def _projection(through: str) -> ndarray:
    """Blurring, sampling and the cosine transform are all linear, so one matrix does them for every view."""
    transforms = {"views": VIEWS, "flips": FLIPS}[through]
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
