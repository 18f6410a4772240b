"""Validation and test images that have a near-copy among those that a model learns from."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import has_pictures, read_thumbnails
from varifocal.records import SPLITS, Dataset, Problem, Split

BAD_LEAK = 0.05  # of a split's images; from here on, AP is also given without them
RESPLIT_ADVICE = "`varifocal convert --resplit 70,20,10` splits the data afresh, by groups of near-copies"


@dataclass(frozen=True)
class Leaks:
    counts: dict[str, int] = field(default_factory=dict)  # for val and test, the images with a near-copy in train
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_leaks(dataset: Dataset) -> Leaks:
    splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}
    if not splits or not all(has_pictures(split) for split in splits.values()):
        return Leaks()
    whole = concatenate(list(splits.values()))
    groups = find_groups(whole, read_thumbnails(whole.paths))
    if len(splits) == 1:
        return _within_one_split(whole, groups)

    leaks = Leaks()
    names = np.repeat(list(splits), [len(split) for split in splits.values()]).tolist()
    # A group is named by its first image, and train comes first.
    leaked = [image for image, first in enumerate(groups.tolist()) if names[first] != names[image]]
    for image in leaked:
        first = groups[image]
        if file_digest(whole.paths[image]) == file_digest(whole.paths[first]):
            kind = "image in two splits"
            message = f"it is in {names[image]}, and in {names[first]} as {whole.paths[first]}"
        else:
            kind = "near-copy in another split"
            message = f"it is in {names[image]}, and of one group with {whole.paths[first]} in {names[first]}"
        leaks.problems.append(Problem(kind, whole.paths[image], message))
    for name, split in splits.items():
        if name != "train" and "train" in splits:
            leaks.counts[name] = sum(names[image] == name and names[groups[image]] == "train" for image in leaked)
            leaks.notes.append(describe_leak(name, leaks.counts[name], len(split)))
    if any(leaks_badly(count, len(splits[name])) for name, count in leaks.counts.items()):
        leaks.notes.append(RESPLIT_ADVICE)
    return leaks


def leaked_images(train: Split, other: Split, thumbnails: ndarray) -> ndarray:
    """The indices of the images in `other` with a near-copy in `train`. The thumbnails are of both, train's first."""
    groups = find_groups(concatenate([train, other]), thumbnails)
    return np.flatnonzero(groups[len(train) :] < len(train))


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


def file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _identical_files(paths: Sequence[str], groups: ndarray) -> list[list[int]]:
    """The sets of two or more images whose files have the same bytes. Only files within one group are read."""
    by_contents = defaultdict(list)
    for image in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        by_contents[file_digest(paths[image])].append(image)
    return [images for images in by_contents.values() if len(images) > 1]


def concatenate(splits: Sequence[Split]) -> Split:
    """One split after another, with the images numbered afresh."""
    counts = np.concatenate([np.diff(split.starts) for split in splits])
    columns = ("sizes", "boxes", "labels", "kinds", "areas")
    return replace(
        splits[0],
        paths=[path for split in splits for path in split.paths],
        ids=list(range(1, len(counts) + 1)),
        starts=np.concatenate([[0], counts.cumsum()]),
        **{name: np.concatenate([getattr(split, name) for split in splits]) for name in columns},
    )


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
