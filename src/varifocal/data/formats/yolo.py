"""YOLO: one text file for each image, with rows of class, centre and size as fractions of the image.

The format has no crowd boxes, so we keep those in a `.crowd` file beside the labels, which other tools ignore.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy import ndarray

from varifocal.data.formats import yolo_layout as layout
from varifocal.data.images import is_image
from varifocal.data.labels import Labels
from varifocal.data.names import key, listed, stem
from varifocal.data.tree import Tree, read_text
from varifocal.records import CROWD, ORDINARY, DataError, Dataset, Problem

MAX_CLASSES = 100_000
LabelFiles = Callable[[str], tuple[str | None, dict[str, str]]]
_ROW = re.compile(rb"(\xef\xbb\xbf|\xff\xfe)?\s*\d[\d.]*([\s,;]+[-+\d.eE]+){4}")


def _is_label_file(path: str) -> bool:
    with Path(path).open("rb") as file:
        return bool(_ROW.match(file.read(256).replace(b"\0", b"")))


def sources(tree: Tree) -> list[str]:
    if tree.lone:
        return tree.annotation_files(".yaml", ".yml", ".data", ".txt")
    if first := next(filter(_is_label_file, tree.annotation_files(".txt")), None):
        return [first]
    return [path for path in tree.files(".yaml", ".yml") if b"names" in Path(path).read_bytes()]


def read(tree: Tree, files: list[str]) -> list[Labels]:
    settings, label_files = layout.settings_file(tree), cache(_label_files)
    names = layout.declared_names(*settings) if settings and "names" in settings[1] else None
    name_files, has_keypoints = tree.files(*layout.NAME_FILES), bool(settings and "kpt_shape" in settings[1])
    parts = []
    for (split, folder), images in _images_to_read(tree, settings, label_files).items():
        labels, (label_folder, there) = Labels(split, fractions=True), label_files(folder)
        own_names = names or layout.nearest_names(name_files, label_folder or folder) or {}
        classes = {number: labels.add_class(name) for number, name in own_names.items()}
        for image in images:
            boxes, crowds = (there.get(key(stem(image)) + suffix) for suffix in (".txt", ".crowd"))
            index = labels.add_image(image, image, boxes or image)
            for path, kind in (boxes, ORDINARY), (crowds, CROWD):
                for number, box in _rows(path, classes, has_keypoints) if path else ():
                    labels.add_box(index, classes.get(number, number), box, kind)
        parts.append(labels)
    _report_orphans(tree, parts, label_files)
    if parts and not any(labels.classes for labels in parts):
        tree.notes.append("no data.yaml, classes.txt or obj.names was found, so classes are named by their numbers")
        count = 1 + max(max(labels.labels, default=-1) for labels in parts)
        for labels in parts:
            labels.classes = {str(number): number for number in range(count)}
    return parts


def _images_to_read(tree: Tree, settings: Any, label_files: LabelFiles) -> dict[tuple[str | None, str], list[str]]:
    """By split and folder: those that are declared, and those in any other folder that has labels."""
    declared = layout.declared_images(tree, settings)
    groups = {f"{split} images": images for split, images in declared.items()}
    splits: dict[str, str | None] = {f"{split} images": split for split in declared}
    placed = {image for images in declared.values() for image in images}
    for folder, names in [] if tree.lone and not settings else tree.folders.items():
        images = sorted({os.path.join(folder, name) for name in names if is_image(name)} - placed)
        split = tree.split_of(folder)
        if not images or not (folder + os.sep).startswith(tree.prefix):
            continue
        if label_files(folder)[0]:
            groups[folder], splits[folder] = images, None if split in declared else split
        elif split:
            tree.notes.append(f"not read, as its images have no labels: {tree.shown(folder)}")
    chosen = defaultdict(list)
    for group, split in tree.to_read(splits).items():
        for image in groups[group]:
            chosen[split, os.path.dirname(image)].append(image)
    return chosen


def _label_files(folder: str) -> tuple[str | None, dict[str, str]]:
    """The folder that holds the labels for a folder of images, and the files in it."""
    parts = folder.split(os.sep)
    mirrors = [
        os.sep.join([*parts[:i], name, *parts[i + 1 :]])
        for i in reversed(range(len(parts)))
        if key(parts[i]) in ("images", "jpegimages", "image", "img", "imgs")
        for name in ("labels", "Labels", "label", "annotations", "Annotations")
    ]
    beside = os.path.join(os.path.dirname(folder), "labels")
    stems = _label_names(folder)
    for option in [*mirrors, folder, os.path.join(folder, "labels"), os.path.join(beside, parts[-1]), beside]:
        names = next(os.walk(option), ("", [], []))[2]
        files = {key(name): os.path.join(option, name) for name in names if not name.startswith(".")}
        if not stems.isdisjoint(files):
            return option, files
    return next((option for option in mirrors if os.path.isdir(option)), None), {}


def _report_orphans(tree: Tree, parts: list[Labels], label_files: LabelFiles) -> None:
    folders = {os.path.dirname(labels.paths[0]) for labels in parts}
    orphans = {path for folder in folders for name, path in label_files(folder)[1].items() if name.endswith(".txt")}
    for folder in folders | tree.folders.keys():
        if stems := _label_names(folder):
            orphans -= {*map(label_files(folder)[1].get, stems)}
    for path in sorted(filter(_is_label_file, orphans)):
        tree.problems.append(Problem("missing image", path, "left out: no image has this label file's name"))


def _label_names(folder: str) -> set[str]:
    return {key(stem(name)) + ".txt" for name in os.listdir(folder) if is_image(name)}


def _rows(path: str, classes: dict[int, int], has_keypoints: bool) -> Iterator[tuple[int, tuple[float, ...]]]:
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0]
        fields = line.split()
        if "," in line or ";" in line:  # either decimal commas or separators
            spaced = [field.strip(",;") for field in re.split(r"[\s;]+", line.strip())]
            fields = [f.replace(",", ".") for f in spaced] if len(spaced) >= 5 else re.split(r"[\s,;]+", line.strip())
        if not any(fields):
            continue
        where = f"{path}, line {line_number}"
        try:
            number, *values = map(float, fields[:5] if has_keypoints else fields)
        except ValueError:
            raise DataError(f"{where}: expected numbers, but found {line.strip()[:80]!r}") from None
        if len(values) < 4 or len(values) % 2:
            raise DataError(f"{where}: expected a class and 4 numbers, or a polygon's points, not {len(fields)} values")
        if not (number in classes if classes else number.is_integer() and 0 <= number < MAX_CLASSES):
            known = listed([str(index) for index in classes], 12) if classes else f"0 to {MAX_CLASSES - 1}"
            raise DataError(f"{where}: there is no class {number:g}; the classes are {known}")
        if max(values) > 1.5:
            raise DataError(f"{where}: {max(values):g} looks like pixels, but YOLO labels are fractions from 0 to 1")
        if len(values) == 4:
            x, y, width, height = values
            yield int(number), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        else:
            yield int(number), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))


def format_rows(labels: ndarray, boxes: ndarray, size: tuple[int, int]) -> str:
    values = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / np.tile(size, 2)
    return "".join(f"{label} {x:.8f} {y:.8f} {w:.8f} {h:.8f}\n" for label, (x, y, w, h) in zip(labels, values.tolist()))


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    for name, split in dataset.splits.items():
        for index, file in enumerate(map(Path, images[name])):
            path, rows = out.joinpath("labels", *file.parts[1:]), split.rows(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            crowd = split.kinds[rows] == CROWD
            for suffix, chosen in (".txt", ~crowd), (".crowd", crowd):
                if suffix == ".txt" or chosen.any():
                    text = format_rows(split.labels[rows][chosen], split.boxes[rows][chosen], split.sizes[index])
                    path.with_suffix(suffix).write_text(text)
    folders = {name: Path(files[0]).parent.as_posix() for name, files in images.items()}
    settings = (folders if dataset.has_splits else {"train": "images"}) | {"names": dict(enumerate(dataset.classes))}
    (out / "data.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), encoding="utf-8")
