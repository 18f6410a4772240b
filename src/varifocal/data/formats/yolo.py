"""YOLO: one text file for each image, with rows of class, centre and size as fractions of the image.

The format has no crowd boxes, so we keep those in a `.crowd` file beside the labels, which other tools ignore.
"""

import os
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from numpy import ndarray

from varifocal.data import shapes, units
from varifocal.data.account import unsettled
from varifocal.data.discovery import refusal
from varifocal.data.formats import yolo_layout, yolo_rows
from varifocal.data.labels import Labels
from varifocal.data.layout import Part
from varifocal.data.names import key, listed, stem
from varifocal.data.reading import Reading
from varifocal.records import CROWD, ORDINARY, DataError, Dataset, Problem

MAX_CLASSES = 100_000


def read(reading: Reading) -> list[Labels]:
    reader = _Reader(reading)
    parts = reading.each_part(reader.read_part)
    # The images of one split and folder stay together, even if two lists name them.
    places: dict[tuple[str | None, str], int] = {}
    for labels in parts:
        places.setdefault((labels.split, os.path.dirname(labels.paths[0])), len(places))
    parts.sort(key=lambda labels: places[labels.split, os.path.dirname(labels.paths[0])])
    reader.account_for_other_files(parts)

    if numbered := [labels for labels in parts if not labels.classes]:
        reading.account.note("no data.yaml, classes.txt or obj.names was found, so classes are named by their numbers")
        count = 1 + max(labels.labels.max(initial=-1) for labels in numbered)
        for labels in numbered:
            labels.classes = {str(number): number for number in range(count)}
            labels.is_numbered = True
    return parts


class _Reader:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.tree = reading.tree
        self.account = reading.account
        self.name_files = yolo_layout.name_files(self.tree)
        self.crowd_files = set(self.tree.files(".crowd"))
        self.names_by_line = cache(yolo_layout.names_by_line)
        self._pairs: dict[tuple[str, str | None, str | None], tuple[str | None, dict[str, str]]] = {}

    def pairs(self, folder: str, part: Part) -> tuple[str | None, dict[str, str]]:
        """The folder of labels for a folder of images, and each image's file there."""
        question = folder, part.labels, part.labels and part.images
        if question not in self._pairs:
            labels = yolo_layout.label_folder(self.tree, folder, part)
            self._pairs[question] = labels, yolo_layout.label_files(self.tree, folder, labels) if labels else {}
        return self._pairs[question]

    def read_part(self, _: Reading, part: Part) -> list[Labels]:
        by_folder = defaultdict(list)
        for written, image in yolo_layout.images_of(self.tree, part):
            if image:
                by_folder[image.rpartition(os.sep)[0]].append(image)
            else:
                message = f"left out: {part.names} lists it, but it was not found"
                self.account.problems.append(Problem("missing image", written, message))
                self.account.count("image", written, "it was not found", used=False)
        if part.names:
            self.account.use_files([part.names], "the images of each split")

        file_of = {image: self.pairs(folder, part)[1].get(image) for folder in by_folder for image in by_folder[folder]}
        files = [path for path in file_of.values() if path]
        self.reading.use(files, part)
        if file_of and not files:
            message = f"none of its {len(file_of)} images has a label file, so all count as background"
            self.account.problems.append(Problem("no labels", part.names or part.images or "", message))
        extras = {} if part.box else yolo_rows.boxes_with_extras(files)
        return [self._read_folder(folder, images, part, extras) for folder, images in by_folder.items()]

    def _read_folder(self, folder: str, images: list[str], part: Part, extras: dict[int, str]) -> Labels:
        label_folder, file_of = self.pairs(folder, part)
        names = part.classes
        name_file = None if names else yolo_layout.nearest_name_file(self.name_files, label_folder or folder)
        if name_file:
            names = self.names_by_line(name_file)
            self.account.use_files([name_file], "the names of the classes")
        rows = _Rows(self.reading, part, names or {}, name_file, extras)
        for image in images:
            path = file_of.get(image)
            index = rows.labels.add_image(image, image, path or image)
            if path and not part.box and (kind := self.reading.kinds.get(path)) in ("kitti", "dota", "visdrone"):
                raise DataError(refusal(path, kind))
            if path:
                rows.read_file(path, index, ORDINARY)
            if path and (crowds := path[: -len(".txt")] + ".crowd") in self.crowd_files:
                rows.read_file(crowds, index, CROWD)
                self.account.use_files([crowds], "crowd boxes")
        return rows.finish()

    def account_for_other_files(self, parts: list[Labels]) -> None:
        """A label file that was not read has no image, or is one that we failed to find for its image."""
        sources = {path: source for labels in parts for path, source in zip(labels.paths, labels.sources)}
        for path, count in Counter(sources.values()).items():
            if count > 1:
                message = f"{count} images have this file's name, and each gets its boxes"
                self.account.problems.append(Problem("shared label file", path, message))
        unread = [
            path for path, kind in self.reading.kinds.items() if kind == "yolo" and path not in self.account.files
        ]
        if not unread or self.tree.lone:
            return

        paired: dict[str, str] = {}
        label_folders = set()
        for folder in self.tree.folders:
            part = next((part for part in self.reading.layout.parts if part.images == folder), Part())
            if self.tree.images_in(folder):
                label_folder, files = self.pairs(folder, part)
                paired |= files
                label_folders.add(label_folder if files else None)
        images = [image for folder in self.tree.folders for image in self.tree.images_in(folder)]
        all_stems = {key(stem(image)) for image in images}
        unlabelled = {key(stem(image)): image for image in images if image not in paired}
        self.account.ignore_files(sorted(set(paired.values()) & set(unread)), "its image is in no split that is read")
        for path in unread:
            name = key(stem(path))
            if path in self.account.files:
                continue
            if name in unlabelled and os.path.dirname(path) not in label_folders:
                message = f"{path} is not used, and {self.tree.shown(unlabelled[name])} has no labels"
                self.account.ignore_files([path], "it is not where its image's labels are looked for")
                if not self.account.is_stated:
                    self.account.doubt(message, "name the folders alike, or give `labels` and `images`")
                self.account.problems.append(Problem("unused label file", path, message))
            elif name in all_stems and os.path.dirname(path) not in label_folders:
                self.account.ignore_files([path], "its image has another label file")
                self.account.note(
                    f"not read, as its images have other labels: {self.tree.shown(os.path.dirname(path))}"
                )
            else:
                self.account.ignore_files([path], "no image has its name")
                message = "left out: no image has this label file's name"
                self.account.problems.append(Problem("missing image", path, message))


class _Rows:
    """The boxes of one folder's files."""

    def __init__(
        self, reading: Reading, part: Part, names: dict[str, str], name_file: str | None, extras: dict[int, str]
    ) -> None:
        if not all(number.isdecimal() for number in names):
            raise DataError(f"YOLO's classes go by number, not as in {listed(list(names))}")
        self.account = reading.account
        self.part = part
        self.name_file = name_file
        self.extras = extras
        self.labels = Labels(part.split, fractions=part.units != "pixels", is_ordered=True)
        self.classes: dict[float, int] = {int(number): self.labels.add_class(name) for number, name in names.items()}
        self.angles: dict[int, float] = {}

    def read_file(self, path: str, image: int, kind: int) -> None:
        for line_number, number, values in yolo_rows.rows_of(path):
            label = self.classes.get(number)
            if label is None:
                label = self._unnamed_class(number, f"{path}, line {line_number}")
            if len(values) == 4 and not self.part.box:
                largest = max(values)
                box = shapes.around_centre(*values)
            else:
                box, largest = self._other_box(values, path, line_number)
            if largest > units.LARGEST_FRACTION and not self.part.units:
                message = f"{path}, line {line_number}: {largest:g} looks like pixels, but YOLO labels are fractions"
                raise unsettled(f"{message} from 0 to 1", "`units: pixels` and the form of `box`")
            self.labels.add_box(image, label, box, kind)

    def _unnamed_class(self, number: float, where: str) -> int:
        if not self.classes and number.is_integer() and 0 <= number < MAX_CLASSES:
            return int(number)
        known = listed([str(each) for each in self.classes], 12) or f"0 to {MAX_CLASSES - 1}"
        if self.name_file and number.is_integer() and 0 <= number < max(self.classes, default=0):
            known += f", as line {number + 1:g} of {self.name_file} is blank"
        raise DataError(f"{where}: there is no class {number:g}; the classes are {known}")

    def _other_box(self, values: list[float], path: str, line_number: int) -> tuple[shapes.Box, float]:
        """Of a row that is not just a centre and a size. Returns the box and its largest value as written."""
        form = self.part.box
        extra = self.extras.get(len(values))
        if len(values) == 5 and 0 <= values[4] <= 1:
            extra = "a score"
        if len(values) > 4 and form in (None, "polygon") and not extra:
            box = yolo_rows.polygon_box(values, f"{path}, line {line_number}", is_stated=bool(form))
            self.account.count("shape", path, shapes.POLYGON, used=True)
            return box, max(box)

        if len(values) > 4 and self.part.angles in ("degrees", "radians"):
            self.angles[len(self.labels.boxes)] = values[4]
        elif len(values) > 4:
            self.account.field("column", "the numbers after the box", f"taken for {extra or 'keypoints'}", used=False)
            if not form:
                self.account.note(f"rows of {len(values) + 1} values are read as a class, a box and {extra}")
        if form in (None, "polygon", "cxcywh"):
            return shapes.around_centre(*values[:4]), max(values[:4])
        corners = np.array([values[:4]])
        shapes.to_corners(corners, form or "")
        return tuple(corners[0]), max(values[:4])

    def finish(self) -> Labels:
        labels = self.labels.pack()
        if self.part.units == "percent":
            labels.boxes /= 100
        if len(labels.boxes) and not self.part.box and labels.fractions:
            units.check_centres(labels.boxes, labels.sources[labels.images[0]])
        units.rotate(labels, self.part, self.angles, "the fifth number", self.account)
        return labels


def format_rows(labels: ndarray, boxes: ndarray, size: tuple[int, int]) -> str:
    values = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / np.tile(size, 2)
    return "".join(f"{label} {x:.8f} {y:.8f} {w:.8f} {h:.8f}\n" for label, (x, y, w, h) in zip(labels, values.tolist()))


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    for name, split in dataset.splits.items():
        for index, file in enumerate(map(Path, images[name])):
            path = out.joinpath("labels", *file.parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = split.rows(index)
            crowd = split.kinds[rows] == CROWD
            for suffix, chosen in (".txt", ~crowd), (".crowd", crowd):
                if suffix == ".txt" or chosen.any():
                    text = format_rows(split.labels[rows][chosen], split.boxes[rows][chosen], split.sizes[index])
                    path.with_suffix(suffix).write_text(text)
    folders = {"train": "images"}
    if dataset.has_splits:
        folders = {name: f"images/{name}" for name in images}
    settings = folders | {"names": dict(enumerate(dataset.classes))}
    (out / "data.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), encoding="utf-8")
