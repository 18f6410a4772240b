"""Overlaps between two NumPy arrays of boxes."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import ndarray

PAIRS_AT_ONCE = 100_000


class Touching(NamedTuple):
    """Pairs of boxes that overlap, by rising `first`."""

    first: ndarray
    second: ndarray
    intersections: ndarray
    ious: ndarray


def areas(boxes: ndarray) -> ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersections(a: ndarray, b: ndarray) -> ndarray:
    """Of matching boxes, with broadcasting."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _over_union(shared: ndarray, a: ndarray, b: ndarray) -> ndarray:
    return shared / np.maximum(areas(a) + areas(b) - shared, 1e-12)


def ious(a: ndarray, b: ndarray) -> ndarray:
    """[len(a), len(b)]"""
    return _over_union(intersections(a[:, None], b), a[:, None], b)


def touching(a: ndarray, a_images: ndarray, b: ndarray, b_images: ndarray) -> Touching:
    """Within each image of a whole split. A sweep from left to right keeps crowded images from costing every pair."""
    widest = np.zeros(1 + max(a_images.max(initial=0), b_images.max(initial=0)))
    np.maximum.at(widest, b_images, b[:, 2] - b[:, 0])
    lefts = _sort_keys(b_images, b[:, 0])
    order = np.argsort(lefts, kind="stable")
    lefts = lefts[order]
    by_left = b[order]

    # Each box of `a` can touch only a run of `by_left`.
    run_starts = lefts.searchsorted(_sort_keys(a_images, a[:, 0] - widest[a_images]))
    run_stops = lefts.searchsorted(_sort_keys(a_images, a[:, 2]))
    counts = np.maximum(run_stops - run_starts, 0)
    cuts = counts.cumsum().searchsorted(np.arange(PAIRS_AT_ONCE, counts.sum(), PAIRS_AT_ONCE))
    parts = []
    for start, stop in pairwise([0, *cuts.tolist(), len(a)]):
        own = counts[start:stop]
        first = np.repeat(np.arange(start, stop), own)
        second = np.arange(len(first)) + np.repeat(run_starts[start:stop] - own.cumsum() + own, own)
        shared = intersections(a.take(first, 0), by_left.take(second, 0))
        overlapping = shared > 0
        first = first[overlapping]
        second = second[overlapping]
        shared = shared[overlapping]
        parts.append((first, order[second], shared, _over_union(shared, a.take(first, 0), by_left.take(second, 0))))
    return Touching(*map(np.concatenate, zip(*parts)))


def _sort_keys(images: ndarray, x: ndarray) -> ndarray:
    """Complex numbers, which sort by their first part and then by their second."""
    return np.column_stack([images, x]).astype(np.float64, copy=False).view(np.complex128)[:, 0]
