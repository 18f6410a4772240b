"""Reading the detections that a user brings: a COCO results file, or a mapping from image names to `Detections`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from varifocal.console import say
from varifocal.data.labels import class_name
from varifocal.data.text import decode_json
from varifocal.detections import Detections
from varifocal.evaluation.image_names import Reference
from varifocal.evaluation.scored import Scored
from varifocal.records import DataError, Id

type DetectionsByImage = Mapping[Any, Detections]  # by file name, path or COCO image id

IN_MEMORY = "the detections"


@dataclass(frozen=True)
class Results:
    """Detections that are not yet matched with a data set."""

    source: str  # for messages
    found: Scored  # in no order; its images and labels are places in the next two lists
    images: list[Reference]
    categories: list[Id]
    has_class_names: bool  # or else `categories` are ids
    image_sizes: ndarray = field(default_factory=lambda: np.empty((0, 2)))  # where the source tells them


class _Row(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    score: float
    image_id: Id | None = None
    file_name: str | None = None
    category_id: Id | None = None
    category_name: str | None = None
    frame: int | None = None


def read_results(path: Path) -> Results:
    if path.stem.endswith(".partial"):
        raise DataError(f"{path}: it is from a prediction that was cut short; run that again, or rename the file")
    rows = decode_json(str(path), path.read_bytes(), list[_Row])
    if later_frames := sum(1 for row in rows if row.frame):
        say(f"ignored {later_frames} results for the later pages or frames of a file, as labels are for the first")
        rows = [row for row in rows if not row.frame]

    images, references = _number([(row.file_name, row.image_id) for row in rows])
    if any(not file_name and image_id is None for file_name, image_id in references):
        raise DataError(f"{path}: each result needs an image_id or a file_name")
    has_class_names = any(row.category_name for row in rows)
    if has_class_names:
        labels, categories = _number([class_name(row.category_name or "") for row in rows])
    else:
        labels, categories = _number([row.category_id for row in rows])
    if None in categories or "" in categories:
        raise DataError(f"{path}: give every result a category_name, or give none of them one and each a category_id")
    boxes = np.array([row.bbox for row in rows]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = np.array([row.score for row in rows])
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise DataError(f"{path}: a bbox or a score is not finite")
    found = Scored(images, boxes, scores, labels, np.full(len(rows), np.nan))
    return Results(str(path), found, [Reference(*each) for each in references], categories, has_class_names)


def gather_results(by_image: DetectionsByImage) -> Results:
    if not by_image:
        raise ValueError(f"{IN_MEMORY} name no image")
    for name, each in by_image.items():
        if not isinstance(each, Detections):
            raise TypeError(f"expected Detections for {name}, not {type(each).__name__}")
        if np.shape(each.boxes) != (len(each), 4) or len(each.names) != len(each):
            raise ValueError(f"{IN_MEMORY} for {name} need a box of four numbers and a class name for each score")
        if not (np.isfinite(each.boxes).all() and np.isfinite(each.scores).all()):
            raise ValueError(f"{IN_MEMORY} for {name} have a box or a score that is not finite")
    labels, categories = _number([class_name(name) for each in by_image.values() for name in each.names])
    found = Scored.of(list(by_image.values()))._replace(labels=labels)
    sizes = np.array([each.image_size for each in by_image.values()])
    return Results(IN_MEMORY, found, list(map(_reference, by_image)), categories, True, sizes)


def _reference(name: Any) -> Reference:
    if isinstance(name, int | np.integer):
        return Reference(None, int(name))
    return Reference(os.fspath(name), None)


def _number(values: list[Any]) -> tuple[ndarray, list[Any]]:
    """Each value's place among the distinct ones, and those."""
    places: dict[Any, int] = {}
    numbers = np.array([places.setdefault(value, len(places)) for value in values], np.int64)
    return numbers, list(places)
