"""Predicting on many files, and writing out what is found as it comes."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from varifocal import files
from varifocal.console import progress_bar, say
from varifocal.data.conversion import check_target
from varifocal.data.formats.yolo import format_rows
from varifocal.data.images import Source, is_video, read_header, read_image, read_pages
from varifocal.data.names import listed
from varifocal.detections import Detections
from varifocal.inference.filters import Filters, Threshold, check_count
from varifocal.inference.loading import Model, load
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.outputs import DRAWN_SIDES, DrawnVideo, Item, JsonList, as_text, coco_rows, detection_rows
from varifocal.inference.pipeline import DECODERS, Pipeline
from varifocal.inference.prelabels import REVIEW, Prelabels, Review, review_page
from varifocal.inference.sources import expand
from varifocal.inference.video import Video
from varifocal.prefetch import prefetched
from varifocal.records import DataError

DETECTIONS = "detections.json"
SOURCES = "sources.json"
COCO_RESULTS = "coco_results.json"
IMAGES = "images"
LABELS = "labels"


@dataclass
class Summary:
    images: int = 0  # frames and pages included
    detections: int = 0
    capped: int = 0  # images that reached the limit on detections
    passed_over: int = 0  # files that are no images or videos
    skipped: list[str] = field(default_factory=list)  # a message for each thing that could not be read or written
    review: list[Review] = field(default_factory=list)  # with `to`, the data set's images, most doubtful first


@dataclass
class _Account:
    """What became of one file, for `sources.json`."""

    source: str
    name: str
    images: int = 0
    detections: int = 0
    capped: int = 0
    problems: list[str] = field(default_factory=list)


def predict(
    model: Model,
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str],
    threshold: Threshold = None,
    classes: Iterable[str] | None = None,
    agnostic: bool = False,
    max_detections: int | None = None,
    tile: int | None = None,
    stride: int = 1,
    draw: bool = True,
    coco: bool = False,
    yolo: bool = False,
    to: str | None = None,
    device: str | None = None,
) -> Summary:
    """Detect objects in files, folders, globs and videos, and write `detections.json` and drawn images to `out`.

    `coco` adds `coco_results.json`, and `yolo` adds `labels/`. `to` makes `out` a data set in that format, in place
    of the drawn images. `stride` takes every so many frames of a video. The filters are those of `Detector.predict`.
    """
    out = Path(out)
    check_count("stride", stride)
    if to is not None:
        check_target(to, out)
        if yolo:
            raise ValueError("--yolo would put a second set of labels in the data set; use --to yolo alone")
        draw = False
    detector = load(model, device=device)
    filters = Filters.of(detector.metadata, threshold, classes, agnostic, max_detections)
    summary = Summary()
    paths = _list_files(sources, summary)
    wanted = {DETECTIONS: True, SOURCES: True, COCO_RESULTS: coco, IMAGES: draw, LABELS: yolo}
    names = [name for name in wanted if wanted[name]]

    with files.output_folder(out, "predict", names, paths) as staging, ExitStack() as stack:
        run = _Run(detector.metadata, staging, out, names, summary)
        stack.callback(run.close)
        if to is not None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=staging, prefix="."))
            run.prelabels = Prelabels(filters, Path(scratch))
            filters = run.prelabels.loose
        run.predict(Pipeline(detector.runner, filters, tile=tile), paths, stride)
        if to is not None and summary.images:
            run.write_dataset(to)
    if summary.capped:
        say(
            f"{summary.capped} of {summary.images} images reached the limit on detections, and may have more. "
            "--max-detections sets the limit, up to what an exported model allows"
        )
    return summary


def _list_files(sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], summary: Summary) -> list[str]:
    listing = expand([sources] if isinstance(sources, str | os.PathLike) else sources)
    if not listing.paths:
        raise DataError("; ".join(map(str, listing.errors)) or "no source was given")
    for error in listing.errors:
        say(f"skipped {error}")
        summary.skipped.append(str(error))
    summary.passed_over = listing.passed_over.total()
    if summary.passed_over:
        kinds = [f"{count} {suffix}" for suffix, count in listing.passed_over.most_common()]
        say(f"passed over files that are no images or videos: {listed(kinds, 10)}")
    return listing.paths


class _Run:
    """Writes the outputs `names` in `staging`, from where they will move to `out`."""

    def __init__(self, metadata: ModelMetadata, staging: Path, out: Path, names: list[str], summary: Summary) -> None:
        self.metadata = metadata
        self.levels = metadata.preprocessing.levels
        self.staging = staging
        self.out = out
        self.names = names
        self.summary = summary
        self.prelabels: Prelabels | None = None
        self.detections = JsonList(staging / DETECTIONS)
        self.coco_results = JsonList(staging / COCO_RESULTS)
        self.video: DrawnVideo | None = None
        self.video_source = ""
        self.many_bands: list[str] = []
        self.accounts: dict[str, _Account] = {}

    def predict(self, pipeline: Pipeline, paths: list[str], stride: int) -> None:
        with closing(self._results(pipeline, paths, stride)) as results:
            undrawn = (result for result in results if self._record(*result))
            deque(prefetched(self._draw, undrawn, DECODERS, ahead=DECODERS), maxlen=0)
        if self.many_bands:
            say(f"only the first three bands were used of {listed(self.many_bands)}")

    def write_dataset(self, format: str) -> None:
        assert self.prelabels
        self.summary.review = self.prelabels.write(self.out, format)
        (self.staging / REVIEW).write_text(review_page(self.summary.review), encoding="utf-8")
        for review in self.summary.review:
            if review.source in self.accounts:
                self.accounts[review.source].name = as_text(Path(review.image).stem)

    def close(self) -> None:
        """Also when the run was stopped, so that what it has done can be opened."""
        self._close_video()
        self.detections.close()
        self.coco_results.close()
        if not self.summary.images:  # nothing is to replace an earlier run
            return
        with closing(JsonList(self.staging / SOURCES)) as sources:
            sources.extend(list(self.accounts.values()))
        if LABELS in self.names:
            self._path(LABELS, "classes.txt").write_text("\n".join([*self.metadata.classes, ""]), encoding="utf-8")

    def _results(self, pipeline: Pipeline, paths: list[str], stride: int) -> Generator[tuple[Item, Detections]]:
        waiting: deque[Item] = deque()

        def sources() -> Iterator[Source]:
            for item in self._items(paths, stride):
                waiting.append(item)
                yield item.picture or item.path

        for found in pipeline.many(sources()):
            item = waiting.popleft()
            if isinstance(found, DataError):
                self._skip(item.path, str(found))
            elif self.prelabels:
                yield item, self.prelabels.add(item, found)
            else:
                yield item, found

    def _items(self, paths: list[str], stride: int) -> Iterator[Item]:
        stems = files.UniqueStems()
        if LABELS in self.names:
            stems.of("classes.txt")
        with progress_bar() as bar:
            task = bar.add_task("Predicting", total=len(paths), note="")
            for path in paths:
                name = stems.of(path)
                self.accounts[path] = _Account(as_text(path), as_text(name))
                try:
                    for item in self._items_of(path, name, stride):
                        bar.update(task, note=item.stem)
                        yield item
                except DataError as error:
                    self._skip(path, str(error))
                bar.advance(task)

    def _items_of(self, path: str, name: str, stride: int) -> Iterator[Item]:
        if is_video(path):
            video = Video(path, stride=stride)
            for number, picture in video.frames():
                yield Item(path, name, number, picture, video.rate / stride)
            if damage := video.damage():
                raise DataError(damage)
            if gaps := video.gaps():
                say(gaps)
            return
        if path.lower().endswith((".jpg", ".jpeg")):  # which have one page, so only a decoding thread need open them
            yield Item(path, name)
            return
        header = read_header(path)
        if header.bands > 3:
            self.many_bands.append(path)
        if header.pages == 1:
            yield Item(path, name)
            return
        for number, picture in read_pages(path, self.levels, stride):
            yield Item(path, name, number, picture)

    def _record(self, item: Item, found: Detections) -> bool:
        """Returns whether it is still to be drawn. A video's frames are drawn here, as they must stay in order."""
        self.detections.extend(detection_rows(item, found))
        if COCO_RESULTS in self.names:
            self.coco_results.extend(coco_rows(item, found, self.metadata))
        for totals in self.summary, self.accounts[item.path]:
            totals.images += 1
            totals.detections += len(found)
            totals.capped += found.capped
        if LABELS in self.names:
            rows = format_rows(found.labels, found.boxes, found.image_size)
            self._write(item, LABELS, ".txt", lambda file: file.write(rows.encode()))
        if IMAGES in self.names and item.rate:
            self._draw_frame(item, found)
        return IMAGES in self.names and not item.rate

    def _draw(self, result: tuple[Item, Detections]) -> None:
        item, found = result
        try:
            picture = item.picture or read_image(item.path, self.levels, long_side=DRAWN_SIDES[1])
        except DataError as error:  # it has changed since it was first read
            self._skip(item.path, str(error))
            return
        image = found.sketch(picture, DRAWN_SIDES).image
        self._write(item, IMAGES, ".jpg", lambda file: image.save(file, "JPEG", quality=90))

    def _draw_frame(self, item: Item, found: Detections) -> None:
        assert item.picture and item.rate
        if self.video_source != item.path:
            self._close_video()
        if self.video is None:
            self.video = DrawnVideo(self._path(IMAGES, f"{item.name}.mp4"), item.rate)
            self.video_source = item.path
        self.video.add(found.sketch(item.picture, DRAWN_SIDES).image)

    def _close_video(self) -> None:
        video = self.video
        self.video = None
        if video and not video.close():
            self._discard(self.video_source, video.path, "cannot write the drawn video")

    def _write(self, item: Item, folder: str, suffix: str, write: Callable[[IO[bytes]], object]) -> None:
        """One file that cannot be written does not end the run."""
        path = self._path(folder, item.stem + suffix)
        try:
            with path.open("xb") as file:
                write(file)
        except FileExistsError:
            self._skip(item.path, f"{self.out / folder / path.name}: a frame and a file both have this name")
        except OSError as error:
            self._discard(item.path, path, f"cannot write it: {error.strerror or error}")

    def _path(self, folder: str, name: str) -> Path:
        (self.staging / folder).mkdir(exist_ok=True)
        return self.staging / folder / name

    def _discard(self, source: str, path: Path, cause: str) -> None:
        with suppress(OSError):
            path.unlink()
        self._skip(source, f"{self.out / path.relative_to(self.staging)}: {cause}")

    def _skip(self, source: str, message: str) -> None:
        say(f"skipped {message}")
        self.summary.skipped.append(message)
        self.accounts[source].problems.append(as_text(message))
