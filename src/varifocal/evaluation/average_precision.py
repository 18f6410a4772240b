"""COCO's figures."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.evaluation import coco_backend
from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.records import CROWD, DIFFICULT, Split

IOU_50 = 0  # places among COCO's ten IoU thresholds
IOU_75 = 5
IOU_90 = 8
ALL_SIZES = 0  # then small, medium and large
BEYOND_EVERY_SIZE = 1e11  # an area that makes a box neither needed nor wrong to find, as VOC has `difficult`


class ErrorKind(NamedTuple):
    name: str  # one of `coco_backend.ERROR_KINDS`
    lost_ap: float  # of AP50
    number: int


class CocoResult(NamedTuple):
    """It covers only the classes that have a box. A value of -1 means that there is no object to find."""

    labels: ndarray
    precision: ndarray  # [IoU, recall, class, size]
    recall: ndarray  # [IoU, class, size, detections]
    max_detections: int
    errors: list[ErrorKind]


def run_coco(split: Split, classes: int, found: Scored, *, with_errors: bool = False) -> CocoResult:
    """Everything is numbered afresh from 1, because COCO's evaluators take an id of 0 for no match."""
    image_ids = np.array(split.ids).argsort(kind="stable").argsort() + 1  # their order settles ties between scores
    # The evaluator's memory grows with its categories. Classes with no box have no AP, so they share the last one.
    labels = np.unique(split.labels)
    category_ids = np.full(classes, len(labels) + 1)
    category_ids[labels] = np.arange(1, len(labels) + 1)
    detections = [image_ids[found.images], _xywh(found.boxes), found.scores, category_ids[found.labels]]
    limit = detection_limit(split)
    outputs = coco_backend.score(
        {
            "images": len(split),
            "categories": len(labels) + 1,
            "image_ids": image_ids[split.box_images()],
            "category_ids": category_ids[split.labels],
            "boxes": _xywh(split.boxes),
            "areas": np.where(split.kinds == DIFFICULT, BEYOND_EVERY_SIZE, split.areas),
            "is_crowd": split.kinds == CROWD,
            "detections": np.column_stack(detections),
            "max_detections": limit,
            "with_errors": with_errors,
        }
    )
    errors = []
    if with_errors:
        errors = list(
            map(ErrorKind, coco_backend.ERROR_KINDS, outputs["lost_ap"], outputs["error_counts"], strict=True)
        )
    return CocoResult(labels, outputs["precision"][:, :, :-1], outputs["recall"][:, :-1], limit, errors)


def coco_figures(result: CocoResult, classes: list[str]) -> dict[str, Any]:
    """The twelve figures, `None` where there is no object to find, and the AP of each class that has one."""
    overall = result.precision[..., ALL_SIZES]
    figures: dict[str, Any] = {"AP": _mean(overall), "AP50": _mean(overall[IOU_50]), "AP75": _mean(overall[IOU_75])}
    for size, letter in enumerate("sml", 1):
        figures[f"AP{letter}"] = _mean(result.precision[..., size])
    for limit, count in enumerate((1, 10, 100)):
        figures[f"AR{count}"] = _mean(result.recall[:, :, ALL_SIZES, limit])
    for size, letter in enumerate("sml", 1):
        figures[f"AR{letter}"] = _mean(result.recall[:, :, size, -1])
    figures["max_detections"] = result.max_detections
    by_class = {classes[label]: _mean(overall[..., place]) for place, label in enumerate(result.labels)}
    figures["per_class"] = {name: ap for name, ap in by_class.items() if ap is not None}
    return figures


def _mean(values: ndarray) -> float | None:
    defined = values[values >= 0]
    return float(defined.mean()) if len(defined) else None


def _xywh(boxes: ndarray) -> ndarray:
    # Rounding recovers the sizes as a COCO file wrote them, which decides an IoU right on a threshold.
    return np.hstack([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(9)])
