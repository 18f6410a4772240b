"""Training batches. Each depends on the seed and its step alone, so a run can resume anywhere."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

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
from varifocal.training.sampling import ZOOM, Pick, Sampler

CACHE_BYTES = 2 << 30  # a data set that takes more than this, decoded, streams from the disk


class Batch(NamedTuple):
    images: Tensor
    truth: Truth
    paths: list[str]


class Batches:
    """Crops of at least `crop` pixels a side; or, without it, whole images. `flips` allows x and y."""

    def __init__(
        self,
        split: Split,
        settings: Preprocessing,
        *,
        batch_size: int,
        seed: int,
        crop: int | None,
        flips: Sequence[bool],
    ) -> None:
        self.split, self.settings, self.batch_size, self.flips = split, settings, batch_size, flips
        self.sampler = Sampler(split, settings, seed, crop)
        self.steps_per_epoch = math.ceil(len(split) / batch_size)
        self.unreadable: set[int] = set()
        self._kept_side = settings.long_side * (ZOOM if crop else 1)
        shrink = (self._kept_side / split.sizes.max(1)).clip(max=1)
        fits = 3 * (split.sizes.prod(1) * shrink**2).sum() < CACHE_BYTES
        self._pixels = lru_cache(None if fits else 0)(self._decode)

    def get(self, step: int, slots: range) -> Batch:
        """Some of the places in a step's batch; processes and accumulated passes each take their own."""
        epoch, within = divmod(step, self.steps_per_epoch)
        picks = [self.sampler.pick(epoch, within * self.batch_size + slot) for slot in range(self.batch_size)]
        canvas = self.sampler.canvas(picks) if self.sampler.crop else None
        paths, examples = zip(*(self._example(picks[slot], canvas) for slot in slots))
        truth = Truth.of(
            [torch.from_numpy(example.boxes[~example.crowd]) for example in examples],
            [torch.from_numpy(example.labels[~example.crowd]) for example in examples],
            extents=torch.tensor([padded_shape(example.values)[::-1] for example in examples]).float(),
            crowds=[torch.from_numpy(example.boxes[example.crowd]) for example in examples],
        )
        return Batch(torch.from_numpy(stacked([example.values for example in examples])), truth, list(paths))

    def _example(self, pick: Pick, canvas: tuple[int, int] | None) -> tuple[str, Example]:
        image, pixels = self._next_readable(pick.image)
        rows, (width, height) = self.split.rows(image), self.split.sizes[image].tolist()
        if image != pick.image:
            pick = Pick(image, None, self.settings.scale((width, height)), pick.rng)
        example = Example(pixels, self.split.boxes[rows], self.split.labels[rows], self.split.kinds[rows] == CROWD)
        for axis, allowed in enumerate(self.flips):
            if allowed and pick.rng.random() < 0.5:
                example = augmentation.mirrored(example, (width, height), axis)
        if canvas is None:
            return self.split.paths[image], augmentation.whole(example, (width, height), self.settings)
        return self.split.paths[image], augmentation.cropped(example, (width, height), self.settings, canvas, pick)

    def _next_readable(self, first: int) -> tuple[int, ndarray]:
        for image in chain(range(first, len(self.split)), range(first)):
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
