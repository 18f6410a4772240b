"""What each slot of a batch shows. Only labels are read, so every process can work out the whole batch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.sizing import class_shares
from varifocal.inference.metadata import Preprocessing
from varifocal.inference.preprocessing import SIZE_MULTIPLE
from varifocal.records import CROWD, Split

BY_OBJECT = 0.5  # the share of crops drawn from all objects, rare classes more often; the rest take images in turn
ANYWHERE = 0.25  # the share of those that may fall anywhere in their image, so that all background is seen
MARGIN = 1.15  # a crop's side over that of the object it must hold


class Pick(NamedTuple):
    image: int
    focus: int | None  # which of its boxes the crop must hold
    scale: float
    rng: np.random.Generator


class Sampler:
    """`crop` is the least side of a crop; without it, images come whole, in turn and unzoomed."""

    def __init__(self, split: Split, preprocessing: Preprocessing, seed: int, crop: int | None, zoom: float) -> None:
        self.split = split
        self.preprocessing = preprocessing
        self.seed = seed
        self.crop = crop
        self.zoom = zoom
        self._order = lru_cache(2)(self._shuffled)
        object_weights = np.sqrt(class_shares(split.labels)) * (split.kinds != CROWD)
        self._cumulative_weights = np.cumsum(object_weights)
        scales = np.array([preprocessing.scale(size) for size in split.sizes.tolist()])
        typical_size = np.exp(np.log(split.sizes * scales[:, None]).mean(0))
        self._max_canvas = (typical_size / SIZE_MULTIPLE).round().clip(2).astype(int) * SIZE_MULTIPLE

    def _shuffled(self, epoch: int) -> ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.split))

    def pick(self, epoch: int, position: int) -> Pick:
        rng = np.random.default_rng([self.seed, epoch, position, 1])
        image = int(self._order(epoch)[position % len(self.split)])
        if not self.crop:
            return Pick(image, None, self._scale(image), rng)

        row = None
        if rng.random() < BY_OBJECT:
            row = self._any_object(rng)
            image = int(self.split.starts.searchsorted(row, "right")) - 1
        elif rng.random() > ANYWHERE:
            row = self._object_in(image, rng)
        scale = self._scale(image) * self.zoom ** rng.uniform(-1, 1)
        if row is None:
            return Pick(image, None, scale, rng)
        scale_that_fits = (self._max_canvas / self._box_size(row)).min()
        return Pick(image, row - self.split.starts[image], min(scale, scale_that_fits), rng)

    def _any_object(self, rng: np.random.Generator) -> int:
        total = self._cumulative_weights[-1]
        return int(self._cumulative_weights.searchsorted(rng.random() * total, "right"))

    def _object_in(self, image: int, rng: np.random.Generator) -> int | None:
        """Each of the image's classes is as likely as another."""
        split = self.split
        rows = split.starts[image] + np.flatnonzero(split.kinds[split.rows(image)] != CROWD)
        if not len(rows):
            return None
        labels = split.labels[rows]
        weights = 1 / np.bincount(labels)[labels]
        return int(rng.choice(rows, p=weights / weights.sum()))

    def _scale(self, image: int) -> float:
        return self.preprocessing.scale(self.split.sizes[image].tolist())

    def _box_size(self, row: int) -> ndarray:
        return self.split.boxes[row, 2:] - self.split.boxes[row, :2]

    def canvas(self, picks: Sequence[Pick]) -> tuple[int, int]:
        """As small as the batch's chosen objects allow, and no larger than a typical image."""
        sides = np.full(2, self.crop)
        for pick in picks:
            if pick.focus is not None:
                box_size = self._box_size(self.split.starts[pick.image] + pick.focus)
                sides = np.maximum(sides, MARGIN * pick.scale * box_size)
        sides = np.minimum(sides, self._max_canvas)
        width, height = (SIZE_MULTIPLE * math.ceil(side / SIZE_MULTIPLE) for side in sides)
        return width, height
