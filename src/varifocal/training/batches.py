"""Training batches. Each depends on the seed and its step alone, so a run can resume anywhere."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.assign import Truth
from varifocal.console import say
from varifocal.data.images import read_image
from varifocal.inference.card import Preprocessing
from varifocal.inference.preprocessing import padded_shape, resized, stacked
from varifocal.records import CROWD, DataError, Split
from varifocal.training import augmentation
from varifocal.training.augmentation import Example

CACHE_BYTES = 2 << 30  # a data set that takes more than this, decoded, streams from the disk


class Batch(NamedTuple):
    images: Tensor
    truth: Truth
    paths: list[str]


class Batches:
    def __init__(
        self, split: Split, settings: Preprocessing, *, batch_size: int, seed: int, augment: bool, flip: bool
    ) -> None:
        self.split, self.settings, self.batch_size, self.seed, self.flip = split, settings, batch_size, seed, flip
        self.canvas = augmentation.canvas_for(split, settings) if augment else None
        self.steps_per_epoch = math.ceil(len(split) / batch_size)
        self.unreadable: set[int] = set()
        self._kept_side = settings.long_side * (augmentation.ZOOM if augment else 1)
        shrink = (self._kept_side / split.sizes.max(1)).clip(max=1)
        fits = 3 * (split.sizes.prod(1) * shrink**2).sum() < CACHE_BYTES
        self._pixels = lru_cache(None if fits else 0)(self._decode)
        self._order = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(split)))

    def get(self, step: int, slots: range) -> Batch:
        """Some of the places in a step's batch; processes and accumulated passes each take their own."""
        epoch, within = divmod(step, self.steps_per_epoch)
        paths, examples = zip(*(self._example(epoch, within * self.batch_size + slot) for slot in slots))
        truth = Truth.of(
            [torch.from_numpy(example.boxes[~example.crowd]) for example in examples],
            [torch.from_numpy(example.labels[~example.crowd]) for example in examples],
            extents=torch.tensor([padded_shape(example.values)[::-1] for example in examples]).float(),
            crowds=[torch.from_numpy(example.boxes[example.crowd]) for example in examples],
        )
        return Batch(stacked([example.values for example in examples]), truth, list(paths))

    def _example(self, epoch: int, position: int) -> tuple[str, Example]:
        image, pixels = self._next_readable(self._order(epoch), position)
        rows, rng = self.split.rows(image), np.random.default_rng([self.seed, epoch, position, 1])
        width, height = self.split.sizes[image].tolist()
        example = Example(pixels, self.split.boxes[rows], self.split.labels[rows], self.split.kinds[rows] == CROWD)
        if self.flip and rng.random() < 0.5:
            example = augmentation.mirrored(example, (width, height))
        if self.canvas is None:
            return self.split.paths[image], augmentation.whole(example, (width, height), self.settings)
        return self.split.paths[image], augmentation.jittered(example, (width, height), self.settings, self.canvas, rng)

    def _next_readable(self, order: ndarray, position: int) -> tuple[int, ndarray]:
        for skipped in range(len(order)):
            image = int(order[(position + skipped) % len(order)])
            if image not in self.unreadable:
                try:
                    return image, self._pixels(image)
                except DataError as error:
                    self.unreadable.add(image)
                    say(f"skipped {error}")
        raise DataError(f"none of the training images can be read, such as {self.split.paths[0]}")

    def _decode(self, image: int) -> ndarray:
        pixels = read_image(self.split.paths[image], self.settings.levels, long_side=self._kept_side).pixels
        scale = self._kept_side / max(pixels.shape[:2])
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
        return resized(pixels, (width, height)) if scale < 1 else pixels
