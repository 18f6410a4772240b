"""NMS and box voting without PyTorch, for an exported file that has none inside."""

import numpy as np
from numpy import ndarray

from varifocal import overlaps
from varifocal.inference.metadata import VOTER_IOU, VOTER_SCORE, PostprocessConfig
from varifocal.inference.pipeline import Found

SOFT_NMS_SIGMA = 0.5


def suppress(candidates: Found, settings: PostprocessConfig) -> Found:
    """One image's detections, highest score first."""
    boxes, scores, labels = candidates
    waiting = scores.copy()  # 0 for those that have been kept or suppressed
    kept: list[int] = []
    kept_scores = []
    kept_boxes = []
    while len(kept) < settings.max_detections and waiting.any():
        best = int(waiting.argmax())
        kept.append(best)
        kept_scores.append(waiting[best])
        waiting[best] = 0

        alike = np.flatnonzero(labels == labels[best])
        ious = overlaps.ious(boxes[best, None], boxes[alike])[0]
        if settings.method == "greedy":
            waiting[alike[ious > settings.iou]] = 0
        elif settings.method == "soft":
            waiting[alike] *= np.exp(-(ious**2) / SOFT_NMS_SIGMA)
            waiting[waiting < settings.min_score] = 0
        if settings.vote:
            kept_boxes.append(_voted(boxes[best], scores[best], boxes[alike], scores[alike], ious))
        else:
            kept_boxes.append(boxes[best])
    return np.array(kept_boxes, np.float32).reshape(-1, 4), np.array(kept_scores, np.float32), labels[kept]


def _voted(box: ndarray, score: float, voters: ndarray, voter_scores: ndarray, ious: ndarray) -> ndarray:
    weights = np.maximum(ious - VOTER_IOU, 0) * np.maximum(voter_scores - VOTER_SCORE * score, 0)
    total = weights.sum()
    if not total:
        return box
    return weights @ voters / total
