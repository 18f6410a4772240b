"""A trained model, ready to predict."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, overload

import numpy as np
from numpy import ndarray

from varifocal.data.images import Picture
from varifocal.detections import Detections
from varifocal.inference import tiling
from varifocal.inference.card import Card
from varifocal.inference.preprocessing import Prepared, Source, padded_shape, prepare, to_picture
from varifocal.prefetch import CORES, prefetched
from varifocal.records import DataError

if TYPE_CHECKING:
    from varifocal.models.contract import DetectionModel

Found = tuple[ndarray, ndarray, ndarray]  # boxes in the resized image, scores and labels
DECODERS = min(8, max(1, CORES // 2))
MAX_BATCH = 16


class Runner(Protocol):
    batch_pixels: int

    def __call__(self, batch: Sequence[Prepared], card: Card, threshold: float) -> list[Found]: ...


@dataclass(frozen=True, repr=False)
class Detector:
    runner: Runner
    card: Card

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @property
    def network(self) -> "DetectionModel":
        """Changes to it apply at once. For that, prediction gives up its faster, folded copy from here on."""
        if not hasattr(self.runner, "share"):
            raise ValueError("this needs the model.safetensors; an ONNX file can only predict and be evaluated")
        return self.runner.share()

    @staticmethod
    def from_network(network: "DetectionModel", classes: Sequence[str], size: int) -> Detector:
        """Predict with a network as it is at each call. `size` is the long side that images are resized to."""
        from varifocal.inference.torch_runner import from_network

        return from_network(network, classes, size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.safetensors` file that `load` opens. The network must be a registered model."""
        from varifocal.inference.model_file import save

        save(self, path)

    def __repr__(self) -> str:
        return f"Detector({len(self.classes)} classes, size {self.card.preprocessing.long_side})"

    @overload
    def predict(self, source: Source, *, threshold: float | None = ..., tile: int | None = ...) -> Detections: ...

    @overload
    def predict(
        self, source: list[Source], *, threshold: float | None = ..., tile: int | None = ...
    ) -> list[Detections]: ...

    def predict(
        self, source: Source | list[Source], *, threshold: float | None = None, tile: int | None = None
    ) -> Detections | list[Detections]:
        """Detect objects in a path, a PIL image, an RGB array [H, W, 3] or a tensor [3, H, W], or a list of them.

        `threshold` replaces the model's thresholds on the score. `tile` cuts the image into squares of that side.
        """
        several = isinstance(source, list | tuple) and not isinstance(source, Picture)
        sources: list[Source] = list(source) if several else [source]  # type: ignore[arg-type,list-item]
        results = []
        for found in self.stream(sources, threshold=threshold, tile=tile, overlap=len(sources) > 1):
            if isinstance(found, DataError):
                raise found
            results.append(found)
        return results if several else results[0]

    def stream(
        self,
        sources: Iterable[Source],
        *,
        threshold: float | None = None,
        tile: int | None = None,
        overlap: bool = True,
    ) -> Iterator[Detections | DataError]:
        """`predict` in flat memory. An unreadable file yields its error. `overlap` decodes ahead on threads."""
        thresholds = self.card.thresholds(threshold)
        if tile is None:
            return self._whole(sources, thresholds, overlap)
        return (self._tiled(source, tile, thresholds) for source in sources)

    def _whole(self, sources: Iterable[Source], thresholds: ndarray, overlap: bool) -> Iterator[Detections | DataError]:
        def attempt(source: Source) -> Prepared | DataError:
            try:
                return prepare(source, self.card.preprocessing)
            except DataError as error:
                return error

        batch: list[Prepared] = []
        for image in prefetched(attempt, sources, DECODERS if overlap else 0, ahead=8):
            if batch and not (isinstance(image, Prepared) and self._fits(batch, image)):
                yield from self._run(batch, thresholds)
                batch = []
            if isinstance(image, Prepared):
                batch.append(image)
            else:
                yield image
        if batch:
            yield from self._run(batch, thresholds)

    def _fits(self, batch: list[Prepared], image: Prepared) -> bool:
        """Only equal shapes share a batch, as more padding would change an image's detections."""
        height, width = shape = padded_shape(image.pixels)
        room = min(self.runner.batch_pixels // (height * width), MAX_BATCH)
        return shape == padded_shape(batch[0].pixels) and len(batch) < room

    def _run(self, batch: list[Prepared], thresholds: ndarray) -> Iterator[Detections]:
        for image, (boxes, scores, labels) in zip(batch, self.runner(batch, self.card, thresholds.min())):
            keep, original = scores >= thresholds[labels], np.array(image.original * 2, np.float32)
            boxes = np.minimum(boxes[keep] * (original / np.array(image.resized * 2, np.float32)), original)
            yield self._detections(boxes, scores[keep], labels[keep], image.original)

    def _tiled(self, source: Source, tile: int, thresholds: ndarray) -> Detections | DataError:
        try:
            pixels, size = to_picture(source, self.card.preprocessing, whole=True)
        except DataError as error:
            return error
        tiles = tiling.windows(size, tile)
        flat = tiles.reshape(-1, 4)
        crops = (pixels[top:bottom, left:right] for left, top, right, bottom in flat)
        found = [each for each in self._whole(crops, thresholds, overlap=True) if isinstance(each, Detections)]
        owners = np.repeat(np.arange(len(flat)), [len(each) for each in found])
        boxes, scores, labels = (np.concatenate(c) for c in zip(*((f.boxes, f.scores, f.labels) for f in found)))
        boxes += flat[owners][:, [0, 1, 0, 1]].astype(np.float32)
        return self._detections(*tiling.merge(tiles, owners, boxes, scores, labels), size)

    def _detections(self, boxes: ndarray, scores: ndarray, labels: ndarray, size: tuple[int, int]) -> Detections:
        calibration = self.card.calibration
        chances = calibration.probabilities(scores, labels) if calibration else np.full_like(scores, np.nan)
        return Detections(boxes, scores, labels, [self.classes[label] for label in labels.tolist()], chances, size)
