"""Detections over a whole split."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.detections import Detections
from varifocal.records import Split


class Scored(NamedTuple):
    """Image after image, and by falling score within each."""

    images: ndarray
    boxes: ndarray
    scores: ndarray
    labels: ndarray
    probabilities: ndarray

    @classmethod
    def of(cls, found: Sequence[Detections]) -> Scored:
        images = np.repeat(np.arange(len(found)), [len(each) for each in found])
        boxes, scores, labels, chances = (np.concatenate([getattr(f, name) for f in found]) for name in cls._fields[1:])
        return cls(images, boxes.astype(np.float64), scores.astype(np.float64), labels, chances)

    def where(self, rows: ndarray | slice) -> Scored:
        return Scored(*(column[rows] for column in self))

    def sorted(self) -> Scored:
        return self.where(np.lexsort((-self.scores, self.images)))

    def rows(self, image: int) -> slice:
        return slice(*np.searchsorted(self.images, [image, image + 1]))


def detection_limit(split: Split) -> int:
    """COCO's 100 to an image, unless some image has more objects than that."""
    most = int(np.diff(split.starts).max(initial=0))
    return 100 if most <= 100 else 100 * math.ceil(1.5 * most / 100)
