"""Thresholds, and the map from a score to the chance of being right."""

import numpy as np
from numpy import ndarray

from varifocal.evaluation.matching import EXCUSED, match
from varifocal.evaluation.scored import Scored
from varifocal.inference.card import DEFAULT_THRESHOLD, Calibration
from varifocal.records import ORDINARY, Split

FEW_OBJECTS = 30  # a class with fewer takes the threshold of all classes together
PLATEAU = 0.015  # of F1, below its best
POOLED_WEIGHT = 5  # how many detections' worth of the pooled curve each point of a class's own starts with
_THRESHOLDS, _KNOTS = np.arange(1, 100) / 100, np.linspace(0, 1, 21)


def _judged(split: Split, found: Scored) -> tuple[Scored, ndarray]:
    matches = match(split, found)
    return found.where(matches != EXCUSED), matches[matches != EXCUSED] >= 0


def calibrate(split: Split, found: Scored, classes: int) -> Calibration | None:
    found, right = _judged(split, found)
    if not right.any():
        return None
    objects = np.bincount(split.labels[split.kinds == ORDINARY], minlength=classes)
    pooled_threshold = best_threshold(found.scores, right, int(objects.sum()), DEFAULT_THRESHOLD)
    pooled_curve = _curve(found.scores, right, _KNOTS, 1e-3)
    thresholds, curves = [], []
    for label in range(classes):
        scores, own = found.scores[found.labels == label], right[found.labels == label]
        enough = objects[label] >= FEW_OBJECTS
        thresholds.append(best_threshold(scores, own, objects[label], pooled_threshold) if enough else pooled_threshold)
        curves.append((_curve(scores, own, pooled_curve, POOLED_WEIGHT) if enough else pooled_curve).round(4).tolist())
    return Calibration(thresholds, curves)


def best_threshold(scores: ndarray, right: ndarray, objects: int, fallback: float) -> float:
    """The middle of the range where F1 is near its best; the very best is often at one end of it, by chance."""
    kept, hits = (len(s) - np.searchsorted(np.sort(s), _THRESHOLDS) for s in (scores, scores[right]))
    f1 = 2 * hits / np.maximum(kept + objects, 1)
    plateau = _THRESHOLDS[f1 >= f1.max() - min(PLATEAU, f1.max() / 20)]
    return float(plateau[len(plateau) // 2]) if f1.max() else fallback


def _curve(scores: ndarray, right: ndarray, prior: ndarray, prior_weight: float) -> ndarray:
    """Isotonic regression on knots, each detection being shared between the two around its score."""
    position = scores.clip(0, 1 - 1e-9) * (len(_KNOTS) - 1)
    knots, shares = (
        np.concatenate([position, position + 1]).astype(int),
        np.concatenate([1 - position % 1, position % 1]),
    )
    weights = np.bincount(knots, shares, len(_KNOTS)) + prior_weight
    hits = np.bincount(knots, shares * np.tile(right, 2), len(_KNOTS)) + prior_weight * prior
    # The fit at i is the largest, over starts up to i, of the smallest mean over ends from i on.
    total, total_hits = np.r_[0, weights.cumsum()], np.r_[0, hits.cumsum()]
    fit = [
        max(
            ((total_hits[i + 1 :] - total_hits[start]) / (total[i + 1 :] - total[start])).min()
            for start in range(i + 1)
        )
        for i in range(len(_KNOTS))
    ]
    return np.clip(fit, 0, 1)


def at_thresholds(split: Split, kept: Scored) -> dict[str, float | None]:
    """Precision, recall and F1 of the detections kept, and their expected calibration error over ten bins."""
    kept, right = _judged(split, kept)
    hits, objects = int(right.sum()), int((split.kinds == ORDINARY).sum())
    error = None
    if len(right) and np.isfinite(kept.probabilities).all():
        bins = (kept.probabilities * 10).astype(int).clip(0, 9)
        error = float(abs(np.bincount(bins, kept.probabilities - right)).sum() / len(right))
    return {
        "precision": hits / max(len(right), 1),
        "recall": hits / max(objects, 1),
        "F1": 2 * hits / max(len(right) + objects, 1),
        "calibration_error": error,
    }
