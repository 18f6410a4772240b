"""Detections over a whole split."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.detections import Detections
from varifocal.records import Split

COCO_LIMIT = 100  # detections in an image


class Scored(NamedTuple):
    """Image after image, and by falling score within each."""

    images: ndarray
    boxes: ndarray
    scores: ndarray
    labels: ndarray
    probabilities: ndarray

    @classmethod
    def of(cls, found: Sequence[Detections]) -> Scored:
        return cls(
            images=np.repeat(np.arange(len(found)), [len(each) for each in found]),
            boxes=np.concatenate([each.boxes for each in found], dtype=np.float64),
            scores=np.concatenate([each.scores for each in found], dtype=np.float64),
            labels=np.concatenate([each.labels for each in found]),
            probabilities=np.concatenate([each.probabilities for each in found]),
        )

    def where(self, rows: ndarray | slice) -> Scored:
        return Scored(*(column[rows] for column in self))

    def above(self, thresholds: ndarray) -> Scored:
        """Those whose score reaches their class's threshold."""
        return self.where(self.scores >= thresholds[self.labels])

    def of_images(self, images: ndarray) -> Scored:
        """What goes with `split.subset(images)`, for rising `images`."""
        kept = self.where(np.isin(self.images, images))
        return kept._replace(images=np.searchsorted(images, kept.images))

    def sorted(self) -> Scored:
        return self.where(np.lexsort((-self.scores, self.images)))

    def rows(self, image: int) -> slice:
        return slice(*np.searchsorted(self.images, [image, image + 1]))


def detection_limit(split: Split) -> int:
    """COCO's limit, unless some image has more objects than that."""
    most = int(np.diff(split.starts).max(initial=0))
    if most <= COCO_LIMIT:
        return COCO_LIMIT
    return COCO_LIMIT * math.ceil(1.5 * most / COCO_LIMIT)
