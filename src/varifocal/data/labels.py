"""Labels as a reader found them, before any check."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.records import ORDINARY, Id


@lru_cache(4096)
def class_name(text: object) -> str:
    """Without control characters, which no label format or terminal can carry."""
    return unicodedata.normalize("NFC", re.sub(r"[\x00-\x1f\x7f]", " ", str(text)).strip())


@dataclass
class Labels:
    """Part of one split. The columns are lists while a reader fills them, or arrays if it has them whole."""

    split: str | None
    fractions: bool = False  # whether boxes are given as fractions of the image's size
    classes: dict[str, int] = field(default_factory=dict)
    categories: dict[Id, int] = field(default_factory=dict)

    paths: list[str] = field(default_factory=list)  # as written, where the image was not found
    found: list[bool] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # the file that labels each image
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

    def add_box(self, image: int, label: int, box: tuple[float, ...], kind: int = ORDINARY) -> None:
        self.images.append(image)
        self.labels.append(label)
        self.boxes.append(box)
        self.kinds.append(kind)

    def sort_classes(self) -> None:
        """For formats with no class list, so that the order of rows and files does not matter."""
        order = {name: place for place, name in enumerate(sorted(self.classes))}
        self.labels = np.array([order[name] for name in self.classes], np.int32)[np.array(self.labels, np.int32)]
        self.classes = order
