"""Choosing a threshold on the score, and the figures that depend on one."""

import numpy as np
from numpy import ndarray

from varifocal.evaluation.matching import judge
from varifocal.evaluation.scored import Scored
from varifocal.records import ORDINARY, Split

CANDIDATES = np.arange(1, 100) / 100
PLATEAU = 0.015  # of F1, below its best
CALIBRATION_BINS = 10


def best_threshold(scores: ndarray, right: ndarray, objects: int, fallback: float) -> float:
    """The middle of the range where F1 is near its best; the very best is often at one end of it, by chance."""
    kept = _count_above(scores)
    hits = _count_above(scores[right])
    f1 = 2 * hits / np.maximum(kept + objects, 1)
    if not f1.any():
        return fallback
    plateau = CANDIDATES[f1 >= f1.max() - min(PLATEAU, f1.max() / 20)]
    return float(plateau[len(plateau) // 2])


def at_thresholds(split: Split, kept: Scored) -> dict[str, float | None]:
    """Precision, recall and F1 of the detections kept, and their expected calibration error."""
    kept, right = judge(split, kept)
    hits = int(right.sum())
    objects = int((split.kinds == ORDINARY).sum())
    return {
        "precision": hits / max(len(right), 1),
        "recall": hits / max(objects, 1),
        "F1": 2 * hits / max(len(right) + objects, 1),
        "calibration_error": _calibration_error(kept.probabilities, right),
    }


def _count_above(scores: ndarray) -> ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), CANDIDATES)


def _calibration_error(probabilities: ndarray, right: ndarray) -> float | None:
    if not (len(right) and np.isfinite(probabilities).all()):
        return None
    bins = (probabilities * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - right)).sum() / len(right))
