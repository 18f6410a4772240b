"""COCO's figures, by hotcoco."""

from typing import Any

import hotcoco
import numpy as np
from numpy import ndarray

from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.records import CROWD, DIFFICULT, Split


def _sized(boxes: ndarray) -> ndarray:
    # Rounding recovers the sizes as a COCO file wrote them, which decides an IoU right on a threshold.
    return np.hstack([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(9)])


def run_coco(split: Split, classes: int, found: Scored) -> hotcoco.COCOeval:
    """Everything is numbered afresh from 1, because COCO's evaluators take an id of 0 for no match."""
    # The order of the ids settles ties between equal scores.
    numbers = np.array(split.ids).argsort(kind="stable").argsort() + 1
    sizes = zip(numbers.tolist(), split.sizes.tolist())
    images = [{"id": number, "file_name": "", "width": width, "height": height} for number, (width, height) in sizes]
    categories = [{"id": label + 1, "name": str(label)} for label in range(classes)]
    truth = hotcoco.COCO.from_arrays(
        images,
        categories,
        numbers[split.box_images()],
        split.labels.astype(np.int64) + 1,
        _sized(split.boxes),
        # An area past every size range makes a box neither needed nor wrong to find, as VOC has `difficult`.
        area=np.where(split.kinds == DIFFICULT, 1e11, split.areas),
        iscrowd=split.kinds == CROWD,
    )
    rows = np.column_stack([numbers[found.images], _sized(found.boxes), found.scores, found.labels + 1])
    evaluation = hotcoco.COCOeval(truth, truth.load_res(rows if len(rows) else []), "bbox")
    params = evaluation.params
    params.max_dets = [1, 10, detection_limit(split)]
    evaluation.params = params
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def coco_figures(evaluation: hotcoco.COCOeval, classes: list[str]) -> dict[str, Any]:
    """The twelve figures, `None` where there is no object to find, and the AP of each class that has one."""
    arrays: Any = evaluation.eval
    precision, recall = np.asarray(arrays["precision"])[..., -1], np.asarray(arrays["recall"])

    def mean(values: ndarray) -> float | None:
        return float(values[values >= 0].mean()) if (values >= 0).any() else None

    overall = precision[..., 0]  # [IoU, recall, class]
    figures: dict[str, Any] = {"AP": mean(overall), "AP50": mean(overall[0]), "AP75": mean(overall[5])}
    figures |= {f"AP{size}": mean(precision[..., area]) for area, size in enumerate("sml", 1)}
    figures |= {f"AR{count}": mean(recall[:, :, 0, index]) for index, count in enumerate((1, 10, 100))}
    figures |= {f"AR{size}": mean(recall[:, :, area, -1]) for area, size in enumerate("sml", 1)}
    per_class = {name: value for label, name in enumerate(classes) if (value := mean(overall[..., label])) is not None}
    return figures | {"max_detections": evaluation.params.max_dets[-1], "per_class": per_class}
