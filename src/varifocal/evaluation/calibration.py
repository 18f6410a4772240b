"""Fitting each class's threshold, and its map from a score to the chance of being right."""

import numpy as np
from numpy import ndarray
from scipy.optimize import isotonic_regression

from varifocal.evaluation.matching import judge
from varifocal.evaluation.scored import Scored
from varifocal.evaluation.thresholds import best_threshold
from varifocal.inference.metadata import DEFAULT_THRESHOLD, Calibration
from varifocal.records import ORDINARY, Split

FEW_OBJECTS = 30  # a class with fewer takes the threshold and the curve of all classes together
POOLED_WEIGHT = 5  # how many detections' worth of the pooled curve each point of a class's own starts with
KNOTS = 21  # evenly spaced scores, from 0 to 1


def calibrate(split: Split, found: Scored, classes: int) -> Calibration | None:
    found, right = judge(split, found)
    if not right.any():
        return None
    objects = np.bincount(split.labels[split.kinds == ORDINARY], minlength=classes)
    pooled_threshold = best_threshold(found.scores, right, int(objects.sum()), DEFAULT_THRESHOLD)
    pooled_curve = _fit_curve(found.scores, right, prior=np.linspace(0, 1, KNOTS), prior_weight=1e-3)
    thresholds = np.full(classes, pooled_threshold)
    curves = np.tile(pooled_curve, (classes, 1))
    for label in np.flatnonzero(objects >= FEW_OBJECTS):
        own = found.labels == label
        thresholds[label] = best_threshold(found.scores[own], right[own], objects[label], pooled_threshold)
        curves[label] = _fit_curve(found.scores[own], right[own], pooled_curve, POOLED_WEIGHT)
    return Calibration(thresholds.tolist(), curves.round(4).tolist())


def _fit_curve(scores: ndarray, right: ndarray, prior: ndarray, prior_weight: float) -> ndarray:
    """Isotonic regression on the knots, each detection being shared between the two around its score."""
    position = scores.clip(0, 1 - 1e-9) * (KNOTS - 1)
    below = position.astype(int)
    past_knot = position - below
    knots = np.concatenate([below, below + 1])
    shares = np.concatenate([1 - past_knot, past_knot])
    weights = np.bincount(knots, shares, KNOTS) + prior_weight
    hits = np.bincount(knots, shares * np.tile(right, 2), KNOTS) + prior_weight * prior
    return isotonic_regression(hits / weights, weights=weights).x.clip(0, 1)
