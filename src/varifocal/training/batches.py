"""Training batches. Each depends on the seed, its step and the progress alone, so a run can resume anywhere."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.assign import Truth
from varifocal.console import say
from varifocal.data.images import read_image
from varifocal.devices import pinned, upload
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.preprocessing import SIZE_MULTIPLE, resized
from varifocal.records import CROWD, DataError, Split
from varifocal.training import augmentation, mixing
from varifocal.training.augmentation import Example
from varifocal.training.sampling import Pick, Sampler
from varifocal.training.settings import Settings
from varifocal.training.transforms import Transform, transformed

CACHE_BYTES = 2 << 30  # a data set that takes more than this, decoded, streams from the disk


class Batch(NamedTuple):
    """Pixels travel to the device as uint8, which is a quarter of the bytes."""

    pixels: Tensor  # [B, H, W, 3], uint8
    tables: Tensor  # [B, 256, 3]: the network's input for each value, toned and normalised
    regions: Tensor  # [B, 4], xyxy: outside is padding
    truth: Truth
    paths: list[str]

    def pinned_for(self, device: torch.device) -> Batch:
        """For a loading thread to call, which spares the training thread that copy."""
        return self._replace(pixels=pinned(self.pixels, device))

    def images(self, device: torch.device) -> Tensor:
        """[B, 3, H, W], channels-last and normalised, with zeros as padding."""
        if device.type == "cpu":
            return self._looked_up_by_opencv().permute(0, 3, 1, 2)
        return self._looked_up_on(device).permute(0, 3, 1, 2)

    def _looked_up_by_opencv(self) -> Tensor:
        """Many times as fast as PyTorch's `gather` on a CPU."""
        values = np.zeros(self.pixels.shape, np.float32)
        for image, (left, top, right, bottom) in enumerate(self.regions.tolist()):
            region = image, slice(top, bottom), slice(left, right)
            values[region] = cv2.LUT(self.pixels.numpy()[region], self.tables.numpy()[image, None])
        return torch.from_numpy(values)

    def _looked_up_on(self, device: torch.device) -> Tensor:
        pixels = upload(self.pixels, device)
        tables = upload(self.tables, device)
        left, top, right, bottom = upload(self.regions, device).T[:, :, None, None, None]
        y = torch.arange(pixels.shape[1], device=device)[:, None, None]
        x = torch.arange(pixels.shape[2], device=device)[:, None]
        in_region = ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))
        values = tables.gather(1, pixels.flatten(1, 2).long()).view(pixels.shape)
        return values * in_region


class Batches:
    def __init__(
        self, split: Split, metadata: ModelMetadata, settings: Settings, transform: Transform | None = None
    ) -> None:
        assert settings.batch_size
        if metadata.preprocessing.stretch:
            split = _as_squares(split)
        self.split = split
        self.settings = settings
        self.transform = transform
        self.num_classes = len(metadata.classes)
        self.preprocessing = metadata.preprocessing
        self.batch_size = settings.batch_size
        self.steps_per_epoch = math.ceil(len(split) / self.batch_size)
        self.crop = settings.crop if settings.augment else None
        self.sampler = Sampler(split, metadata.preprocessing, settings.seed, self.crop, settings.zoom)

        self._unreadable: set[int] = set()
        self._kept_side = metadata.preprocessing.long_side * (settings.zoom if self.crop else 1)
        shrink = (self._kept_side / split.sizes.max(1)).clip(max=1)
        decoded_bytes = 3 * (split.sizes.prod(1) * shrink**2).sum()
        self._pixels = lru_cache(None if decoded_bytes < CACHE_BYTES else 0)(self._decode)

    @property
    def crops_per_image(self) -> float:
        if not self.crop:
            return 1
        return max(1, self.preprocessing.long_side / self.crop) ** 2

    def get(self, step: int, slots: range, progress: float = 0.0) -> Batch:
        """Some of the slots of a step's batch; processes and accumulated passes each take their own."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.batch_size
        picks = [self.sampler.pick(epoch, first + slot) for slot in range(self.batch_size)]
        canvas = self.sampler.canvas(picks) if self.crop else None
        strength = 0.0
        if self.settings.mix and canvas:
            strength = mixing.strength_at(step, self.steps_per_epoch, progress)

        paths = []
        examples = []
        tones = []
        for slot in slots:
            pick, example = self._read(picks[slot])
            paths.append(self.split.paths[pick.image])
            example = self._augmented(example, pick, canvas, strength)
            if strength and pick.rng.random() < strength * (mixing.MOSAIC_SHARE + mixing.MIXUP_SHARE):
                example = self._mixed(example, epoch, strength, pick.rng)
            examples.append(example)
            tones.append(
                augmentation.random_tones(self.settings.tone, pick.rng) if canvas else augmentation.PLAIN_TONES
            )
        tables = (np.stack(tones) - self.preprocessing.mean) / self.preprocessing.std
        return collate(examples, tables, paths)

    def _mixed(self, crop: Example, epoch: int, strength: float, rng: np.random.Generator) -> Example:
        """Its partner is drawn for it, and not taken from the batch, which processes divide among them."""
        pick, example = self._read(self.sampler.pick(epoch, int(rng.integers(2**31))))
        partner = self._augmented(example, pick, crop.size, strength)
        mean = self.preprocessing.mean
        return mixing.mixed(mixing.padded(crop, mean), mixing.padded(partner, mean), rng)

    def _augmented(self, example: Example, pick: Pick, canvas: tuple[int, int] | None, strength: float) -> Example:
        if self.transform:
            (rng,) = pick.rng.spawn(1)  # so that its draws change no other augmentation
            count = len(example.boxes)
            example = transformed(example, self.transform, self.num_classes, rng)
            if pick.focus is not None and len(example.boxes) != count:  # the chosen object may be gone
                pick = pick._replace(focus=int(rng.integers(len(example.boxes))) if len(example.boxes) else None)
        for axis, allowed in enumerate([self.settings.flip, self.settings.flip_vertically]):
            if allowed and pick.rng.random() < 0.5:
                example = augmentation.mirrored(example, axis)
        if canvas is None:
            return augmentation.scaled(example, self.preprocessing.resized(example.size))  # just as in prediction
        if strength:
            example = mixing.distorted(example, strength, pick.rng)
        return augmentation.cropped(example, canvas, pick)

    def _read(self, pick: Pick) -> tuple[Pick, Example]:
        """The picked image, or else the next that can be read."""
        image, pixels = self._next_readable(pick.image)
        width, height = self.split.sizes[image].tolist()
        if image != pick.image:
            pick = Pick(image, None, self.preprocessing.scale((width, height)), pick.rng)
        rows = self.split.rows(image)
        is_crowd = self.split.kinds[rows] == CROWD
        return pick, Example(pixels, (width, height), self.split.boxes[rows], self.split.labels[rows], is_crowd)

    def _next_readable(self, first: int) -> tuple[int, ndarray]:
        for image in chain(range(first, len(self.split)), range(first)):
            if image in self._unreadable:
                continue
            try:
                return image, self._pixels(image)
            except DataError as error:
                self._unreadable.add(image)
                say(f"skipped {error}")
        raise DataError(f"none of the training images can be read, such as {self.split.paths[0]}")

    def _decode(self, image: int) -> ndarray:
        pixels = read_image(self.split.paths[image], self.preprocessing.levels, long_side=self._kept_side).pixels
        scale = self._kept_side / max(pixels.shape[:2])
        if scale >= 1:
            return pixels
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
        return resized(pixels, (width, height))


def _as_squares(split: Split) -> Split:
    """Only the frames and boxes change. Pixels follow when they are resized to their frame."""
    squares = split.sizes.max(1, keepdims=True).repeat(2, 1)
    factors = np.tile(squares / split.sizes, 2)[split.box_images()]
    return replace(split, sizes=squares, boxes=split.boxes * factors)


def collate(examples: Sequence[Example], tables: ndarray, paths: list[str]) -> Batch:
    sizes = np.array([example.size for example in examples])
    padded_sizes = sizes + -sizes % SIZE_MULTIPLE
    width, height = padded_sizes.max(0)
    pixels = np.zeros((len(examples), height, width, 3), np.uint8)
    regions = []
    for canvas, example in zip(pixels, examples):
        left, top = example.corner
        bottom = top + example.pixels.shape[0]
        right = left + example.pixels.shape[1]
        canvas[top:bottom, left:right] = example.pixels
        regions.append((left, top, right, bottom))

    truth = Truth.of(
        [torch.from_numpy(example.boxes[~example.is_crowd]) for example in examples],
        [torch.from_numpy(example.labels[~example.is_crowd]) for example in examples],
        padded_sizes=torch.from_numpy(padded_sizes).float(),
        crowds=[torch.from_numpy(example.boxes[example.is_crowd]) for example in examples],
    )
    return Batch(torch.from_numpy(pixels), torch.from_numpy(tables).float(), torch.tensor(regions), truth, paths)
