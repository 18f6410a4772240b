"""Writing a data set in another format."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal import files
from varifocal.data.formats import WRITERS
from varifocal.data.holdout import split_by_groups
from varifocal.data.loading import load_dataset
from varifocal.overlaps import areas
from varifocal.records import DIFFICULT, DataPath, DataPaths, Dataset, Split

_IN_FRACTIONS = "yolo", "label-studio"
_WITHOUT_CLASS_LIST = "voc", "csv", "labelme", "label-studio"


def convert(
    data: DataPaths, *, to: str, out: DataPath, format: str | None = None, resplit: Sequence[float] | None = None
) -> Dataset:
    """Write the labels in the format `to`, with copies of the images, to a new or empty folder.

    `resplit` gives the shares of train, val and test, to split the images afresh with near-copies on one side.
    """
    check_target(to, Path(out))
    dataset = load_dataset(data, format=format)
    if not dataset.splits or (to in _IN_FRACTIONS and not dataset.has_pictures):
        raise dataset.error("the images are needed, but none can be read")
    if resplit is not None:
        dataset = split_by_groups(dataset, resplit)
    dataset.notes.extend(_what_is_lost(dataset, to))
    _save(dataset, to, Path(out))
    return dataset


def _what_is_lost(dataset: Dataset, to: str) -> list[str]:
    """Notes on what the format cannot hold."""
    notes = []
    splits = dataset.splits.values()
    if to == "yolo" and (count := sum((split.kinds == DIFFICULT).sum() for split in splits)):
        notes.append(f"YOLO cannot mark a box as difficult, so {count} became ordinary boxes")
    used = {label for split in splits for label in np.unique(split.labels).tolist()}
    if to in _WITHOUT_CLASS_LIST and (count := len(dataset.classes) - len(used)):
        notes.append(f"{to} labels have no list of classes, so {count} that have no box are lost")
    return notes


class LabelledImage(NamedTuple):
    path: str
    size: tuple[int, int]  # width and height when upright
    boxes: ndarray  # [n, 4]
    labels: ndarray  # [n], indices into the classes


def write_dataset(out: Path, images: Sequence[LabelledImage], classes: Sequence[str], *, format: str) -> list[str]:
    """Write a data set with no splits to a new or empty folder. Returns each image's copy, relative to `out`."""
    check_target(format, out)
    boxes = np.concatenate([np.zeros((0, 4)), *(image.boxes for image in images)])
    split = Split(
        paths=[os.path.abspath(image.path) for image in images],
        ids=list(range(1, len(images) + 1)),
        sizes=np.array([image.size for image in images], np.int64).reshape(-1, 2),
        starts=np.cumsum([0, *(len(image.boxes) for image in images)]),
        boxes=boxes,
        labels=np.concatenate([np.zeros(0, np.int64), *(image.labels for image in images)]),
        kinds=np.zeros(len(boxes), np.uint8),
        areas=areas(boxes),
        categories={label + 1: label for label in range(len(classes))},
    )
    dataset = Dataset(out, format, list(classes), {"train": split}, has_splits=False)
    return _save(dataset, format, out)["train"]


def check_target(format: str, out: Path) -> None:
    if format not in WRITERS:
        raise ValueError(f"there is no format named {format!r} to write; choose from {', '.join(WRITERS)}")
    files.check_empty(out)


def _save(dataset: Dataset, to: str, out: Path) -> dict[str, list[str]]:
    """Returns the copies of each split's images."""
    images = {}
    with files.new_folder(out.resolve(), "convert") as staging:
        for name, split in dataset.splits.items():
            folder = f"images/{name}" if dataset.has_splits else "images"
            (staging / folder).mkdir(parents=True)
            stems = files.UniqueStems()
            images[name] = [f"{folder}/{stems.of(path)}{Path(path).suffix}" for path in split.paths]
            if len(split) and split.has_pictures:
                for source, copy in zip(split.paths, images[name]):
                    shutil.copyfile(source, staging / copy)
        WRITERS[to](dataset, images, staging)
    return images
