"""From images to detections: decode ahead, batch, run the network, and map its boxes back."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from copy import replace
from typing import Protocol

import numpy as np
from numpy import ndarray

from varifocal.data.images import Source, as_picture
from varifocal.detections import Detections
from varifocal.inference import tiling
from varifocal.inference.filters import Filters
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.preprocessing import Prepared, padded_shape, prepare
from varifocal.prefetch import CORES, prefetched
from varifocal.records import DataError

Found = tuple[ndarray, ndarray, ndarray]  # boxes in the resized image, scores and labels
DECODERS = min(8, max(1, CORES // 2))
DECODED_AHEAD = 8
MAX_BATCH = 16


class Runner(Protocol):
    """Runs a network. One whose graph is fixed may also have these attributes:

    - `input_size`: the width and height within which images are resized. The runner pads them to it.
    - `max_detections`: the most that it can give for an image.
    """

    @property
    def batch_pixels(self) -> int: ...

    def __call__(self, batch: Sequence[Prepared], metadata: ModelMetadata, threshold: float) -> list[Found]: ...


class Pipeline:
    """One call's way through a model."""

    def __init__(self, runner: Runner, filters: Filters, *, tile: int | None = None, bgr: bool = False) -> None:
        if tile is not None:
            tiling.check_side(tile)
        self.runner = runner
        self.filters = filters
        self.tile = tile
        self.bgr = bgr
        self.input_size: tuple[int, int] | None = getattr(runner, "input_size", None)
        self.limit = min(filters.needed, getattr(runner, "max_detections", None) or filters.needed)
        postprocess = replace(filters.metadata.postprocess, max_detections=self.limit)
        self.metadata = replace(filters.metadata, postprocess=postprocess)

    def one(self, source: Source) -> Detections:
        if self.tile is not None:
            return self._tiled(source, self.tile)
        (found,) = self._run([self._prepare(source)])
        return self.filters.cap(found)

    def many(self, sources: Iterable[Source], *, overlap: bool = True) -> Generator[Detections | DataError]:
        """In order. An unreadable file yields its error. Without `overlap`, no source is taken before it is needed."""
        if overlap and self.tile is None:
            for found in self._batched(sources):
                yield found if isinstance(found, DataError) else self.filters.cap(found)
            return
        for source in sources:
            try:
                yield self.one(source)
            except DataError as error:
                yield error

    def _prepare(self, source: Source) -> Prepared:
        return prepare(source, self.metadata.preprocessing, within=self.input_size, bgr=self.bgr)

    def _batched(self, sources: Iterable[Source]) -> Iterator[Detections | DataError]:
        def attempt(source: Source) -> Prepared | DataError:
            try:
                return self._prepare(source)
            except DataError as error:
                return error

        batch: list[Prepared] = []
        for image in prefetched(attempt, sources, DECODERS, DECODED_AHEAD):
            if batch and not (isinstance(image, Prepared) and self._fits(batch, image)):
                yield from self._run(batch)
                batch = []
            if isinstance(image, Prepared):
                batch.append(image)
            else:
                yield image
        if batch:
            yield from self._run(batch)

    def _fits(self, batch: list[Prepared], image: Prepared) -> bool:
        """Only equal shapes share a batch, as more padding would change an image's detections."""
        height, width = padded_shape(image.pixels)
        room = min(self.runner.batch_pixels // (height * width), MAX_BATCH)
        return (height, width) == padded_shape(batch[0].pixels) and len(batch) < room

    def _run(self, batch: list[Prepared]) -> Iterator[Detections]:
        threshold = float(self.filters.thresholds.min())
        for image, (boxes, scores, labels) in zip(batch, self.runner(batch, self.metadata, threshold), strict=True):
            capped = len(scores) >= self.limit and bool(scores[-1] >= threshold)
            found = self._detections(image.to_original(boxes), scores, labels, image.original, capped)
            yield self.filters.select(found)

    def _tiled(self, source: Source, tile: int) -> Detections:
        picture = as_picture(source, self.metadata.preprocessing.levels, bgr=self.bgr)
        tiles = tiling.windows(picture.size, tile)
        windows = tiles.reshape(-1, 4)
        crops = (picture.crop(window) for window in windows.tolist())
        parts = [self.filters.cap(part) for part in self._batched(crops) if isinstance(part, Detections)]
        owners = np.repeat(np.arange(len(windows)), [len(part) for part in parts])
        boxes = np.concatenate([part.boxes for part in parts])
        boxes += np.tile(windows[owners, :2], 2)
        scores = np.concatenate([part.scores for part in parts])
        labels = np.concatenate([part.labels for part in parts])
        merged = tiling.merge(tiles, owners, boxes, scores, labels)
        found = self._detections(*merged, picture.size, capped=any(part.capped for part in parts))
        found = self.filters.select(found)  # two tiles may give one object different classes
        if self.filters.max_detections is None:  # the model's limit is for each tile
            return found
        return self.filters.cap(found)

    def _detections(
        self, boxes: ndarray, scores: ndarray, labels: ndarray, size: tuple[int, int], capped: bool
    ) -> Detections:
        names = [self.metadata.classes[label] for label in labels.tolist()]
        probabilities = np.full_like(scores, np.nan)
        if self.metadata.calibration:
            probabilities = self.metadata.calibration.probabilities(scores, labels)
        return Detections(boxes, scores, labels, names, probabilities, size, capped)
