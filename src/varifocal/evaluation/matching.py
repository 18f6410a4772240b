"""Which detections are right, by COCO's rule at IoU 0.5, and how well they are placed."""

import numpy as np
from numpy import ndarray

from varifocal.evaluation.scored import Scored
from varifocal.overlaps import Touching, areas, touching
from varifocal.records import CROWD, ORDINARY, Split

WRONG, EXCUSED = -1, -2  # the second is for one on a crowd or on a difficult object
MATCH_IOU = 0.5


def pairs_of(split: Split, found: Scored) -> tuple[Touching, ndarray]:
    """Each detection with each labelled box that it touches, and whether the two are of one class."""
    pairs = touching(found.boxes, found.images, split.boxes, split.box_images())
    return pairs, found.labels[pairs.first] == split.labels[pairs.second]


def match(split: Split, found: Scored) -> ndarray:
    """For each detection, the row of the box that it finds. The best score takes each box."""
    (guesses, rows, shared, iou), same = pairs_of(split, found)
    kinds = split.kinds[rows]
    overlap = np.where(kinds == CROWD, shared / np.maximum(areas(found.boxes)[guesses], 1e-12), iou)
    close = np.flatnonzero(same & (overlap >= MATCH_IOU))
    close = close[np.lexsort((rows[close], -(overlap + (kinds == ORDINARY))[close], guesses[close]))]
    matches, taken = [WRONG] * len(found.scores), bytearray(len(split.boxes))
    for guess, row, kind in zip(*(column[close].tolist() for column in (guesses, rows, kinds))):
        if matches[guess] == WRONG and not taken[row]:
            matches[guess] = row if kind == ORDINARY else EXCUSED
            taken[row] = kind != CROWD  # only a crowd can be found again
    return np.array(matches, np.int64)


def true_ious(split: Split, found: Scored) -> tuple[ndarray, ndarray]:
    """The IoUs and scores of the detections that touch an object of their class."""
    (pairs, same), best = pairs_of(split, found), np.zeros(len(found.scores))
    np.maximum.at(best, pairs.first, pairs.ious * (same & (split.kinds[pairs.second] == ORDINARY)))
    return best[best > 0.1], found.scores[best > 0.1]


def rank_correlation(a: ndarray, b: ndarray) -> float | None:
    def ranks(values: ndarray) -> ndarray:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - counts / 2)[places]  # ties share a rank

    return float(np.corrcoef(ranks(a), ranks(b))[0, 1]) if len(a) and np.ptp(a) and np.ptp(b) else None
