"""Several data sets as one, with classes matched by name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from varifocal.data.cleaning import repeats
from varifocal.data.names import listed
from varifocal.records import BOX_COLUMNS, SPLITS, Dataset, Entry, Split


def with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """The same data under a list of classes that includes its own."""
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of[name] for name in dataset.classes], np.int32)
    splits = {}
    for name, split in dataset.splits.items():
        categories = {category: int(labels[label]) for category, label in split.categories.items()}
        splits[name] = replace(split, labels=labels[split.labels], categories=categories)
    return replace(dataset, classes=list(classes), splits=splits)


def merge(datasets: list[Dataset]) -> Dataset:
    """Splits of one name are joined. A data set without splits joins train, unless its own name gives another."""
    for dataset in datasets:
        if not dataset.has_pictures:
            raise dataset.error("none of its images can be read")
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    notes = [f"merged {len(datasets)} data sets by class name"]
    for dataset in datasets:
        notes += [f"{dataset.root}: {note}" for note in dataset.notes]
        if lacking := [name for name in classes if name not in dataset.classes]:
            notes.append(f"{dataset.root} has no class {listed(lacking)}; any in its images count as background")

    renamed = [with_classes(dataset, classes) for dataset in datasets]
    splits = {}
    for name in SPLITS:
        if members := [dataset.splits[name] for dataset in renamed if name in dataset.splits]:
            categories: dict[int | str, int] = {label + 1: label for label in range(len(classes))}
            splits[name] = _with_each_image_once(replace(Split.concat(members), categories=categories))
    try:
        root = Path(os.path.commonpath([dataset.root for dataset in datasets]))
    except ValueError:  # on several drives
        root = datasets[0].root
    return Dataset(
        root=root,
        format="+".join(dict.fromkeys(dataset.format for dataset in datasets)),
        classes=classes,
        splits=splits,
        has_splits=len(splits) > 1 or any(dataset.has_splits for dataset in datasets),
        problems=[problem for dataset in datasets for problem in dataset.problems],
        notes=notes,
        account=[entry for dataset in datasets for entry in _account_from(root, dataset)],
    )


def _account_from(root: Path, dataset: Dataset) -> list[Entry]:
    folder = dataset.root.relative_to(root) if dataset.root.is_relative_to(root) else dataset.root
    return [
        entry if entry.what in ("column", "attribute") else entry._replace(name=str(folder / entry.name))
        for entry in dataset.account
    ]


def _with_each_image_once(split: Split) -> Split:
    """Two data sets may label the same image files, each with its own classes."""
    first_entry: dict[str, int] = {}
    entries = [first_entry.setdefault(path, entry) for entry, path in enumerate(split.paths)]
    if len(first_entry) == len(split):
        return split
    kept, images = np.unique(entries, return_inverse=True)
    owners = images[split.box_images()]
    rows = np.flatnonzero(~repeats(owners, split.labels, split.kinds, split.boxes))
    rows = rows[np.argsort(owners[rows], kind="stable")]
    return replace(
        split.subset(kept),
        starts=np.searchsorted(owners[rows], np.arange(len(kept) + 1)),
        **{name: getattr(split, name)[rows] for name in BOX_COLUMNS},
    )
