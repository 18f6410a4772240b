"""Overlaps between every pair from two NumPy arrays of boxes."""

import numpy as np
from numpy import ndarray


def areas(boxes: ndarray) -> ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(a: ndarray, b: ndarray) -> ndarray:
    width = np.minimum(a[:, 2, None], b[:, 2]) - np.maximum(a[:, 0, None], b[:, 0])
    height = np.minimum(a[:, 3, None], b[:, 3]) - np.maximum(a[:, 1, None], b[:, 1])
    return width.clip(0) * height.clip(0)


def ious(a: ndarray, b: ndarray) -> ndarray:
    shared = intersections(a, b)
    return shared / np.maximum(areas(a)[:, None] + areas(b) - shared, 1e-12)
