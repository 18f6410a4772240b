"""Validation and test images that have a near-copy among those that a model learns from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from numpy import ndarray

from varifocal.files import checksum
from varifocal.records import SPLITS, Dataset, Problem, Split

BAD_LEAK = 0.05  # of a split's images; from here on, AP is also given without them
RESPLIT_ADVICE = "`varifocal convert --resplit 70,20,10` splits the data afresh, by groups of near-copies"


@dataclass(frozen=True)
class Leaks:
    counts: dict[str, int] = field(default_factory=dict)  # for val and test, the images with a near-copy in train
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_leaks(dataset: Dataset, thumbnails: Mapping[str, ndarray]) -> Leaks:
    """`thumbnails` has those of each split."""
    splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}
    if not dataset.has_pictures:
        return Leaks()
    if len(splits) == 1:
        ((name, split),) = splits.items()
        return _within_one_split(split, find_groups(split, thumbnails[name]))

    leaks = Leaks()
    reported = set()
    # Two splits at a time, as `train` and `evaluate` take them, so that all three give the same counts.
    for earlier, later in combinations(splits, 2):
        both = np.concatenate([thumbnails[earlier], thumbnails[later]])
        leaked = find_leaked(splits[earlier], splits[later], both)
        for image, original in leaked.items():
            path = splits[later].paths[image]
            if (later, path) not in reported:
                leaks.problems.append(_problem(later, path, earlier, splits[earlier].paths[original]))
            reported.add((later, path))
        if earlier == "train":
            leaks.counts[later] = len(leaked)
            leaks.notes.append(describe_leak(later, len(leaked), len(splits[later])))
    if any(leaks_badly(count, len(splits[name])) for name, count in leaks.counts.items()):
        leaks.notes.append(RESPLIT_ADVICE)
    return leaks


def find_leaked(train: Split, other: Split, thumbnails: ndarray) -> dict[int, int]:
    """The images in `other` with a near-copy in `train`, and one such. The thumbnails are of both, train's first."""
    firsts = find_groups(Split.concat([train, other]), thumbnails)[len(train) :]
    return {image: first for image, first in enumerate(firsts.tolist()) if first < len(train)}


def leaks_badly(count: int, total: int) -> bool:
    return count >= BAD_LEAK * total


def describe_leak(name: str, count: int, total: int) -> str:
    if count == 0:
        return f"no {name} image has a near-copy in train"
    if not leaks_badly(count, total):
        return f"{count} of {total} {name} images have a near-copy in train"
    return f"{count} of {total} {name} images have a near-copy in train, so AP on {name} may be too high"


def find_groups(split: Split, thumbnails: ndarray) -> ndarray:
    """For each image, the index of the first image in its group of near-copies."""
    from varifocal.data.copies.grouping import group_copies  # commands that group nothing need no OpenCV

    return group_copies(split, thumbnails)


def _identical_files(paths: Sequence[str], groups: ndarray) -> list[list[int]]:
    """The sets of two or more images whose files have the same bytes. Only files within one group are read."""
    by_contents = defaultdict(list)
    for image in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        by_contents[checksum(paths[image])].append(image)
    return [images for images in by_contents.values() if len(images) > 1]


def _problem(split: str, path: str, other_split: str, other_path: str) -> Problem:
    if checksum(path) == checksum(other_path):
        return Problem("image in two splits", path, f"it is in {split}, and in {other_split} as {other_path}")
    message = f"it is in {split}, and of one group with {other_path} in {other_split}"
    return Problem("near-copy in another split", path, message)


def _within_one_split(split: Split, groups: ndarray) -> Leaks:
    leaks = Leaks()
    for first, *others in _identical_files(split.paths, groups):
        for image in others:
            leaks.problems.append(Problem("repeated image", split.paths[image], f"the same as {split.paths[first]}"))
    sizes = np.bincount(groups)
    sizes = sizes[sizes > 1]
    if len(sizes):
        leaks.notes.append(
            f"{sizes.sum()} images are in {len(sizes)} groups of near-copies; a hold-out keeps each group on one side"
        )
    return leaks
