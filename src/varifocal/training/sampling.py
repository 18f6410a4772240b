"""What each place in a batch shows. Only labels are read, so every process can work out the whole batch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from varifocal.data.sizing import class_shares
from varifocal.inference.card import Preprocessing
from varifocal.inference.preprocessing import SIZE_MULTIPLE
from varifocal.records import CROWD, Split

ZOOM = 1.3  # at most, in and out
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

    def __init__(self, split: Split, settings: Preprocessing, seed: int, crop: int | None) -> None:
        self.split, self.settings, self.seed, self.crop = split, settings, seed, crop
        self.order = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(split)))
        self._cumulative = np.cumsum(np.sqrt(class_shares(split.labels)) * (split.kinds != CROWD))
        scales = np.array([settings.scale(size) for size in split.sizes.tolist()])
        typical = np.exp(np.log(split.sizes * scales[:, None]).mean(0))
        self._largest = (typical / SIZE_MULTIPLE).round().clip(2).astype(int) * SIZE_MULTIPLE

    def pick(self, epoch: int, position: int) -> Pick:
        split, rng = self.split, np.random.default_rng([self.seed, epoch, position, 1])
        image, row = int(self.order(epoch)[position % len(split)]), None
        if self.crop and rng.random() < BY_OBJECT:
            row = int(self._cumulative.searchsorted(rng.random() * self._cumulative[-1], "right"))
            image = int(split.starts.searchsorted(row, "right")) - 1
        elif self.crop and rng.random() > ANYWHERE:
            rows = split.starts[image] + np.flatnonzero(split.kinds[split.rows(image)] != CROWD)
            if len(rows):
                weights = 1 / np.bincount(split.labels[rows])[split.labels[rows]]
                row = rng.choice(rows, p=weights / weights.sum())
        scale = self.settings.scale(split.sizes[image].tolist()) * (ZOOM ** rng.uniform(-1, 1) if self.crop else 1)
        if row is None:
            return Pick(image, None, scale, rng)
        fitting = (self._largest / (split.boxes[row, 2:] - split.boxes[row, :2])).min()
        return Pick(image, row - split.starts[image], min(scale, fitting), rng)

    def canvas(self, picks: Sequence[Pick]) -> tuple[int, int]:
        """As small as the batch's chosen objects allow, and no larger than a typical image."""
        sides = np.full(2, self.crop)
        for image, focus, scale, _ in picks:
            if focus is not None:
                box = self.split.boxes[self.split.starts[image] + focus]
                sides = np.maximum(sides, MARGIN * scale * (box[2:] - box[:2]))
        width, height = (SIZE_MULTIPLE * math.ceil(side / SIZE_MULTIPLE) for side in np.minimum(sides, self._largest))
        return width, height
