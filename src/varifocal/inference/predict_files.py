"""Predicting on many files, and writing out what is found as it comes."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from varifocal import files
from varifocal.console import progress_bar, say
from varifocal.data.formats.coco import Result
from varifocal.data.formats.yolo import format_rows
from varifocal.data.images import Picture, read_image
from varifocal.data.tree import OUTPUT_LIST, own_outputs
from varifocal.detections import Detections
from varifocal.drawing import Sketch, colour_of
from varifocal.inference.detector import DECODERS, Detector
from varifocal.inference.loading import Model, load
from varifocal.inference.sources import Video, expand, is_video
from varifocal.prefetch import prefetched
from varifocal.records import DataError

DRAWN_SIDES = 480, 4096  # a drawn picture's long side is brought within these
DETECTIONS, COCO_RESULTS = "detections.json", "coco_results.json"


@dataclass
class Summary:
    images: int = 0  # frames included
    detections: int = 0
    skipped: list[str] = field(default_factory=list)  # a message for each file that could not be read or drawn

    def skip(self, error: DataError) -> None:
        say(f"skipped {error}")
        self.skipped.append(str(error))


def predict(
    model: Model,
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str],
    threshold: float | None = None,
    tile: int | None = None,
    draw: bool = True,
    coco: bool = False,
    yolo: bool = False,
    device: str | None = None,
) -> Summary:
    """Detect objects in files, folders, globs and videos, and write `detections.json` and drawn images to `out`.

    `coco` adds `coco_results.json`, and `yolo` adds `labels/`.
    """
    detector, out, summary = load(model, device=device), Path(out), Summary()
    detector.card.thresholds(threshold)
    paths, errors = expand([sources] if isinstance(sources, str | os.PathLike) else sources)
    if not paths:
        raise DataError("; ".join(map(str, errors)) or "no source was given")
    for error in errors:
        summary.skip(error)
    outputs = {DETECTIONS: True, "images": draw, "labels": yolo, COCO_RESULTS: coco}
    _claim(out, paths, [name for name, wanted in outputs.items() if wanted])
    with ExitStack() as stack:
        writer = _Writer(detector, out, stack, summary, coco=coco, yolo=yolo)
        with closing(_predict_all(detector, paths, writer, draw, threshold=threshold, tile=tile)) as stills:
            for _ in prefetched(writer.draw, stills, DECODERS, ahead=DECODERS):
                pass
    return summary


def _predict_all(
    detector: Detector, paths: list[str], writer: _Writer, draw: bool, **options: Any
) -> Generator[tuple[Detections, str, str]]:
    """Yields each still image that is left to be drawn, with its path and its name."""
    stills, stems = detector.stream((path for path in paths if not is_video(path)), **options), files.UniqueStems()
    with progress_bar() as bar:
        task = bar.add_task("Predicting", total=len(paths), note="")
        for path in paths:
            name = stems.of(path)
            try:
                if is_video(path):
                    _predict_video(detector, path, name, writer, draw, **options)
                elif isinstance(found := next(stills), DataError):
                    raise found
                else:
                    writer.add(found, path, name)
                    if draw:
                        yield found, path, name
            except DataError as error:
                writer.summary.skip(error)
            bar.advance(task)


def drawn(picture: Picture, found: Detections) -> Sketch:
    sketch = Sketch(picture, DRAWN_SIDES)
    captions = [f"{name} {score:.2f}" for name, score in zip(found.names, found.scores)]
    sketch.boxes(found.boxes, [colour_of(label) for label in found.labels], captions)
    return sketch


def _claim(out: Path, paths: list[str], outputs: list[str]) -> None:
    """Only an earlier prediction's files may be written over: `images` and `labels` could be a data set's."""
    ours = own_outputs(out)
    for name in outputs:
        if (out / name).exists() and name not in ours:
            raise FileExistsError(f"{out / name} exists and was not written by predict; choose another --out")
        if name in ours and any(
            os.path.realpath(path).startswith(os.path.realpath(out / name) + os.sep) for path in paths
        ):
            raise FileExistsError(f"{out / name} holds some of the sources; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    (out / OUTPUT_LIST).write_text(" ".join(sorted({*ours, *outputs})))


def _predict_video(detector: Detector, path: str, name: str, writer: _Writer, draw: bool, **options: Any) -> None:
    video, film = Video(path), None
    waiting: deque[Picture] = deque()

    def frames() -> Iterator[Picture]:
        for picture in video.frames():
            waiting.append(picture)
            yield picture

    try:
        for number, found in enumerate(detector.stream(frames(), **options)):
            assert isinstance(found, Detections)
            picture = waiting.popleft()
            writer.add(found, path, f"{name}.{number:06}", frame=number)
            if draw:
                image = drawn(picture, found).image
                target = str(writer.folder("images") / f"{name}.mp4")
                film = film or cv2.VideoWriter(target, cv2.VideoWriter.fourcc(*"mp4v"), video.rate, image.size)
                if draw := film.isOpened():  # OpenCV raises nothing
                    film.write(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))
                else:
                    writer.summary.skip(DataError(f"{target}: cannot write the drawn video"))
    finally:
        if film:
            film.release()


@contextmanager
def _json_list(path: Path) -> Iterator[Any]:
    """A function that appends to a JSON list on disk. After Ctrl-C the list is closed, and holds what was done."""
    interrupt, separator = None, b"\n"
    with files.replacing(path) as file:

        def append(item: object) -> None:
            nonlocal separator
            file.write(separator + msgspec.json.encode(item))
            separator = b",\n"

        file.write(b"[")
        try:
            yield append
        except KeyboardInterrupt as error:
            interrupt = error
        file.write(b"\n]\n")
    if interrupt:
        raise interrupt


class _Writer:
    def __init__(
        self, detector: Detector, out: Path, stack: ExitStack, summary: Summary, *, coco: bool, yolo: bool
    ) -> None:
        self.card, self.out, self.summary, self.yolo = detector.card, out, summary, yolo
        self.append = stack.enter_context(_json_list(out / DETECTIONS))
        self.append_coco = stack.enter_context(_json_list(out / COCO_RESULTS)) if coco else None
        if yolo:
            (self.folder("labels") / "classes.txt").write_text("\n".join([*detector.classes, ""]), encoding="utf-8")

    def folder(self, name: str) -> Path:
        (self.out / name).mkdir(exist_ok=True)
        return self.out / name

    def add(self, found: Detections, path: str, name: str, **extra: int) -> None:
        self.summary.images += 1
        self.summary.detections += len(found)
        path = os.fsencode(path).decode(errors="replace")
        boxes = found.boxes.astype(np.float64).round(3).tolist()
        scores, chances = (
            values.astype(np.float64).round(6).tolist() for values in (found.scores, found.probabilities)
        )
        for box, score, chance, label in zip(boxes, scores, chances, found.labels.tolist()):
            entry = {"image": path, **extra, "label": self.card.classes[label], "score": score}
            self.append(entry | {"probability": None if math.isnan(chance) else chance, "box": box})
            if self.append_coco:
                sized = box[0], box[1], round(box[2] - box[0], 3), round(box[3] - box[1], 3)
                image_id = int(name) if name.isdecimal() and len(name) < 19 else name
                self.append_coco(Result(image_id, self.card.category_ids[label], sized, score, os.path.basename(path)))
        if self.yolo:
            (self.folder("labels") / f"{name}.txt").write_text(format_rows(found.labels, found.boxes, found.image_size))

    def draw(self, still: tuple[Detections, str, str]) -> None:
        found, path, name = still
        try:
            picture = read_image(path, self.card.preprocessing.levels, long_side=DRAWN_SIDES[1])
        except DataError as error:  # it has changed since it was first read
            self.summary.skip(error)
        else:
            drawn(picture, found).image.save(self.folder("images") / f"{name}.jpg", quality=90)
