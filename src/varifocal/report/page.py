"""Gathering the report's parts, and filling in the page."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from numpy import ndarray

from varifocal import files
from varifocal.evaluation.average_precision import run_coco
from varifocal.evaluation.evaluate import Evaluation
from varifocal.evaluation.matching import judge
from varifocal.evaluation.thresholds import best_threshold
from varifocal.inference.metadata import DEFAULT_THRESHOLD
from varifocal.inference.onnx_runner import OnnxRunner
from varifocal.records import Split
from varifocal.report import charts, galleries
from varifocal.report.findings import ERROR_NAMES, count_objects, list_findings
from varifocal.report.pictures import Pictures
from varifocal.report.sampling import score_sample
from varifocal.report.suspects import as_csv, find_suspects, without_copies

if TYPE_CHECKING:
    from varifocal.report.inside import Inside

MAX_CLASSES = 100
PARTS_OF_A_NAME = 3  # kept of the path of an image that lies outside the data's folder


def check_destination(path: Path, command: str) -> None:
    """Raise now what `write_report` would raise after the work."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{path}: the report's name must end in .html")
    files.check_replaceable([path, _table_path(path)], command)


def write_report(
    evaluation: Evaluation,
    path: Path,
    command: str,
    *,
    train_seconds: float,
    epochs: Sequence[dict[str, Any]] = (),
    validations: Sequence[dict[str, Any]] = (),
) -> None:
    """Write the page, and beside it the suspect labels. The model gets `train_seconds` on the training images."""
    thresholds = _thresholds(evaluation)
    on_train = None
    if evaluation.detector and evaluation.train:
        on_train = score_sample(
            evaluation.detector, evaluation.classes, evaluation.train, "train", seconds=train_seconds
        )
    suspects, table = _suspects(evaluation, on_train, thresholds)
    values = _scores(evaluation, on_train, thresholds, validations) | _inside(evaluation) | suspects
    values["training"] = charts.training_curves(epochs, validations)
    values["suspect_file"] = _table_path(path).name

    environment = jinja2.Environment(loader=jinja2.PackageLoader("varifocal.report", "."), autoescape=True)
    environment.filters["points"] = lambda value: "n/a" if value is None else f"{100 * value:.1f}"
    page = environment.get_template("page.html").render(values).encode(errors="replace")
    files.save({_table_path(path): table, path: page}, command)


def _table_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}-suspects.csv")


def _thresholds(evaluation: Evaluation) -> ndarray:
    """For results that come without any, the one threshold that gives the best F1 here."""
    if evaluation.thresholds is not None:
        return evaluation.thresholds
    found, right = judge(evaluation.split, evaluation.found)
    best = best_threshold(found.scores, right, count_objects(evaluation).sum(), DEFAULT_THRESHOLD)
    return np.full(len(evaluation.classes), best)


def _scores(
    evaluation: Evaluation, on_train: Evaluation | None, thresholds: ndarray, validations: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    split = evaluation.split
    classes = evaluation.classes
    kept = evaluation.found.above(thresholds)
    coco = run_coco(split, len(classes), evaluation.found, with_errors=True)
    errors = sorted(coco.errors, key=lambda error: -error.lost_ap)
    objects = dict(zip(classes, count_objects(evaluation).tolist()))
    ap = evaluation.figures["per_class"]
    weakest_first = sorted(ap, key=ap.get)
    values = {
        "figures": evaluation.figures,
        "findings": list_findings(evaluation, errors, on_train, validations),
        "objects": sum(objects.values()),
        "by_class": [(name, ap[name], objects[name]) for name in weakest_first[:MAX_CLASSES]],
        "class_count": len(ap),
        "errors": errors,
        "error_names": ERROR_NAMES,
        "precision_recall": charts.precision_recall(coco, classes, weakest_first),
        "confusion": charts.confusion(split, classes, kept),
        "ranking": charts.ranking(split, evaluation.found),
    }
    if split.has_pictures:
        values["worst"] = galleries.worst_images(_pictures(evaluation, split), classes, kept)
    return values


def _inside(evaluation: Evaluation) -> dict[str, Any]:
    inside = _look_inside(evaluation)
    if inside is None:
        return {}
    pictures = _pictures(evaluation, evaluation.split)
    values = {"inside": inside, "lost": galleries.dropped_boxes(pictures, inside.lost)}
    if inside.star:
        values["star"] = galleries.star_picture(pictures, inside.star)
    return values


def _look_inside(evaluation: Evaluation) -> "Inside | None":
    if evaluation.detector is None or isinstance(evaluation.detector.runner, OnnxRunner):
        return None
    from varifocal.report.inside import look_inside  # results files and exported models need no torch

    return look_inside(evaluation)


def _suspects(evaluation: Evaluation, on_train: Evaluation | None, thresholds: ndarray) -> tuple[dict[str, Any], bytes]:
    """The page's values, and the table. The scored images and the training images are taken as one split."""
    parts = [evaluation, on_train] if on_train else [evaluation]
    whole = Split.concat([part.split for part in parts])
    split_names: list[str] = []
    suspects = []
    for part in parts:
        for suspect in find_suspects(part.split, part.found, thresholds):
            suspects.append(suspect._replace(image=suspect.image + len(split_names)))
        split_names += [part.figures["split"]] * len(part.split)
    suspects = without_copies(sorted(suspects, key=lambda suspect: -suspect.strength), whole)

    firm = [each for each in suspects if each.detected is not None and each.strength >= thresholds[each.detected]]
    values: dict[str, Any] = {"suspect_count": len(firm)}
    if on_train and evaluation.train:
        values["train_sample"] = (len(on_train.split), len(evaluation.train))
    if whole.has_pictures:
        pictures = _pictures(evaluation, whole)
        values["suspects"] = galleries.suspect_labels(pictures, evaluation.classes, suspects, split_names)
    names = {each.image: _shareable(whole.paths[each.image], evaluation.root) for each in suspects}
    return values, as_csv(suspects, evaluation.classes, split_names, names)


def _shareable(path: str, root: Path | None) -> str:
    """A report is passed around, and should not tell where its maker keeps files."""
    file = PurePath(path)
    if root and file.is_relative_to(root):
        return file.relative_to(root).as_posix()
    return "/".join(file.relative_to(file.anchor).parts[-PARTS_OF_A_NAME:])


def _pictures(evaluation: Evaluation, split: Split) -> Pictures:
    return Pictures(split, evaluation.detector.metadata.preprocessing.levels if evaluation.detector else None)
