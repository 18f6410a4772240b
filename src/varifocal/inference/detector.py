"""A trained model, ready to predict."""

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, overload

from varifocal.data.images import Levels, Picture, Source, is_image, read_header, read_pages
from varifocal.detections import Detections
from varifocal.inference.filters import Filters, Threshold, check_count
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.pipeline import Pipeline, Runner
from varifocal.inference.sources import is_one_image, snapshot
from varifocal.inference.video import Video, is_address
from varifocal.records import DataError

if TYPE_CHECKING:
    from varifocal.models.contract import DetectionModel


@dataclass(frozen=True, repr=False)
class Detector:
    runner: Runner
    metadata: ModelMetadata

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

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
        return f"Detector({len(self.classes)} classes, size {self.metadata.preprocessing.long_side})"

    @overload
    def predict(self, source: Source, **options: Any) -> Detections: ...

    @overload
    def predict(self, source: list[Source], **options: Any) -> list[Detections]: ...

    def predict(  # type: ignore[misc]
        self,
        source: Any,
        *,
        threshold: Threshold = None,
        classes: Iterable[str] | None = None,
        agnostic: bool = False,
        max_detections: int | None = None,
        tile: int | None = None,
        bgr: bool = False,
    ) -> Detections | list[Detections]:
        """Detect objects in an image, or in each of a list.

        An image is a path, a file's bytes, an open file, a PIL image, an RGB array [H, W, 3] or a tensor [3, H, W].

        Args:
            threshold: The lowest score to keep, or a mapping from class names to such. It replaces the model's own.
            classes: The names of the classes to return.
            agnostic: Give each object only its best class.
            max_detections: The most to return for an image.
            tile: Cut the image into overlapping squares of this side.
            bgr: Arrays and tensors are in OpenCV's order of channels.
        """
        filters = Filters.of(self.metadata, threshold, classes, agnostic, max_detections)
        pipeline = Pipeline(self.runner, filters, tile=tile, bgr=bgr)
        if isinstance(source, Picture) or not isinstance(source, list | tuple):
            return _telling_cap(pipeline.one(source), max_detections)
        results = []
        for found in pipeline.many(source, overlap=len(source) > 1):
            if isinstance(found, DataError):
                raise found
            results.append(_telling_cap(found, max_detections))
        return results

    def stream(
        self,
        sources: Iterable[Source] | Source | Video | int,
        *,
        stride: int = 1,
        threshold: Threshold = None,
        classes: Iterable[str] | None = None,
        agnostic: bool = False,
        max_detections: int | None = None,
        tile: int | None = None,
        bgr: bool = False,
        overlap: bool = True,
    ) -> Iterator[Detections | DataError]:
        """`predict`, in flat memory, on a video file, a camera's number, a stream's address or an iterable of images.

        Every `stride`-th image is taken. A live source drops the frames that came while the last was worked on.
        An unreadable file in an iterable yields its error. `overlap` takes images ahead and decodes them on threads.
        """
        check_count("stride", stride)
        filters = Filters.of(self.metadata, threshold, classes, agnostic, max_detections)
        pipeline = Pipeline(self.runner, filters, tile=tile, bgr=bgr)
        levels = self.metadata.preprocessing.levels
        results: Iterator[Detections | DataError]
        if video := _as_video(sources, stride):
            results = _numbered(pipeline, video.pictures(), overlap=overlap and not video.is_live)
        elif isinstance(sources, str | os.PathLike) and read_header(sources).pages > 1:
            results = _numbered(pipeline, read_pages(sources, levels, stride), overlap=overlap)
        else:
            results = pipeline.many(_images(sources, stride, levels, ahead=overlap), overlap=overlap)
        return (_telling_cap(found, max_detections) for found in results)


def _as_video(source: Any, stride: int) -> Video | None:
    if isinstance(source, Video):
        if stride != 1:
            raise ValueError("give the stride to `Video`, and not to `stream` as well")
        return source
    if isinstance(source, str | os.PathLike):
        if is_address(source) or not is_image(os.fspath(source)):
            return Video(source, stride=stride)
    elif isinstance(source, int):
        return Video(source, stride=stride)
    return None


def _images(sources: Any, stride: int, levels: Levels | None, *, ahead: bool) -> Iterator[Source]:
    if is_one_image(sources):
        return iter([sources])
    taken = islice(sources, 0, None, stride)
    if ahead and not isinstance(sources, list | tuple):
        return (snapshot(source, levels) for source in taken)
    return taken


def _numbered(
    pipeline: Pipeline, frames: Iterator[tuple[int, Picture]], *, overlap: bool
) -> Iterator[Detections | DataError]:
    numbers: deque[int] = deque()

    def pictures() -> Iterator[Picture]:
        for number, picture in frames:
            numbers.append(number)
            yield picture

    for found in pipeline.many(pictures(), overlap=overlap):
        assert isinstance(found, Detections)  # a picture is decoded already
        yield replace(found, frame=numbers.popleft())


def _telling_cap[T](found: T, max_detections: int | None) -> T:
    """Warn of a limit that the caller did not choose."""
    if isinstance(found, Detections) and found.capped and len(found) != max_detections:
        warnings.warn(
            "an image reached the limit on detections, so there may be more. `capped` marks such results, and "
            "`max_detections` sets the limit, up to what an exported model allows",
            stacklevel=3,
        )
    return found
