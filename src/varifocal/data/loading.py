"""Loading a data set from its path alone."""

import os
from pathlib import Path

import numpy as np

from varifocal.data.cleaning import clean
from varifocal.data.formats import FORMATS
from varifocal.data.labels import Labels
from varifocal.data.names import listed, split_named
from varifocal.data.tree import Tree
from varifocal.records import SPLITS, DataError, DataPaths, Dataset, Problem


def load_dataset(
    path: DataPaths, *, format: str | None = None, with_test: bool = True, for_results: bool = False
) -> Dataset:
    """Read a folder or an annotation file in COCO, Pascal VOC, YOLO or CSV form.

    `for_results` is for scoring a results file: images need not exist, and COCO boxes stay as written.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if len(paths) != 1:
        raise ValueError("give one data set")
    tree = Tree(Path(paths[0]), with_test)
    name, parts = _read(tree, format)
    by_split, has_splits = _by_split(tree, parts)
    if has_splits and not with_test:
        by_split.pop("test", None)
    classes = list(dict.fromkeys(title for split in by_split.values() for part in split for title in part.classes))
    if name in ("voc", "csv"):  # classes seen only in the test split go last, so that it shifts no other
        seen = {title for split in SPLITS[:2] for part in by_split.get(split, []) for title in part.classes}
        classes.sort(key=lambda title: (title not in seen, title))
    has_pictures = any(any(part.found) for part in parts)
    if not has_pictures and not for_results:
        count = sum(len(part.paths) for part in parts)
        message = f"none of its images was found, such as {parts[0].paths[0]}"
        tree.problems.append(Problem("missing image", parts[0].sources[0], message, count))
    splits = {}
    for title, members in by_split.items():
        split = clean(
            _joined(members, classes),
            tree.problems,
            needs_pictures=has_pictures and not for_results,
            as_written=for_results and name == "coco",
        )
        if len(split):
            splits[title] = split
    return Dataset(Path(tree.root), name, classes, splits, has_splits, tree.problems, tree.notes)


def _read(tree: Tree, format: str | None) -> tuple[str, list[Labels]]:
    present = {
        name: files for name, reader in FORMATS.items() if format in (None, name) and (files := reader.sources(tree))
    }
    for name, files in present.items():
        if parts := [part for part in FORMATS[name].read(tree, files) if part.paths]:
            if others := [f"{other.upper()} ({tree.shown(present[other][0])})" for other in present if other != name]:
                tree.notes.append(f"read the {name.upper()} labels, and not those in {' or '.join(others)}")
            return name, parts
    message = f"{tree.lone or tree.root}: found no labelled images in COCO, Pascal VOC, YOLO or CSV form"
    if tables := tree.annotation_files(".csv", ".tsv"):
        FORMATS["csv"].read(tree, tables)  # which says what their header lacks
    raise DataError("; ".join([message, *(problem.message for problem in tree.problems[:2]), *tree.notes[:2]]))


def _by_split(tree: Tree, parts: list[Labels]) -> tuple[dict[str, list[Labels]], bool]:
    named = {part.split for part in parts}
    if named == {None} or (tree.lone and len(named) == 1):
        only = parts[0].split or split_named(os.path.basename(tree.root), alone=True)
        return {only if only in SPLITS else "train": parts}, False
    by_split = {split: [part for part in parts if part.split == split] for split in SPLITS}
    # What is left of `trainval`, or of labels in no split, fills the place that is open.
    placed = {path for members in by_split.values() for part in members for path in part.paths}
    for part in parts:
        if part.split not in SPLITS:
            open_place = "val" if "train" in named and part.split == "trainval" else "train"
            by_split[open_place].append(_without(part, placed))
    by_split = {split: members for split, members in by_split.items() if any(part.paths for part in members)}
    return by_split, named not in ({"train"}, {"trainval"})


def _without(part: Labels, paths: set[str]) -> Labels:
    keep = np.array([path not in paths for path in part.paths])
    rows = keep[np.asarray(part.images, np.int64)]
    for name in "paths", "found", "sources", "sizes", "ids":
        setattr(part, name, [value for value, kept in zip(getattr(part, name), keep) if kept])
    for name in "images", "labels", "boxes", "kinds", "areas":
        if getattr(part, name) is not None:
            setattr(part, name, np.asarray(getattr(part, name))[rows])
    part.images = (keep.cumsum() - 1)[part.images.astype(np.int64)]
    return part


def _joined(parts: list[Labels], classes: list[str]) -> Labels:
    """One split's parts as arrays, with classes matched by name and each image there once."""
    if len({part.fractions for part in parts if len(part.boxes)}) > 1:
        files = listed([part.sources[0] for part in parts if part.sources])
        raise DataError(f"{files}: some give boxes in pixels and some as fractions")
    whole = Labels(parts[0].split, any(part.fractions for part in parts))
    label_of = {name: label for label, name in enumerate(classes)}
    image_of: dict[str, int] = {}
    for part in parts:
        images = np.array([image_of.setdefault(path, len(image_of)) for path in part.paths], np.int64)
        numbers, first = np.unique(images, return_index=True)
        new = first[numbers >= len(whole.paths)].tolist()
        for name in (
            ("paths", "found", "sources", "sizes", "ids") if part.ids else ("paths", "found", "sources", "sizes")
        ):
            getattr(whole, name).extend(map(getattr(part, name).__getitem__, new))
        labels = np.array([label_of[name] for name in part.classes], np.int32)
        whole.categories |= {category: int(labels[label]) for category, label in part.categories.items()}
        whole.images.append(images[np.asarray(part.images, np.int64)])
        whole.labels.append(labels[np.asarray(part.labels, np.int64)])
        whole.boxes.append(np.asarray(part.boxes, np.float64).reshape(-1, 4))
        whole.kinds.append(np.asarray(part.kinds, np.uint8))
    for name in "images", "labels", "boxes", "kinds":
        setattr(whole, name, np.concatenate(getattr(whole, name)))
    if parts[0].areas is not None:
        whole.areas = np.concatenate([part.areas for part in parts])
    whole.sizes = np.array(whole.sizes, np.float64)
    whole.ids = whole.ids or list(range(1, len(whole.paths) + 1))
    whole.categories = whole.categories or {label + 1: label for label in range(len(classes))}
    return whole
