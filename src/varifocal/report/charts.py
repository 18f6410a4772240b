"""What the report's charts and its confusion matrix show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from varifocal.evaluation.average_precision import ALL_SIZES, IOU_50, IOU_75, IOU_90, CocoResult
from varifocal.evaluation.matching import WRONG, match
from varifocal.evaluation.ranking import rank_correlation, true_ious
from varifocal.evaluation.scored import Scored
from varifocal.records import ORDINARY, Split
from varifocal.report import plots

MAX_CURVES = 6
MAX_IN_MATRIX = 16


def training_curves(epochs: Sequence[dict[str, Any]], validations: Sequence[dict[str, Any]]) -> list[str]:
    if not (epochs and validations):
        return []
    names = dict.fromkeys(name for epoch in epochs for name in epoch["losses"])
    losses = [(name.replace("_", " "), [epoch["losses"].get(name, np.nan) for epoch in epochs]) for name in names]
    scores = [(name, [100 * each[name] for each in validations]) for name in ("AP50", "AP")]
    return [
        plots.curves([epoch["epoch"] for epoch in epochs], losses, "epoch", "training loss"),
        plots.curves([each["epoch"] for each in validations], scores, "epoch", "validation AP", top=102),
    ]


def precision_recall(coco: CocoResult, classes: list[str], weakest_first: list[str]) -> list[str]:
    place_of = {classes[label]: place for place, label in enumerate(coco.labels)}
    precision = coco.precision[:, :, [place_of[name] for name in weakest_first], ALL_SIZES]
    recall = np.linspace(0, 1, precision.shape[1])
    strictness = {"IoU 0.5": IOU_50, "IoU 0.75": IOU_75, "IoU 0.9": IOU_90}
    by_iou = [(name, precision[step].mean(1)) for name, step in strictness.items()]
    by_class = list(zip(weakest_first[:MAX_CURVES], precision[IOU_50].T))
    return [plots.curves(recall, series, "recall", "precision", top=1.02) for series in (by_iou, by_class)]


def ranking(split: Split, found: Scored) -> dict[str, Any] | None:
    ious, scores = true_ious(split, found)
    correlation = rank_correlation(ious, scores)
    if correlation is None:
        return None
    return {"plot": plots.scatter(ious, scores), "correlation": correlation}


def confusion(split: Split, classes: list[str], kept: Scored) -> dict[str, Any]:
    """The last row and column are background. Of many classes, those that are most often wrong are shown."""
    background = len(classes)
    matrix = _confusion_matrix(split, kept, background)
    labelled = matrix.sum(1)
    involved = (labelled + matrix.sum(0))[:background]
    errors = involved - 2 * matrix.diagonal()[:background]
    present = [label for label in np.argsort(-errors, kind="stable").tolist() if involved[label]]
    shown = [*sorted(present[:MAX_IN_MATRIX]), background]
    counts = matrix.tocsr()[shown][:, shown].toarray()
    shares = counts / labelled[shown, None].clip(1)
    return {
        "names": [classes[label] for label in shown[:-1]],
        "rows": [list(zip(*row)) for row in zip(counts.tolist(), shares.tolist())],
        "left_out": len(present[MAX_IN_MATRIX:]),
    }


def _confusion_matrix(split: Split, kept: Scored, background: int) -> coo_array:
    """Labelled class by detected class. Sparse, as there may be thousands of classes."""
    # Boxes that a detection of their own class has found are not for a higher score of another class to take.
    matches = match(split, kept)
    is_open = split.kinds == ORDINARY
    is_open[matches[matches >= 0]] = False
    right = kept.labels[matches >= 0]
    wrong = kept.where(matches == WRONG)
    mistaken_for = match(split, wrong, any_class=True)
    is_confused = (mistaken_for >= 0) & is_open[mistaken_for.clip(0)]
    is_open[mistaken_for[is_confused]] = False
    missed = split.labels[is_open]

    under_wrong = np.where(is_confused, split.labels[mistaken_for.clip(0)], background)
    labelled = np.concatenate([right, under_wrong, missed])
    detected = np.concatenate([right, wrong.labels, np.full(len(missed), background)])
    return coo_array((np.ones(len(labelled), np.int64), (labelled, detected)), shape=(background + 1, background + 1))
