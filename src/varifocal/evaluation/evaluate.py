"""Scoring a model, or detections that were made elsewhere, on one split."""

import os
from collections.abc import Iterator, Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.console import progress_bar, say
from varifocal.data import load_dataset
from varifocal.data.labels import class_name
from varifocal.data.names import listed, split_named
from varifocal.detections import Detections
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.leakage import find_seen, leak_figures
from varifocal.evaluation.pairing import merge_classes, pair_with_labels
from varifocal.evaluation.results import DetectionsByImage, Results, gather_results, read_results
from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.evaluation.selection import select_images
from varifocal.evaluation.thresholds import at_thresholds
from varifocal.inference.detector import Detector
from varifocal.inference.loading import Model, load
from varifocal.inference.metadata import CANDIDATES_PER_OBJECT, DEFAULT_THRESHOLD
from varifocal.records import DataError, DataPaths, Dataset, Split


@dataclass(frozen=True)
class Evaluation:
    split: Split
    classes: list[str]  # the data's, then those that only the detections have
    found: Scored
    figures: dict[str, Any]
    detector: Detector | None = None
    thresholds: ndarray | None = None  # for each class; results have none unless one was asked for
    train: Split | None = None  # the data's training images, where they are not the ones scored
    root: Path | None = None  # the data's folder


def run_evaluation(
    model: Model | DetectionsByImage,
    data: DataPaths,
    split: str | None = None,
    device: str | None = None,
    *,
    format: str | None = None,
    threshold: float | None = None,
) -> Evaluation:
    if threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
    wanted = split and (split_named(split, alone=True) or split)
    if isinstance(model, Mapping):
        results = gather_results(model)
    elif isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".json":
        results = read_results(Path(model))
    else:
        detector = load(model, device=device)
        dataset = load_dataset(data, format=format, with_test=wanted == "test")
        return _evaluate_detector(detector, dataset, wanted, threshold)
    if not isinstance(data, str | os.PathLike) and len(data) > 1:
        raise ValueError("results are scored on one data set at a time, as each has its own names and ids")
    return _evaluate_results(results, load_dataset(data, format=format, for_results=True), wanted, threshold)


def with_leaks(evaluation: Evaluation) -> Evaluation:
    """With the counts of the images that the model has as good as seen, and the AP without them."""
    split = evaluation.split
    if not split.has_pictures:
        return evaluation
    memory = evaluation.detector.metadata.memory if evaluation.detector else None
    near_copies, trained_on = find_seen(split, evaluation.train, memory)
    leaks = leak_figures(split, evaluation.classes, evaluation.found, near_copies, trained_on)
    return replace(evaluation, figures=evaluation.figures | leaks)


def _evaluate_results(results: Results, dataset: Dataset, wanted: str | None, threshold: float | None) -> Evaluation:
    name, split, train = select_images(dataset, wanted)
    for remark in dataset.remarks():
        say(remark)
    classes, found = pair_with_labels(results, dataset, name, split)
    thresholds = None if threshold is None else np.full(len(classes), threshold)
    figures = _figures(name, split, classes, found, thresholds)
    return Evaluation(split, classes, found, figures, None, thresholds, train, dataset.root)


def _evaluate_detector(detector: Detector, dataset: Dataset, wanted: str | None, threshold: float | None) -> Evaluation:
    if dataset.splits and not dataset.has_pictures:
        raise dataset.error("a model needs the images")
    name, split, train = select_images(dataset, wanted, detector.metadata)
    for remark in dataset.remarks():
        say(remark)
    # Labels lose the invisible characters in their names, which a model's names may still have.
    spellings = {class_name(title): title for title in detector.classes} | {title: title for title in detector.classes}
    if unknown := [title for title in dataset.classes if title not in spellings]:
        if len(unknown) == len(dataset.classes):
            raise DataError(
                f"{dataset.root}: none of its classes ({listed(unknown)}) is the model's ({listed(detector.classes)})"
            )
        say(f"the model does not know {listed(unknown)}, so it scores 0 there")
    classes = [spellings.get(title, title) for title in dataset.classes]
    evaluation = score_detector(detector, classes, split, name, threshold)
    return replace(evaluation, train=train, root=dataset.root)


def score_detector(
    detector: Detector, classes: list[str], split: Split, name: str, threshold: float | None = None
) -> Evaluation:
    by_image = {}
    with progress_bar() as bar:
        task = bar.add_task("Evaluating", total=len(split), note="")
        for image, found in detect(detector, split):
            by_image[image] = found
            bar.advance(task)
    return score_detections(detector, classes, split, name, by_image, threshold)


def score_detections(
    detector: Detector,
    classes: list[str],
    split: Split,
    name: str,
    by_image: dict[int, Detections],
    threshold: float | None = None,
) -> Evaluation:
    """Score the images for which `detect` has given something."""
    split, found = readable(split, by_image)
    classes, labels = merge_classes(classes, detector.classes)
    found = found._replace(labels=labels[found.labels])
    thresholds = np.full(len(classes), DEFAULT_THRESHOLD)
    thresholds[labels] = detector.metadata.thresholds(threshold)
    return Evaluation(split, classes, found, _figures(name, split, classes, found, thresholds), detector, thresholds)


def _figures(name: str, split: Split, classes: list[str], found: Scored, thresholds: ndarray | None) -> dict[str, Any]:
    figures = coco_figures(run_coco(split, len(classes), found), classes)
    if thresholds is not None:
        figures |= at_thresholds(split, found.above(thresholds))
    return figures | {"split": name, "images": len(split)}


def with_limit(detector: Detector, limit: int) -> Detector:
    """The detector, with room for at least `limit` detections in an image."""
    settings = detector.metadata.postprocess
    if limit <= settings.max_detections:
        return detector
    raised = replace(settings, max_detections=limit, per_level=max(settings.per_level, CANDIDATES_PER_OBJECT * limit))
    return replace(detector, metadata=replace(detector.metadata, postprocess=raised))


def detect(detector: Detector, split: Split) -> Iterator[tuple[int, Detections]]:
    """Every detection, with no threshold. An unreadable image is named and left out."""
    order = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable").tolist()  # like shapes share a batch
    detector = with_limit(detector, detection_limit(split))
    paths = [split.paths[image] for image in order]
    stream = detector.stream(paths, threshold=0, max_detections=detector.metadata.postprocess.max_detections)
    for image, found in zip(order, stream):
        if isinstance(found, DataError):
            say(f"skipped {found}")
        else:
            yield image, found


def readable(split: Split, by_image: dict[int, Detections]) -> tuple[Split, Scored]:
    if not by_image:
        raise DataError(f"none of the images to score can be read, such as {split.paths[0]}")
    images = sorted(by_image)
    return split.subset(images), Scored.of([by_image[image] for image in images])
