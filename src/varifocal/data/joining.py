"""From the labels of many files to those of each split."""

import os
from collections import defaultdict
from itertools import compress

import numpy as np
from numpy import ndarray

from varifocal.data.account import Account
from varifocal.data.labels import IMAGE_COLUMNS, Labels
from varifocal.data.names import listed, split_named
from varifocal.data.tree import Tree
from varifocal.overlaps import ious
from varifocal.records import SPLITS, DataError

SAME_OBJECT = 0.5  # the IoU from which two files' boxes are taken to be of one object


def by_split(tree: Tree, parts: list[Labels], *, was_chosen: bool) -> tuple[dict[str, list[Labels]], bool]:
    """The parts of each split, and whether the data has splits at all. `was_chosen`: the user named the files."""
    if not any(part.split for part in parts):
        parts = _by_image_folders(tree, parts)
    named = {part.split for part in parts}
    if named == {None} or (was_chosen and len(named) == 1):
        only = parts[0].split or split_named(os.path.basename(tree.root), alone=True)
        return {only if only in SPLITS else "train": parts}, False

    splits = {split: [part for part in parts if part.split == split] for split in SPLITS}
    # What is left of `trainval`, or of labels in no split, fills the place that is open.
    if leftovers := [part for part in parts if part.split not in SPLITS]:
        placed = {path for members in splits.values() for part in members for path in part.paths}
        for part in leftovers:
            open_place = "val" if "train" in named and part.split == "trainval" else "train"
            rest = [image for image, path in enumerate(part.paths) if path not in placed]
            splits[open_place].append(part.subset(rest, open_place))
    splits = {split: [part for part in members if part.paths] for split, members in splits.items()}
    return {split: members for split, members in splits.items() if members}, named not in ({"train"}, {"trainval"})


def _by_image_folders(tree: Tree, parts: list[Labels]) -> list[Labels]:
    """One file may label the images of `train/` and of `val/`."""
    if {*map(tree.split_of, tree.folders)} <= {"train", "trainval", None}:
        return parts
    splits = [[tree.split_of(path.rpartition(os.sep)[0]) for path in part.paths] for part in parts]
    named = {split for part, each in zip(parts, splits) for split, found in zip(each, part.found) if found}
    if len(named) < 2 or named <= {"train", "trainval", None}:
        return parts
    return [divided for part, each in zip(parts, splits) for divided in part.divide(each)]


def unify_numbers(parts: list[Labels]) -> None:
    """pandas writes class 1 as `1.0` in a table that has an empty cell."""
    names = {name for part in parts for name in part.classes}
    whole = {name: name[:-2] for name in names if name.endswith(".0") and name[:-2].isdecimal()}
    if not names.isdisjoint(whole.values()):
        for part in parts:
            part.rename_classes(whole)


def class_list(splits: dict[str, list[Labels]]) -> list[str]:
    """In the order that the files give, or else sorted, so that the order of rows and files does not matter."""
    parts = [part for members in splits.values() for part in members]
    if any(part.is_ordered for part in parts):
        return list(dict.fromkeys(name for part in parts for name in part.classes))
    # Classes that are seen only in the test split go last, so that it shifts no other.
    seen = _classes_in_use(splits.get("train", []) + splits.get("val", []))
    return sorted(seen) + sorted(_classes_in_use(splits.get("test", [])) - seen)


def _classes_in_use(parts: list[Labels]) -> set[str]:
    return {name for part in parts for name in compress(part.classes, np.bincount(part.labels))}


def join(parts: list[Labels], classes: list[str], account: Account) -> Labels:
    """One split's parts as one, with classes matched by name and each image there once."""
    with_boxes = [part for part in parts if len(part.boxes)]
    if len({part.fractions for part in with_boxes}) > 1:
        files = listed([part.sources[0] for part in with_boxes])
        raise DataError(f"{files}: some give boxes in pixels and some as fractions")
    whole = Labels(parts[0].split, any(part.fractions for part in with_boxes))
    label_of = {name: label for label, name in enumerate(classes)}
    for part in parts:
        labels = np.array([label_of.get(name, -1) for name in part.classes], np.int32)
        whole.categories |= {category: int(labels[label]) for category, label in part.categories.items()}
        whole.images.append(part.images + len(whole.paths))
        whole.labels.append(labels[part.labels])
        for name in IMAGE_COLUMNS:
            getattr(whole, name).extend(getattr(part, name))
    whole.images = _concatenated(whole.images)
    whole.labels = _concatenated(whole.labels)
    whole.boxes = _concatenated([part.boxes for part in parts])
    whole.kinds = _concatenated([part.kinds for part in parts])
    if any(part.areas is not None for part in parts):
        areas = [np.full(len(part.boxes), np.nan) if part.areas is None else part.areas for part in parts]
        whole.areas = _concatenated(areas)

    if len(set(whole.paths)) < len(whole.paths):
        _check_versions(whole, parts, account)
        _merge_repeated_images(whole)
    whole.sizes = np.array(whole.sizes, np.float64).reshape(-1, 2)
    whole.ids = whole.ids or list(range(1, len(whole.paths) + 1))
    whole.categories = whole.categories or {label + 1: label for label in range(len(classes))}
    return whole


def _concatenated(arrays: list[ndarray]) -> ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _merge_repeated_images(whole: Labels) -> None:
    first_entry: dict[str, int] = {}
    entries = [first_entry.setdefault(path, entry) for entry, path in enumerate(whole.paths)]
    kept, images = np.unique(entries, return_inverse=True)
    whole.images = images[whole.images]
    for name in IMAGE_COLUMNS:
        if column := getattr(whole, name):
            setattr(whole, name, [column[entry] for entry in kept.tolist()])


def _check_versions(whole: Labels, parts: list[Labels], account: Account) -> None:
    """Two files may label one image if they agree, or if each has classes and objects of its own."""
    entries = defaultdict(list)
    for entry, path in enumerate(whole.paths):
        entries[path].append(entry)
    order = np.argsort(whole.images, kind="stable")
    starts = np.searchsorted(whole.images[order], np.arange(len(whole.paths) + 1))
    classes_of = [part.classes.keys() for part in parts for _ in part.paths]

    for path, (first, *others) in entries.items():
        for other in others:
            if whole.sources[first] == whole.sources[other] or not whole.found[first]:
                continue
            rows = order[starts[first] : starts[first + 1]]
            other_rows = order[starts[other] : starts[other + 1]]
            objects = [{(whole.labels[row], *whole.boxes[row].round(3)) for row in each} for each in (rows, other_rows)]
            if objects[0] == objects[1]:
                continue
            files = f"{whole.sources[first]} and {whole.sources[other]}"
            overlapping = (ious(whole.boxes[rows], whole.boxes[other_rows]) > SAME_OBJECT).any()
            if classes_of[first].isdisjoint(classes_of[other]) and not overlapping:
                continue
            message = f"{files} give different labels for {os.path.basename(path)}"
            account.doubt(message, "move one away, or list the files to read")
            return
