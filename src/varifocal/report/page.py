"""Gathering the report's parts, and filling in the page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy import ndarray

from varifocal import files
from varifocal.data.checks import has_pictures
from varifocal.evaluation.average_precision import run_coco
from varifocal.evaluation.calibration import best_threshold
from varifocal.evaluation.evaluate import Evaluation
from varifocal.evaluation.matching import EXCUSED, WRONG, match, rank_correlation, true_ious
from varifocal.evaluation.scored import Scored
from varifocal.inference.card import DEFAULT_THRESHOLD
from varifocal.records import ORDINARY, Split
from varifocal.report import pictures, plots
from varifocal.report.pictures import Pictures
from varifocal.report.suspects import Suspect, as_csv, find_suspects

MOST_CLASSES, MOST_IN_MATRIX, MOST_CURVES, MOST_IMAGES, MOST_CLOSE_UPS = 100, 16, 6, 6, 12
# hotcoco's name for each kind of error, ours, and what usually helps.
ERRORS = {
    "Cls": ("the wrong class", "Check the labels of the classes that are confused, and add examples of them."),
    "Loc": ("badly placed boxes", "Train for longer or at a larger --size, and check that labels are tight."),
    "Both": ("boxes both misplaced and of the wrong class", "Train for longer."),
    "Dupe": ("repeated detections", "Train for longer."),
    "Bkg": ("detections on background", "Look among the suspect labels for objects that were never labelled."),
    "Miss": ("missed objects", "Train for longer; if they are small, at a larger --size."),
}


def write_report(
    evaluation: Evaluation,
    path: Path,
    *,
    epochs: Sequence[dict[str, Any]] = (),
    validations: Sequence[dict[str, Any]] = (),
) -> None:
    """Write the page, and beside it the suspect labels as a table."""
    split, classes, found, detector = evaluation.split, evaluation.classes, evaluation.found, evaluation.detector
    thresholds = _thresholds(evaluation)
    kept, coco = found.where(found.scores >= thresholds[found.labels]), run_coco(split, len(classes), found)
    suspects, table = find_suspects(split, found, thresholds), path.with_name(f"{path.stem}-suspects.csv")
    objects = dict(zip(classes, np.bincount(split.labels[split.kinds == ORDINARY], minlength=len(classes)).tolist()))
    by_class = sorted(
        ((name, ap, objects[name]) for name, ap in evaluation.figures["per_class"].items()), key=lambda r: r[1]
    )
    lost_ap = coco.tide_errors()["delta_ap"]
    inside = None
    if detector and hasattr(detector.runner, "network"):
        from varifocal.report.inside import look_inside  # results files and exported models need no torch

        inside = look_inside(evaluation)
    page = {
        "figures": evaluation.figures,
        "objects": sum(objects.values()),
        "by_class": by_class[:MOST_CLASSES],
        "class_count": len(by_class),
        "errors": sorted(((*ERRORS[kind], lost_ap[kind]) for kind in ERRORS), key=lambda row: -row[2]),
        "training": _training_curves(epochs, validations),
        "still_improving": len(validations) > 2 and validations[-1]["AP"] > validations[-3]["AP"] + 0.02,
        "precision_recall": _precision_recall(coco, classes, [name for name, _, _ in by_class]),
        "confusion": _confusion(split, classes, kept),
        "ranking": _ranking(split, found),
        "inside": inside,
        "suspect_count": sum(
            each.detected is not None and each.strength >= thresholds[each.detected] for each in suspects
        ),
        "suspect_file": table.name,
    }
    if has_pictures(split):
        drawer = Pictures(split, detector.card.preprocessing.levels if detector else None)
        page |= {"worst": _worst(split, classes, kept, drawer), "suspects": _suspects(split, classes, suspects, drawer)}
        page |= _inside_pictures(inside, drawer) if inside else {}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("varifocal.report", "."), autoescape=True)
    environment.filters["points"] = lambda value: "n/a" if value is None else f"{100 * value:.1f}"
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(table, as_csv(suspects, split, classes))
    files.write(path, environment.get_template("page.html").render(page).encode(errors="replace"))


def _thresholds(evaluation: Evaluation) -> ndarray:
    """The model's own; for a results file, the one threshold that gives the best F1 here."""
    if evaluation.detector:
        own = dict(zip(evaluation.detector.classes, evaluation.detector.card.thresholds()))
        return np.array([own.get(name, DEFAULT_THRESHOLD) for name in evaluation.classes])
    split, matches = evaluation.split, match(evaluation.split, evaluation.found)
    scores, right = evaluation.found.scores[matches != EXCUSED], matches[matches != EXCUSED] >= 0
    best = best_threshold(scores, right, (split.kinds == ORDINARY).sum(), DEFAULT_THRESHOLD)
    return np.full(len(evaluation.classes), best)


def _training_curves(epochs: Sequence[dict[str, Any]], validations: Sequence[dict[str, Any]]) -> list[str]:
    if not (epochs and validations):
        return []
    losses = [(name.replace("_", " "), [epoch["losses"][name] for epoch in epochs]) for name in epochs[0]["losses"]]
    scores = [(name, [100 * each[name] for each in validations]) for name in ("AP50", "AP")]
    return [
        plots.curves([epoch["epoch"] for epoch in epochs], losses, "epoch", "training loss"),
        plots.curves([each["epoch"] for each in validations], scores, "epoch", "validation AP", top=102),
    ]


def _precision_recall(coco: Any, classes: list[str], weakest_first: list[str]) -> list[str]:
    precision, recall = np.asarray(coco.eval["precision"])[..., 0, -1], np.linspace(0, 1, 101)
    scored = [classes.index(name) for name in weakest_first]
    by_iou = [(f"IoU {0.5 + step / 20:g}", precision[step][:, scored].mean(1)) for step in (0, 5, 8)]
    by_class = [(classes[label], precision[0, :, label]) for label in scored[:MOST_CURVES]]
    return [plots.curves(recall, series, "recall", "precision", top=1.02) for series in (by_iou, by_class)]


def _confusion(split: Split, classes: list[str], kept: Scored) -> dict[str, Any]:
    """The last row and column are background. Of many classes, those that are most often wrong are shown."""
    matrix = np.asarray(run_coco(split, len(classes), kept).confusion_matrix()["matrix"])
    involved = (matrix.sum(0) + matrix.sum(1))[:-1]
    by_errors = np.argsort(2 * matrix.diagonal()[:-1] - involved, kind="stable")
    present = [label for label in by_errors.tolist() if involved[label]]
    shown = [*sorted(present[:MOST_IN_MATRIX]), len(classes)]
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    return {
        "names": [classes[label] for label in shown[:-1]],
        "rows": [[(int(matrix[true, guess]), float(shares[true, guess])) for guess in shown] for true in shown],
        "left_out": len(present) - len(shown) + 1,
    }


def _ranking(split: Split, found: Scored) -> dict[str, Any] | None:
    overlaps, scores = true_ious(split, found)
    correlation = rank_correlation(overlaps, scores)
    return None if correlation is None else {"plot": plots.scatter(overlaps, scores), "correlation": correlation}


def _worst(split: Split, classes: list[str], kept: Scored, drawer: Pictures) -> list[dict[str, Any]]:
    matches = match(split, kept)
    missed = split.kinds == ORDINARY
    missed[matches[matches >= 0]] = False
    misses, wrongs = (
        np.bincount(i, minlength=len(split)) for i in (split.box_images()[missed], kept.images[matches == WRONG])
    )
    worst = []
    for image in np.argsort(-(misses + wrongs), kind="stable")[:MOST_IMAGES].tolist():
        if not misses[image] + wrongs[image]:
            break
        rows, own = split.rows(image), kept.rows(image)
        wrong, lost = kept.where(own).where(matches[own] == WRONG), missed[rows]
        layers: list[pictures.Layer] = [
            (split.boxes[rows], pictures.TRUTH, []),
            (kept.boxes[own][matches[own] >= 0], pictures.RIGHT, []),
            (split.boxes[rows][lost], pictures.MISSED, [classes[label] for label in split.labels[rows][lost]]),
            (
                wrong.boxes,
                pictures.WRONG,
                [f"{classes[label]} {s:.2f}" for label, s in zip(wrong.labels, wrong.scores)],
            ),
        ]
        note = f"{misses[image]} missed, {wrongs[image]} wrong"
        worst.append(
            {"picture": drawer.whole(image, layers), "note": note, "file": os.path.basename(split.paths[image])}
        )
    return worst


def _suspects(split: Split, classes: list[str], suspects: list[Suspect], drawer: Pictures) -> list[dict[str, Any]]:
    shown = []
    for _, _, image, box, labelled, detected in suspects[:MOST_CLOSE_UPS]:
        label = "No label" if labelled is None else f"Labelled {classes[labelled]}"
        note = f"{label}; the model sees {'nothing' if detected is None else classes[detected]}"
        picture = drawer.close_up(
            image, [(box, pictures.WRONG, []), (split.boxes[split.rows(image)], pictures.TRUTH, [])]
        )
        shown.append({"picture": picture, "note": note, "file": os.path.basename(split.paths[image])})
    return shown


def _inside_pictures(inside: Any, drawer: Pictures) -> dict[str, Any]:
    lost = []
    for each in inside.lost[: MOST_CLOSE_UPS // 2]:
        layers: list[pictures.Layer] = [
            (each.truth, pictures.TRUTH, []),
            (each.dropped, pictures.RIGHT, []),
            (each.kept, pictures.WRONG, []),
        ]
        note = f"Kept IoU {each.kept_iou:.2f}, dropped {each.dropped_iou:.2f}"
        lost.append({"picture": drawer.close_up(each.image, layers), "note": note})
    if not (star := inside.star):
        return {"lost": lost}
    layers = [(star.first, pictures.WRONG, []), (star.refined, pictures.RIGHT, [])]
    return {"lost": lost, "star": drawer.close_up(star.image, layers, star.points)}
