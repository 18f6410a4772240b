"""Which detections are right, by COCO's rule at IoU 0.5, and how well they are placed."""

import numpy as np
from numpy import ndarray

from varifocal.evaluation.scored import Scored
from varifocal.overlaps import areas, intersections, ious
from varifocal.records import CROWD, ORDINARY, Split

WRONG, EXCUSED = -1, -2  # the second is for one on a crowd or on a difficult object
MATCH_IOU = 0.5


def match(split: Split, found: Scored) -> ndarray:
    """For each detection, the row of the box that it finds. The best score takes each box."""
    matches = np.full(len(found.scores), WRONG)
    for image in np.unique(found.images):
        rows, own = split.rows(image), found.rows(image)
        truth, kinds, boxes = split.boxes[rows], split.kinds[rows], found.boxes[own]
        overlap = ious(boxes, truth)
        if (crowd := kinds == CROWD).any():
            overlap[:, crowd] = intersections(boxes, truth[crowd]) / np.maximum(areas(boxes), 1e-12)[:, None]
        close = (overlap >= MATCH_IOU) & (found.labels[own, None] == split.labels[rows])
        preference = close * (overlap + (kinds == ORDINARY))
        for index in np.flatnonzero(close.any(1)).tolist():
            best = preference[index].argmax()
            if preference[index, best]:
                matches[own.start + index] = rows.start + best if kinds[best] == ORDINARY else EXCUSED
                preference[:, best] *= crowd[best]  # only a crowd can be found again
    return matches


def true_ious(split: Split, found: Scored) -> tuple[ndarray, ndarray]:
    """The IoUs and scores of the detections that touch an object of their class."""
    best = np.zeros(len(found.scores))
    for image in np.unique(found.images):
        rows, own = split.rows(image), found.rows(image)
        counts = (found.labels[own, None] == split.labels[rows]) & (split.kinds[rows] == ORDINARY)
        best[own] = (ious(found.boxes[own], split.boxes[rows]) * counts).max(1, initial=0)
    return best[best > 0.1], found.scores[best > 0.1]


def rank_correlation(a: ndarray, b: ndarray) -> float | None:
    def ranks(values: ndarray) -> ndarray:
        ordered = np.sort(values)
        return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")  # ties share a rank

    return float(np.corrcoef(ranks(a), ranks(b))[0, 1]) if min(len(np.unique(a)), len(np.unique(b))) > 1 else None
