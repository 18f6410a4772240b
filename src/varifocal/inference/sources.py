"""The pictures behind files, folders, globs and videos."""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2

from varifocal.data.images import SUFFIXES, Picture
from varifocal.data.tree import walk
from varifocal.records import DataError

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})


def is_video(path: str) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def expand(sources: Sequence[str | os.PathLike[str]]) -> tuple[list[str], list[DataError]]:
    """The files meant, each once, and an error for each source that gives none."""
    files: dict[str, str] = {}
    errors = []
    for source in (os.fspath(each) for each in sources):
        if os.path.isfile(source):
            found = [source]
        else:
            matches = [source] if os.path.isdir(source) else sorted(glob.glob(source, recursive=True))
            found = [path for match in matches for path in _files_at(match)]
        if not found:
            errors.append(
                DataError(f"{source}: {'no images there' if os.path.exists(source) else 'no such file or folder'}")
            )
        for path in found:
            files.setdefault(os.path.abspath(path), path)
    return list(files.values()), errors


def _files_at(path: str) -> list[str]:
    below = (
        [os.path.join(folder, name) for folder, names in walk(path) for name in names]
        if os.path.isdir(path)
        else [path]
    )
    return [file for file in below if Path(file).suffix.lower() in SUFFIXES | VIDEO_SUFFIXES]


class Video:
    def __init__(self, path: str) -> None:
        self.path, self.capture = path, cv2.VideoCapture(os.path.abspath(path))
        self.capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 leaves a phone's film on its side
        rate = self.capture.get(cv2.CAP_PROP_FPS)
        # MPEG-4 holds a rate as a fraction of 16-bit numbers, and some containers give their clock's 90,000.
        self.rate = round(rate, 2 if rate < 655 else 0) if 0.01 <= rate < 65_536 else 25

    def frames(self) -> Iterator[Picture]:
        try:
            for count in itertools.count():
                read, frame = self.capture.read()
                if not read and not count:
                    raise DataError(f"{self.path}: cannot read the video")
                if not read:
                    return
                yield Picture(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), (frame.shape[1], frame.shape[0]))
        finally:
            self.capture.release()
