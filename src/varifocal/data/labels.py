"""Labels as a reader found them, before any check."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.data.text import is_true
from varifocal.records import CROWD, DIFFICULT, ORDINARY, Id

FLAGS = {CROWD: "iscrowd", DIFFICULT: "difficult"}  # the attribute that marks each kind of box
IMAGE_COLUMNS = "paths", "found", "sources", "sizes", "ids"
_BOX_COLUMNS = "images", "labels", "boxes", "kinds"
_SPACES = re.compile(r"[\x00-\x1f\x7f\xa0\u2007\u202f]")  # control characters, and no-break spaces
_EDGES = re.compile(r"^[\s\u200b\u200e\u200f\u2060\ufeff]+|[\s\u200b\u200e\u200f\u2060\ufeff]+$")


@lru_cache(4096, typed=True)
def class_name(text: object) -> str:
    """Without the characters that cannot be seen, and so must not make a class of their own."""
    return unicodedata.normalize("NFC", _EDGES.sub("", _SPACES.sub(" ", str(text))))


def box_kind(*, crowd: bool, difficult: bool) -> int:
    if crowd:
        return CROWD
    return DIFFICULT if difficult else ORDINARY


def flagged_kind(attributes: Mapping[str, Any]) -> int:
    """The kind of a box, from the attributes of its object."""
    return box_kind(crowd=is_true(attributes.get("iscrowd")), difficult=is_true(attributes.get("difficult")))


def images_by_split(splits: Sequence[str | None]) -> dict[str | None, list[int]]:
    """From the split of each image."""
    return {split: [image for image, each in enumerate(splits) if each == split] for split in dict.fromkeys(splits)}


@dataclass
class Labels:
    """Part of one split. The columns of boxes are lists while a reader fills them, and arrays after `pack`."""

    split: str | None
    fractions: bool = False  # whether boxes are given as fractions of the image's size
    classes: dict[str, int] = field(default_factory=dict)
    is_ordered: bool = False  # whether a file gives the order of the classes
    is_numbered: bool = False  # whether the classes have only numbers, for lack of names
    categories: dict[Id, int] = field(default_factory=dict)

    paths: list[str] = field(default_factory=list)  # as written, where the image was not found
    found: list[bool] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # the file that labels each image; the image itself if none does
    sizes: Any = field(default_factory=list)  # as declared; 0 where not
    ids: list[Id] = field(default_factory=list)  # empty if the format has none

    images: Any = field(default_factory=list)  # for each box
    labels: Any = field(default_factory=list)
    boxes: Any = field(default_factory=list)
    kinds: Any = field(default_factory=list)
    areas: ndarray | None = None

    def add_class(self, name: object) -> int:
        return self.classes.setdefault(class_name(name), len(self.classes))

    def add_image(self, path: str | None, written: str, source: str, size: tuple[float, float] = (0, 0)) -> int:
        self.paths.append(path or written)
        self.found.append(path is not None)
        self.sources.append(source)
        self.sizes.append(size)
        return len(self.paths) - 1

    def add_box(self, image: int, label: int, box: Sequence[float], kind: int = ORDINARY) -> None:
        self.images.append(image)
        self.labels.append(label)
        self.boxes.append(box)
        self.kinds.append(kind)

    def pack(self) -> Labels:
        self.images = np.asarray(self.images, np.int64)
        self.labels = np.asarray(self.labels, np.int32)
        self.boxes = np.asarray(self.boxes, np.float64).reshape(-1, 4)
        self.kinds = np.asarray(self.kinds, np.uint8)
        return self

    def rename_classes(self, names: dict[str, str]) -> None:
        """Classes that get the same name become one."""
        if not names:
            return
        self.is_numbered = False
        old_names = list(self.classes)
        self.classes = {}
        renumbered = np.array([self.add_class(names.get(name, name)) for name in old_names], np.int32)
        self.labels = renumbered[self.labels]
        self.categories = {category: int(renumbered[label]) for category, label in self.categories.items()}

    def subset(self, images: Sequence[int], split: str | None) -> Labels:
        """These images of packed labels, in this order, as part of `split`."""
        places = np.full(len(self.paths), -1)
        places[list(images)] = np.arange(len(images))
        rows = places[self.images] >= 0
        changes = {name: getattr(self, name)[rows] for name in _BOX_COLUMNS}
        changes["images"] = places[changes["images"]]
        changes["areas"] = None if self.areas is None else self.areas[rows]
        for name in IMAGE_COLUMNS:
            if len(column := getattr(self, name)):
                changes[name] = [column[image] for image in images]
        return replace(self, split=split, **changes)

    def divide(self, splits: Sequence[str | None]) -> list[Labels]:
        """By the split of each image."""
        members = images_by_split(splits)
        if len(members) > 1:
            return [self.subset(images, split) for split, images in members.items()]
        return [replace(self, split=next(iter(members), self.split))]
