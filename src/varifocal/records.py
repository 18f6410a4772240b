"""The plain records that pass between layers. Boxes are `xyxy` in pixels of the upright original image."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

SPLITS = ("train", "val", "test")
ORDINARY, DIFFICULT, CROWD = range(3)  # kinds of box
BOX_COLUMNS = ("boxes", "labels", "kinds", "areas")  # those of a split that have a row for each box
WRITTEN_FORMATS = ("coco", "voc", "yolo", "csv", "labelme", "cvat", "label-studio")
FORMAT_NAMES = (*WRITTEN_FORMATS, "jsonl")

Id = int | str
DataPath = str | os.PathLike[str]  # a folder, an annotation file or a layout file
DataPaths = DataPath | Sequence[DataPath]


class DataError(ValueError):
    """A file that cannot be used. The message names it, and the cause."""


class Problem(NamedTuple):
    kind: str
    file: str
    message: str
    number: int = 1  # of the boxes or images concerned


class Entry(NamedTuple):
    """One line of a data set's account: things that were found, and what became of them."""

    what: str  # "label file", "image", "page", "band", "video", "column", "attribute", "class" or "shape"
    name: str  # of the thing, or of the first of them
    number: int
    used: bool
    reason: str  # what they were used as, or why they were ignored


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}{'es' if noun.endswith(('s', 'x')) else 's'}"


@dataclass(frozen=True, eq=False)
class Split:
    """Images and their boxes as a few columns, which keeps millions of boxes small."""

    paths: list[str]
    ids: list[Id]  # as a COCO results file names the images
    sizes: ndarray  # [n, 2], width and height; 0 where unknown
    starts: ndarray  # [n + 1], where each image's boxes begin
    boxes: ndarray  # [m, 4], float64
    labels: ndarray  # [m], indices into the data set's classes
    kinds: ndarray  # [m]
    areas: ndarray  # [m], which sorts objects into COCO's sizes
    categories: dict[Id, int]  # from this split's category ids to the data set's classes

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def has_pictures(self) -> bool:
        """Either every image of a loaded split was found, or none of the data set's was."""
        return os.path.isabs(self.paths[0]) and os.path.isfile(self.paths[0])

    def rows(self, image: int) -> slice:
        return slice(self.starts[image], self.starts[image + 1])

    def objects(self, image: int) -> Iterator[tuple[list[float], int, int]]:
        """Each box of an image, rounded for writing, with its label and its kind."""
        rows = self.rows(image)
        return zip(self.boxes[rows].round(4).tolist(), self.labels[rows].tolist(), self.kinds[rows].tolist())

    def box_images(self) -> ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def shuffled(self) -> ndarray:
        """The images in the same random order each time. The first has a box, if any has one."""
        order = np.random.default_rng(0).permutation(len(self))
        first_with_box = np.argmax(np.diff(self.starts)[order] > 0)
        return np.roll(order, -first_with_box)

    def sample(self, count: int) -> Split:
        return self.subset(np.sort(self.shuffled()[:count]))

    def subset(self, images: Sequence[int] | ndarray) -> Split:
        images = np.asarray(images, np.int64)
        counts = np.diff(self.starts)[images]
        starts = np.concatenate([[0], counts.cumsum()])
        rows = np.arange(starts[-1]) + np.repeat(self.starts[images] - starts[:-1], counts)
        return replace(
            self,
            paths=[self.paths[i] for i in images.tolist()],
            ids=[self.ids[i] for i in images.tolist()],
            sizes=self.sizes[images],
            starts=starts,
            **{name: getattr(self, name)[rows] for name in BOX_COLUMNS},
        )

    def without(self, images: Sequence[int] | ndarray) -> Split:
        return self.subset(np.delete(np.arange(len(self)), images))

    @staticmethod
    def concat(splits: Sequence[Split]) -> Split:
        """One split after another, with the images numbered afresh."""
        counts = np.concatenate([np.diff(split.starts) for split in splits])
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(split, name) for split in splits]) for name in ("sizes", *BOX_COLUMNS)
        }
        return replace(
            splits[0],
            paths=[path for split in splits for path in split.paths],
            ids=list(range(1, len(counts) + 1)),
            starts=np.concatenate([[0], counts.cumsum()]),
            **columns,
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    format: str
    classes: list[str]
    splits: dict[str, Split]
    has_splits: bool  # false if all images are in one part, whatever that is called
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    account: list[Entry] = field(default_factory=list)

    @property
    def has_pictures(self) -> bool:
        """Whether there are images, and not only labels that name some."""
        return bool(self.splits) and all(split.has_pictures for split in self.splits.values())

    def error(self, message: str) -> DataError:
        """With the remarks, which often hold the cause."""
        return DataError("; ".join([f"{self.root}: {message}", *self.remarks()]))

    def totals(self) -> str:
        """The account in one line, such as "used 3 label files, 120 images; ignored 2 columns"."""
        clauses = []
        for verb, used in ("used", True), ("ignored", False):
            counts: Counter[str] = Counter()
            for entry in self.account:
                if entry.used == used:
                    counts[entry.what] += entry.number
            things = [counted(number, what) for what, number in counts.items()]
            clauses.append(f"{verb} {', '.join(things) or 'nothing'}")
        return "; ".join(clauses)

    def category_ids(self) -> list[Id]:
        """Each class's id in COCO files: the data's own, where its splits agree on them."""
        ids: dict[int, Id] = {}
        for split in reversed(self.splits.values()):
            ids |= {label: category for category, label in split.categories.items()}
        if len(set(ids.values())) == len(self.classes):
            return [ids[label] for label in range(len(self.classes))]
        return list(range(1, len(self.classes) + 1))

    def remarks(self) -> list[str]:
        """The notes, and one line for each kind of problem."""
        totals: Counter[str] = Counter()
        for problem in self.problems:
            totals[problem.kind] += problem.number
        first = {problem.kind: problem for problem in reversed(self.problems)}
        lines = [f"{kind} ({n}), as in {first[kind].file}: {first[kind].message}" for kind, n in totals.items()]
        return self.notes + lines
