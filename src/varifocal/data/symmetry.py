"""Whether a data set may be flipped, judged by what its objects look like.

Each sampled object finds its nearest neighbours among the others and their flipped copies. If those of one class are
flipped objects of another, and the reverse, flipping would teach wrong labels.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import read_thumbnails
from varifocal.data.images import read_image
from varifocal.data.leaks import find_groups
from varifocal.data.levels import Levels
from varifocal.records import CROWD, DataError, Split

MAX_IMAGES = 200
MAX_OBJECTS = 800
SIDE = 24  # of the square to which an object is resized
CELLS = 4  # across that square
ORIENTATIONS = 8
NEIGHBOURS = 5
MIN_SWAP = 0.25  # how fully two classes must turn into each other, from 0 to 1,
MIN_SIGMAS = 3.0  # and by how many standard errors
MAX_UPRIGHT = 0.56  # the share of unflipped neighbours that still means no preference; chance is a half
MIN_OBJECTS_FOR_NO_UP = 100


class Choice(NamedTuple):
    value: bool
    reason: str


class Patches(NamedTuple):
    pixels: ndarray  # [n, SIDE, SIDE, 3], float32
    labels: ndarray  # [n]
    groups: ndarray  # [n]: of near-copies, for the image that each comes from


class Symmetries:
    """Images are read when the first choice is asked for."""

    def __init__(self, split: Split, classes: Sequence[str], levels: Levels | None, size: int) -> None:
        self.split = split
        self.classes = classes
        self._patches = cache(partial(_sample, split, levels, size))

    def flip(self) -> Choice:
        objects, _ = self._patches()
        if pair := _swapped_classes(objects, axis=2):
            return Choice(False, f"{self._names(pair)} are each other's mirror image")
        return Choice(True, "no class is another's mirror image")

    def flip_vertically(self) -> Choice:
        objects, scenes = self._patches()
        if pair := _swapped_classes(objects, axis=1):
            return Choice(False, f"{self._names(pair)} are each other upside down")
        if len(objects.labels) < MIN_OBJECTS_FOR_NO_UP:
            return Choice(False, "too few objects to judge")
        if _have_a_top(objects) or _have_a_top(scenes):
            return Choice(False, "the images have a top and a bottom")
        return Choice(True, "the images look the same upside down")

    def _names(self, pair: tuple[int, int]) -> str:
        return " and ".join(repr(self.classes[label]) for label in pair)


def _sample(split: Split, levels: Levels | None, size: int) -> tuple[Patches, Patches]:
    """Objects, and the whole images that they come from."""
    rows = _balanced_rows(split)
    row_images = split.box_images()[rows]
    images = np.unique(row_images)
    sampled = split.subset(images)
    groups = find_groups(sampled, read_thumbnails(sampled.paths))

    objects = []
    scenes = []
    for image, group in zip(images, groups):
        with suppress(DataError):  # it is reported when training meets it
            pixels = read_image(split.paths[image], levels, long_side=size).pixels
            scale = np.tile(np.divide(pixels.shape[1::-1], split.sizes[image]), 2)
            scenes.append((_square(pixels), 0, group))
            for row in rows[row_images == image]:
                objects.append((_square(_cut_out(pixels, split.boxes[row] * scale)), split.labels[row], group))
    return _stacked(objects), _stacked(scenes)


def _balanced_rows(split: Split) -> ndarray:
    """Objects of every class alike, from few images."""
    box_images = split.box_images()
    image_order = np.random.default_rng(0).permutation(len(split))
    rows = np.flatnonzero(split.kinds != CROWD)
    rows = rows[np.lexsort([image_order[box_images[rows]], split.labels[rows]])]
    sorted_labels = split.labels[rows]
    rank_in_class = np.arange(len(rows)) - sorted_labels.searchsorted(sorted_labels)
    rows = rows[np.argsort(rank_in_class, kind="stable")]
    first_images = list(dict.fromkeys(box_images[rows].tolist()))[:MAX_IMAGES]
    return rows[np.isin(box_images[rows], first_images)][:MAX_OBJECTS]


def _cut_out(pixels: ndarray, box: ndarray) -> ndarray:
    """With a margin, so that the object's outline shows whole."""
    size = np.maximum(1.15 * (box[2:] - box[:2]), 2).round().astype(int)
    centre = (box[:2] + box[2:] - 1) / 2
    return cv2.getRectSubPix(pixels, size.tolist(), centre.tolist())


def _square(pixels: ndarray) -> ndarray:
    return cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def _stacked(patches: list[tuple[ndarray, int, int]]) -> Patches:
    pixels = np.array([patch[0] for patch in patches], np.float32).reshape(-1, SIDE, SIDE, 3)
    labels, groups = np.array([patch[1:] for patch in patches], np.int64).reshape(-1, 2).T
    return Patches(pixels, labels, groups)


def _pooled(maps: ndarray) -> ndarray:
    """[n, SIDE, SIDE, channels] as [n, CELLS, CELLS, channels]."""
    return maps.reshape(len(maps), CELLS, SIDE // CELLS, CELLS, SIDE // CELLS, -1).mean((2, 4))


def _unit_rows(features: ndarray) -> ndarray:
    rows = features.reshape(len(features), -1)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)


def _shape(pixels: ndarray) -> ndarray:
    """A histogram of oriented gradients (HOG), which ignores colour and whether an object is darker or lighter."""
    down, across = np.gradient(pixels, axis=(1, 2))
    # Doubled angles, summed over the channels: an edge and its opposite count alike.
    cosine = (across**2 - down**2).sum(3, keepdims=True)
    sine = (2 * across * down).sum(3, keepdims=True)
    energy = np.hypot(cosine, sine) + 1e-6
    angles = np.linspace(0, 2 * np.pi, ORIENTATIONS, endpoint=False, dtype=np.float32)
    closeness = ((cosine * np.cos(angles) + sine * np.sin(angles)) / energy).clip(0)
    return _unit_rows(np.sqrt(_pooled(np.sqrt(energy) * closeness**2)))


def _colour_layout(pixels: ndarray) -> ndarray:
    cells = _pooled(pixels)
    return _unit_rows(cells - cells.mean((1, 2), keepdims=True))


def _neighbours(patches: Patches, describe: Callable[[ndarray], ndarray], axis: int) -> tuple[ndarray, ndarray]:
    """The nearest among all patches and their flipped copies: [n, NEIGHBOURS] indices, and which are flipped."""
    features = describe(patches.pixels)
    flipped = describe(np.flip(patches.pixels, axis))
    similarities = features @ np.vstack([features, flipped]).T
    # Copies of one picture share their light and their poses, so they are not compared.
    similarities[np.tile(patches.groups[:, None] == patches.groups, 2)] = -np.inf
    nearest = np.argpartition(-similarities, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    return nearest % len(features), nearest >= len(features)


def _swapped_classes(objects: Patches, axis: int) -> tuple[int, int] | None:
    """Two classes that flipping turns into each other, in shape or in the layout of their colours."""
    present, labels, counts = np.unique(objects.labels, return_inverse=True, return_counts=True)
    if len(present) < 2 or len(labels) <= NEIGHBOURS:
        return None
    standard_error = 0.7 * np.sqrt(1 / counts[:, None] + 1 / counts)  # of two classes that look just alike
    min_swap = np.maximum(MIN_SWAP, MIN_SIGMAS * standard_error)
    for describe in _shape, _colour_layout:
        neighbours, is_flipped = _neighbours(objects, describe, axis)
        # Classes that merely look alike have as many neighbours of each kind, which cancel.
        votes = np.zeros((len(present), len(present)))
        np.add.at(votes, (labels[:, None], labels[neighbours]), np.where(is_flipped, 1, -1))
        shares = (2 * votes / (NEIGHBOURS * counts[:, None])).clip(0)
        swap = np.sqrt(shares * shares.T)  # 1 for exact mirror images, however rare one of them is
        margins = np.triu(swap - min_swap, 1)
        if margins.max() > 0:
            first, second = np.unravel_index(margins.argmax(), margins.shape)
            return int(present[first]), int(present[second])
    return None


def _have_a_top(patches: Patches) -> bool:
    """Whether upright neighbours outnumber upside-down ones. In doubt, they do."""
    if len(np.unique(patches.groups)) <= NEIGHBOURS:
        return True
    _, is_flipped = _neighbours(patches, _shape, axis=1)
    by_chance = 0.5 + 0.7 / math.sqrt(len(patches.labels))  # about two standard errors
    return 1 - is_flipped.mean() > max(MAX_UPRIGHT, by_chance)
