"""Looking a data set over before training."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal import files
from varifocal.data import layout
from varifocal.data.account import LAYOUT_FILE
from varifocal.data.copies.thumbnails import thumbnails_and_faults
from varifocal.data.leaks import find_leaks
from varifocal.data.loading import Loader, as_list, load_dataset
from varifocal.data.sizing import MIN_LEARNABLE, relative_sizes, suitable_size
from varifocal.overlaps import areas
from varifocal.records import DataError, DataPath, DataPaths, Dataset, Entry, Problem, Split


def check(
    data: DataPaths, *, size: int | None = None, format: str | None = None, write_layout: DataPath | None = None
) -> dict[str, Any]:
    """Counts, class balance, box sizes, problems, leaks and the account. Every image is decoded; no file is changed.

    `write_layout` names a file for the layout, which is written even if the data set cannot be read with it yet.
    """
    if write_layout is None:
        dataset = load_dataset(data, format=format)
    else:
        dataset = _load_and_write_layout(as_list(data), format, Path(write_layout))
    dataset, thumbnails = _decode(dataset)
    size = size or next(map(suitable_size, dataset.splits.values()), None)
    leaks = find_leaks(dataset, thumbnails)
    problems = dataset.problems + (quick_checks(dataset, size) if size else []) + leaks.problems
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {name: _summary(split, dataset.classes) for name, split in dataset.splits.items()},
        "size": size,
        "notes": dataset.notes + leaks.notes,
        "problems": [problem._asdict() for problem in problems],
        "leaks": leaks.counts,
        "account": [entry._asdict() for entry in dataset.account],
    }


def _load_and_write_layout(paths: list[DataPath], format: str | None, out: Path) -> Dataset:
    if len(paths) > 1:
        raise ValueError("a layout file is for one data set; write one for each")
    files.check_replaceable([out], "check")
    loader = Loader(paths[0], format)
    try:
        dataset = loader.load()
    except DataError as error:
        if loader.layout is None:
            raise
        message = str(error).replace(LAYOUT_FILE, "the layout")
        layout.write_layout(loader.layout, out, message)
        raise DataError(f"{message}. The layout so far is in {out}") from error
    assert loader.layout
    layout.write_layout(loader.layout, out)
    dataset.notes.append(f"the layout is in {out}")
    return dataset


def _summary(split: Split, classes: list[str]) -> dict[str, Any]:
    sides = np.sqrt(areas(split.boxes))
    marks = np.quantile(sides, [0, 0.1, 0.5, 0.9, 1]).round(1).tolist() if len(sides) else []
    return {
        "images": len(split),
        "boxes": len(split.boxes),
        "empty_images": int((np.diff(split.starts) == 0).sum()),
        "per_class": dict(zip(classes, np.bincount(split.labels, minlength=len(classes)).tolist())),
        "box_sides": dict(zip(("min", "p10", "median", "p90", "max"), marks)),
    }


def _decode(dataset: Dataset) -> tuple[Dataset, dict[str, ndarray]]:
    """The data set without the images that cannot be decoded, and each split's thumbnails of the rest."""
    splits = {}
    thumbnails = {}
    problems = []
    for name, split in dataset.splits.items():
        if split.has_pictures:
            decoded, faults = thumbnails_and_faults(split.paths)
            for image, fault in faults.items():
                path = split.paths[image]
                problems.append(Problem("unreadable image", path, f"left out: {fault.removeprefix(path + ': ')}"))
            readable = [image for image in range(len(split)) if image not in faults]
            split = split.subset(readable)
            thumbnails[name] = decoded[readable]
        if len(split):
            splits[name] = split
    account = dataset.account
    if problems:
        first = os.path.relpath(problems[0].file, dataset.root)
        account = [*account, Entry("image", first, len(problems), False, "it has labels, but cannot be decoded")]
    return replace(dataset, splits=splits, problems=dataset.problems + problems, account=account), thumbnails


def quick_checks(dataset: Dataset, size: int) -> list[Problem]:
    """The problems that show without reading an image."""
    problems = []
    root = str(dataset.root)
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[name.casefold()].append(repr(name))
    for names in spellings.values():
        if len(names) > 1:
            problems.append(Problem("similar class names", root, f"{' and '.join(names)} differ only in case"))
    for title, split in dataset.splits.items():
        for label in np.flatnonzero(np.bincount(split.labels, minlength=len(dataset.classes)) == 0):
            problems.append(Problem("class missing from a split", root, f"{title} has no {dataset.classes[label]!r}"))
        tiny = split.box_images()[relative_sizes(split) * size < MIN_LEARNABLE]
        for image, count in zip(*np.unique(tiny, return_counts=True)):
            message = f"{count} under {MIN_LEARNABLE} px across at size {size}; a larger --size would help"
            problems.append(Problem("object too small to learn", split.paths[image], message, int(count)))
    return problems
