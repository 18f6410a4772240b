"""Writing a data set in another format."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.checks import has_pictures
from varifocal.data.formats import FORMATS
from varifocal.data.loading import load_dataset
from varifocal.files import UniqueStems, check_empty
from varifocal.records import DIFFICULT, DataError, Dataset, Split


def convert(data: str | os.PathLike[str], *, to: str, out: str | os.PathLike[str]) -> Dataset:
    """Write the labels as `coco`, `voc`, `yolo` or `csv`, with copies of the images, to a new or empty folder."""
    _check_target(to, Path(out))
    dataset = load_dataset(data)
    if not dataset.splits or (to == "yolo" and not all(map(has_pictures, dataset.splits.values()))):
        raise DataError("; ".join([f"{data}: the images are needed, but none can be read", *dataset.remarks()]))
    if to == "yolo" and (count := sum((split.kinds == DIFFICULT).sum() for split in dataset.splits.values())):
        dataset.notes.append(f"YOLO cannot mark a box as difficult, so {count} became ordinary boxes")
    _save(dataset, to, Path(out))
    return dataset


class LabelledImage(NamedTuple):
    path: str
    size: tuple[int, int]  # width and height when upright
    boxes: ndarray  # [n, 4]
    labels: ndarray  # [n], indices into the classes


def write_dataset(out: Path, images: Sequence[LabelledImage], classes: Sequence[str], *, format: str) -> list[str]:
    """Write a data set with no splits to a new or empty folder. Returns each image's copy, relative to `out`."""
    _check_target(format, out)
    boxes = np.concatenate([np.zeros((0, 4)), *(image.boxes for image in images)])
    split = Split(
        paths=[os.path.abspath(image.path) for image in images],
        ids=list(range(1, len(images) + 1)),
        sizes=np.array([image.size for image in images], np.int64).reshape(-1, 2),
        starts=np.cumsum([0, *(len(image.boxes) for image in images)]),
        boxes=boxes,
        labels=np.concatenate([np.zeros(0, np.int64), *(image.labels for image in images)]),
        kinds=np.zeros(len(boxes), np.uint8),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        categories={label + 1: label for label in range(len(classes))},
    )
    dataset = Dataset(out, format, list(classes), {"train": split}, has_splits=False)
    return _save(dataset, format, out)["train"]


def _check_target(format: str, out: Path) -> None:
    if format not in FORMATS:
        raise ValueError(f"there is no format named {format!r}; choose from {', '.join(FORMATS)}")
    check_empty(out)


def _save(dataset: Dataset, to: str, out: Path) -> dict[str, list[str]]:
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:  # so that a failure leaves no half set
        images = {}
        for name, split in dataset.splits.items():
            folder, stems = f"images/{name}" if dataset.has_splits else "images", UniqueStems()
            images[name] = [f"{folder}/{stems.of(path)}{Path(path).suffix}" for path in split.paths]
            Path(scratch, folder).mkdir(parents=True)
            for source, copy in zip(split.paths, images[name]) if has_pictures(split) else ():
                shutil.copyfile(source, Path(scratch, copy))
        FORMATS[to].write(dataset, images, Path(scratch))
        for entry in Path(scratch).iterdir():
            entry.rename(out / entry.name)
    return images
