"""Scoring a model, or any detector's results file, on one split."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from varifocal.console import progress_bar, say
from varifocal.data import load_dataset
from varifocal.data.checks import has_pictures
from varifocal.data.holdout import fingerprints
from varifocal.data.names import listed, split_named
from varifocal.detections import Detections
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.calibration import at_thresholds
from varifocal.evaluation.results_file import from_results
from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.inference.detector import Detector
from varifocal.inference.loading import Model, load
from varifocal.records import ORDINARY, DataError, Dataset, Split


@dataclass(frozen=True)
class Evaluation:
    split: Split
    classes: list[str]  # the data's, then those that only the model has
    found: Scored
    figures: dict[str, Any]
    detector: Detector | None


def run_evaluation(model: Model, data: str | os.PathLike[str], split: str | None, device: str | None) -> Evaluation:
    wanted = split and (split_named(split, alone=True) or split)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".json":
        dataset = load_dataset(data, with_test=wanted == "test", for_results=True)
        name, part = _choose(dataset, wanted, [])
        found = from_results(Path(model), part)
        figures = coco_figures(run_coco(part, len(dataset.classes), found), dataset.classes)
        return Evaluation(part, dataset.classes, found, figures | {"split": name, "images": len(part)}, None)

    detector, dataset = load(model, device=device), load_dataset(data, with_test=wanted == "test")
    if not all(map(has_pictures, dataset.splits.values())):
        raise DataError(f"{data}: {dataset.problems[-1].message}")
    name, part = _choose(dataset, wanted, detector.card.held_out)
    for remark in dataset.remarks():
        say(remark)
    if unknown := [title for title in dataset.classes if title not in detector.classes]:
        if len(unknown) == len(dataset.classes):
            raise DataError(
                f"{data}: none of its classes ({listed(unknown)}) is the model's ({listed(detector.classes)})"
            )
        say(f"the model does not know {listed(unknown)}, so it scores 0 there")
    return score_detector(detector, dataset.classes, part, name)


def score_detector(detector: Detector, classes: list[str], split: Split, name: str) -> Evaluation:
    by_image = {}
    with progress_bar() as bar:
        task = bar.add_task("Evaluating", total=len(split), note="")
        for image, each in detect(detector, split):
            by_image[image] = each
            bar.advance(task)
    split, found = readable(split, by_image)
    kept = found.scores >= detector.card.thresholds()[found.labels]
    classes = list(dict.fromkeys([*classes, *detector.classes]))
    found = found._replace(labels=np.array([classes.index(title) for title in detector.classes])[found.labels])
    figures = coco_figures(run_coco(split, len(classes), found), classes) | at_thresholds(split, found.where(kept))
    return Evaluation(split, classes, found, figures | {"split": name, "images": len(split)}, detector)


def with_limit(detector: Detector, limit: int) -> Detector:
    settings = detector.card.suppression
    raised = replace(settings, max_detections=limit, per_level=max(settings.per_level, 10 * limit))
    return (
        replace(detector, card=replace(detector.card, suppression=raised))
        if limit > settings.max_detections
        else detector
    )


def detect(detector: Detector, split: Split) -> Iterator[tuple[int, Detections]]:
    """Every detection, with no threshold. An unreadable image is named and left out."""
    order = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable").tolist()  # like shapes share a batch
    detector = with_limit(detector, detection_limit(split))
    paths = [split.paths[image] for image in order]
    stream = detector.stream(paths, threshold=0, max_detections=detector.card.suppression.max_detections)
    for image, found in zip(order, stream):
        if isinstance(found, DataError):
            say(f"skipped {found}")
        else:
            yield image, found


def readable(split: Split, by_image: dict[int, Detections]) -> tuple[Split, Scored]:
    if not by_image:
        raise DataError(f"none of the images to score can be read, such as {split.paths[0]}")
    return split.subset(sorted(by_image)), Scored.of([by_image[image] for image in sorted(by_image)])


def _choose(dataset: Dataset, wanted: str | None, held_out: list[str]) -> tuple[str, Split]:
    name, split = _find(dataset, wanted, held_out)
    if not (split.kinds == ORDINARY).any():
        raise DataError(f"{dataset.root}: the {name} split has no labelled object, so there is nothing to score")
    return name, split


def _find(dataset: Dataset, wanted: str | None, held_out: list[str]) -> tuple[str, Split]:
    splits = dataset.splits
    if not splits:
        raise DataError("; ".join([f"{dataset.root}: no image can be read", *dataset.remarks()]))
    pool = splits.get("train") if dataset.has_splits else next(iter(splits.values()))
    if held_out and pool and wanted in (None, "val"):
        held = np.flatnonzero(np.isin(fingerprints(pool), held_out))
        own_val = set(splits["val"].paths) - set(pool.paths) if "val" in splits else ()
        if 2 * len(held) > len(held_out) and not own_val:
            say(f"scoring the {len(held)} images that training held out")
            return "val", pool.subset(held)
    if pool and not dataset.has_splits and wanted in (None, "val"):
        return ("all" if "train" in splits else next(iter(splits))), pool
    if (name := wanted or "val") not in splits:
        hint = "; choose one with --split" if wanted else "; choose train or test with --split"
        raise DataError(
            f"{dataset.root}: there is no {name} split{hint}" + (f" ({', '.join(splits)})" if wanted else "")
        )
    return name, splits[name]
