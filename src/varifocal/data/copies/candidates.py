"""Proposing pairs of images that may be near-copies, in about linear time.

A pair's score is the best correlation of its descriptors over all views. In a small set every pair is scored. In a
large one, an image is scored against its neighbours by name, and against what an inverted index finds for it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.console import progress_bar
from varifocal.data.copies.descriptors import COARSE_SIDE, FLIPS, LENGTH, MOVES, describe
from varifocal.data.copies.thumbnails import shrink

MIN_SCORE = 0.7
NEIGHBOURS = 8  # kept for each image
ALL_PAIRS = 1024  # up to this many images, each is compared with every other
NAME_BLOCK = 32  # with more, those that sort together are, as frames and exported copies usually do
IMAGES_AT_ONCE = 2048
ROWS_AT_ONCE = 16
MAX_IN_CELL = 4096  # a fuller cell holds copies of one picture, and any of them will do

# A symmetrical picture fits several ways. Unflipped is the likelier, and unmoved the likeliest.
PREFERENCE = np.zeros((len(MOVES), len(FLIPS)), np.float32)
PREFERENCE[:, 0] = 0.03
PREFERENCE[0, 0] = 0.06


class Candidates(NamedTuple):
    first: ndarray
    second: ndarray
    scores: ndarray
    views: ndarray  # for `transform_of`


def find_candidates(thumbnails: ndarray, images: ndarray) -> Candidates:
    """Pairs of places in `images`, which is in the order of their names. The best come first, and each comes once."""
    coarse = shrink(thumbnails[images], COARSE_SIDE).reshape(len(images), -1)
    if len(images) <= ALL_PAIRS:
        parts = [_compare_all(coarse, 0)]
    else:
        parts = _compare_many(coarse)
    first, second, scores, views = map(np.concatenate, zip(*parts))
    best_first = np.argsort(-scores, kind="stable")
    pair_numbers = np.minimum(first, second) * len(images) + np.maximum(first, second)
    _, unique = np.unique(pair_numbers[best_first], return_index=True)
    rows = best_first[np.sort(unique)]
    return Candidates(first[rows], second[rows], scores[rows], views[rows])


def _compare_all(coarse: ndarray, offset: int) -> Candidates:
    """Every pair of these images, the first of which has the place `offset`."""
    count = len(coarse)
    moved = describe(coarse, "moves")
    flipped = describe(coarse, "flips")
    columns = np.ascontiguousarray(flipped.transpose(2, 1, 0)).reshape(LENGTH, -1)
    scores = np.empty((count, count), np.float32)
    for start in range(0, count, ROWS_AT_ONCE):
        rows = moved[start : start + ROWS_AT_ONCE]
        correlations = rows.reshape(-1, LENGTH) @ columns
        scores[start : start + ROWS_AT_ONCE] = correlations.reshape(len(rows), -1, count).max(1)
    np.fill_diagonal(scores, -1)

    wanted = np.eye(count, k=1, dtype=bool)  # in the order of the names, this is the next frame
    nearest = np.argsort(-scores, axis=1)[:, :NEIGHBOURS]
    np.put_along_axis(wanted, nearest, True, axis=1)
    first, second = np.nonzero(wanted & (scores >= MIN_SCORE))
    by_view = moved[first] @ flipped[second].transpose(0, 2, 1) + PREFERENCE
    views = by_view.reshape(len(first), PREFERENCE.size).argmax(1)
    return Candidates(offset + first, offset + second, scores[first, second], views)


def _compare_many(coarse: ndarray) -> list[Candidates]:
    parts = []
    with progress_bar() as bar:
        task = bar.add_task("Comparing images", total=len(coarse), note="")
        index = _Index(coarse)
        for images in _chunks(np.arange(len(coarse))):
            parts.append(index.search(images, describe(coarse[images], "moves")))
            for block in images[::NAME_BLOCK].tolist():  # they overlap, so that no neighbours are parted
                parts.append(_compare_all(coarse[block : block + NAME_BLOCK + NEIGHBOURS], block))
            bar.advance(task, len(images))
    return parts


class _Index:
    """Every image's flipped descriptors, each in the cell of the nearest of some that were drawn at random."""

    def __init__(self, coarse: ndarray) -> None:
        self.entries = describe(coarse, "flips").reshape(-1, LENGTH)
        count = math.isqrt(len(self.entries))  # finding a cell then costs as much as searching it
        self.centres = np.random.default_rng(0).choice(self.entries, count, replace=False)
        self.members = [members[:MAX_IN_CELL] for members in self._by_cell(self.entries)]

    def search(self, images: ndarray, moved: ndarray) -> Candidates:
        """Each move of each image proposes the best entry of another image in its own cell."""
        queries = moved.reshape(-1, LENGTH)
        owners = np.repeat(images, len(MOVES))
        best = np.zeros(len(queries), np.int64)
        scores = np.zeros(len(queries), np.float32)
        for cell_rows, members in zip(self._by_cell(queries), self.members):
            if not len(members):
                continue
            for rows in _chunks(cell_rows):
                correlations = queries[rows] @ self.entries[members].T
                correlations[owners[rows, None] == members // len(FLIPS)] = 0
                nearest = correlations.argmax(1)
                best[rows] = members[nearest]
                scores[rows] = correlations[np.arange(len(rows)), nearest]

        others, flips = np.divmod(best, len(FLIPS))
        views = np.tile(np.arange(len(MOVES)), len(images)) * len(FLIPS) + flips
        preferred = (scores + PREFERENCE.ravel()[views]).reshape(len(images), -1)
        rows = (np.argsort(-preferred, axis=1)[:, :NEIGHBOURS] + len(MOVES) * np.arange(len(images))[:, None]).ravel()
        rows = rows[scores[rows] >= MIN_SCORE]
        return Candidates(owners[rows], others[rows], scores[rows], views[rows])

    def _by_cell(self, descriptors: ndarray) -> list[ndarray]:
        """For each cell, the rows that fall in it."""
        cells = np.concatenate([(chunk @ self.centres.T).argmax(1) for chunk in _chunks(descriptors)])
        ends = np.bincount(cells, minlength=len(self.centres)).cumsum()
        return np.split(np.argsort(cells, kind="stable"), ends[:-1])


def _chunks(rows: ndarray) -> Iterator[ndarray]:
    for start in range(0, len(rows), IMAGES_AT_ONCE):
        yield rows[start : start + IMAGES_AT_ONCE]
