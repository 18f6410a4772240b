"""The files that `predict` writes, as the detections come."""

import os
from pathlib import Path
from typing import IO, Any, NamedTuple

import cv2
import msgspec
import numpy as np
from PIL import Image

from varifocal.data.images import Picture
from varifocal.detections import Detections
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.video import opencv_path

DRAWN_SIDES = 480, 4096  # a drawn picture's long side is brought within these
LONGEST_INTEGER_ID = 18  # digits, which 64 bits hold


class Item(NamedTuple):
    """One image to predict on: a file, or a frame or a page of one."""

    path: str
    name: str  # of the file's outputs; no other file has it
    frame: int | None = None
    picture: Picture | None = None  # a frame or a page, which is decoded already
    rate: float | None = None  # of its video

    @property
    def stem(self) -> str:
        if self.frame is None:
            return self.name
        return f"{self.name}.{self.frame:06}"

    def place(self) -> dict[str, int]:
        if self.frame is None:
            return {}
        return {"frame": self.frame}


def as_text(path: str) -> str:
    """A file's name need not be Unicode, and JSON must be."""
    return os.fsencode(path).decode(errors="replace")


def detection_rows(item: Item, found: Detections) -> list[dict[str, Any]]:
    image = {"image": as_text(item.path), **item.place()}
    return [image | detection for detection in found.to_dicts()]


def coco_rows(item: Item, found: Detections, metadata: ModelMetadata) -> list[dict[str, Any]]:
    """With names beside the ids, so that they are scored rightly against data that is numbered otherwise."""
    image_id: int | str = as_text(item.stem)
    if item.stem.isdecimal() and len(item.stem) <= LONGEST_INTEGER_ID:
        image_id = int(item.stem)
    image = {"image_id": image_id, "file_name": as_text(item.path).replace(os.sep, "/"), **item.place()}
    rows = []
    for detection, label in zip(found.to_dicts(), found.labels.tolist()):
        left, top, right, bottom = detection["box"]
        box = [left, top, round(right - left, 3), round(bottom - top, 3)]
        category = {"category_id": metadata.category_ids[label], "category_name": detection["label"]}
        rows.append(image | category | {"bbox": box, "score": detection["score"]})
    return rows


class JsonList:
    """A list that grows on the disk, one item to a line. There is no file until something is added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: IO[bytes] | None = None
        self.is_empty = True

    def extend(self, items: list[Any]) -> None:
        if self.file is None:
            self.file = self.path.open("wb")
            self.file.write(b"[")
        if items:
            separator = b"\n" if self.is_empty else b",\n"
            self.file.write(separator + b",\n".join(map(msgspec.json.encode, items)))
            self.is_empty = False

    def close(self) -> None:
        if self.file:
            with self.file:
                self.file.write(b"\n]\n")


class DrawnVideo:
    """OpenCV raises nothing when writing fails, so the file is read back."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path = path
        # MPEG-4 holds a rate as a fraction of 16-bit numbers.
        self.rate = max(0.01, round(rate, 2 if rate < 655 else 0))
        self.writer: cv2.VideoWriter | None = None
        self.frames = 0

    def add(self, image: Image.Image) -> None:
        if self.writer is None:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self.writer = cv2.VideoWriter(opencv_path(self.path), cv2.CAP_FFMPEG, codec, self.rate, image.size)
        self.writer.write(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))
        self.frames += 1

    def close(self) -> bool:
        """Whether the file is whole."""
        if self.writer:
            self.writer.release()
        capture = cv2.VideoCapture(opencv_path(self.path), cv2.CAP_FFMPEG)
        frames = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        capture.release()
        return frames == self.frames
