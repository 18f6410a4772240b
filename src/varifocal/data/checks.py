"""Looking a data set over before training."""

import hashlib
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from varifocal.data.images import read_image
from varifocal.data.loading import load_dataset
from varifocal.data.sizing import MIN_LEARNABLE, relative_sizes, suitable_size
from varifocal.prefetch import CORES
from varifocal.records import DataError, Dataset, Problem, Split


def check(data: str | os.PathLike[str], *, size: int | None = None) -> dict[str, Any]:
    """Counts, class balance, box sizes and problems. Every image is decoded; no file is changed."""
    dataset = load_dataset(data)
    dataset = replace(dataset, splits=_decodable(dataset))
    size = size or next(map(suitable_size, dataset.splits.values()), None)
    problems = dataset.problems + (quick_checks(dataset, size) if size else [])
    return {
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {name: _summary(split, dataset.classes) for name, split in dataset.splits.items()},
        "size": size,
        "notes": dataset.notes,
        "problems": [problem._asdict() for problem in problems],
    }


def _summary(split: Split, classes: list[str]) -> dict[str, Any]:
    sides = np.sqrt((split.boxes[:, 2:] - split.boxes[:, :2]).prod(1))
    marks = np.quantile(sides, [0, 0.1, 0.5, 0.9, 1]).round(1).tolist() if len(sides) else []
    return {
        "images": len(split),
        "boxes": len(split.boxes),
        "empty_images": int((np.diff(split.starts) == 0).sum()),
        "per_class": dict(zip(classes, np.bincount(split.labels, minlength=len(classes)).tolist())),
        "box_sides": dict(zip(("min", "p10", "median", "p90", "max"), marks)),
    }


def has_pictures(split: Split) -> bool:
    """Either every image of a loaded split was found, or none of the data set's was."""
    return os.path.isabs(split.paths[0]) and os.path.isfile(split.paths[0])


def _decodable(dataset: Dataset) -> dict[str, Split]:
    def decodes(path: str) -> bool:
        try:
            read_image(path, long_side=1)
        except DataError as error:
            dataset.problems.append(
                Problem("unreadable image", path, f"left out: {str(error).removeprefix(path + ': ')}")
            )
            return False
        return True

    with ThreadPoolExecutor(CORES) as pool:
        splits = {
            name: split.subset(np.flatnonzero(list(pool.map(decodes, split.paths)))) if has_pictures(split) else split
            for name, split in dataset.splits.items()
        }
    return {name: split for name, split in splits.items() if len(split)}


def quick_checks(dataset: Dataset, size: int) -> list[Problem]:
    """The problems that show without decoding an image."""
    problems, root = [], str(dataset.root)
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
    for (first, path), (second, other) in shared_images(dataset.splits):
        problems.append(Problem("image in two splits", other, f"it is in {second}, and in {first} as {path}"))
    return problems


def shared_images(splits: dict[str, Split]) -> list[tuple[tuple[str, str], tuple[str, str]]]:
    """Pairs of (split, path) with the same contents. Only files of equal length are read."""
    by_length = defaultdict(list)
    for name, split in splits.items():
        for path in split.paths if len(splits) > 1 and has_pictures(split) else ():
            by_length[os.path.getsize(path)].append((name, path))
    pairs = []
    for entries in by_length.values():
        first_seen: dict[bytes, list[tuple[str, str]]] = defaultdict(list)
        for name, path in entries if entries[0][0] != entries[-1][0] else ():
            earlier = first_seen[hashlib.sha1(Path(path).read_bytes(), usedforsecurity=False).digest()]
            if not earlier or earlier[0][0] == name:
                earlier.append((name, path))
            else:
                pairs += [(entry, (name, path)) for entry in earlier]
                earlier[1:] = []  # each file is paired once
    return pairs
