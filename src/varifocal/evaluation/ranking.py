"""Whether a higher score means a better placed box."""

import numpy as np
from numpy import ndarray
from scipy.stats import spearmanr

from varifocal.evaluation.matching import largest_of_each, pairs_of
from varifocal.evaluation.scored import Scored
from varifocal.records import ORDINARY, Split

TOUCHING_IOU = 0.1


def true_ious(split: Split, found: Scored) -> tuple[ndarray, ndarray]:
    """The IoUs and scores of the detections that touch an object of their class."""
    pairs, same_class = pairs_of(split, found)
    counted = same_class & (split.kinds[pairs.second] == ORDINARY)
    best = largest_of_each(pairs.first, pairs.ious * counted, len(found.scores))
    touches = best > TOUCHING_IOU
    return best[touches], found.scores[touches]


def rank_correlation(ious: ndarray, scores: ndarray) -> float | None:
    if not (len(ious) and np.ptp(ious) and np.ptp(scores)):
        return None
    return float(spearmanr(ious, scores).statistic)
