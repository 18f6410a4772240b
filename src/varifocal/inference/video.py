"""Frames from a video file, a camera or a network stream."""

import math
import os
import re
import struct
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import cv2
from numpy import ndarray

from varifocal.data.images import Picture
from varifocal.inference.filters import check_count
from varifocal.records import DataError

TIMEOUT_SECONDS = 10  # for a stream to open, and for each frame of a live source
DEFAULT_RATE = 25
# OpenCV fails alike on a damaged frame and at the end. At the end, each try takes microseconds.
TRIES = 1000


def is_address(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[a-z][a-z0-9+]+://", source, re.IGNORECASE))


class Video:
    """Every `stride`-th frame of a video file, a camera's number or a stream's address, as upright RGB arrays.

    Reading goes on past damage, and a warning at the end says what was lost. A live source is read on a thread,
    and only its newest frame is kept.
    """

    def __init__(self, source: str | os.PathLike[str] | int, *, stride: int = 1) -> None:
        check_count("stride", stride)
        self.stride = stride
        self.name = _shown(source)
        self.dropped = 0  # frames of a live source that went stale
        self._is_file = os.path.isfile(self.name)
        self._capture = _open(source)
        self._declared = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self._is_camera = isinstance(source, int) or str(source).startswith("/dev/video")
        self.is_live = self._is_camera or (is_address(source) and not self._declared)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate: float = rate if 0.01 <= rate < 65_536 else DEFAULT_RATE  # some containers give their clock's 90,000
        self._decoded = 0
        self._failures = 0  # of reads that more frames followed
        self._clock_end = 0  # the number of frames that the time stamps so far have room for
        self._stop = threading.Event()

    def __iter__(self) -> Iterator[ndarray]:
        return (picture.pixels for _, picture in self.pictures())

    def pictures(self) -> Generator[tuple[int, Picture]]:
        """`frames`, with a warning for what was lost."""
        yield from self.frames()
        if message := self.damage() or self.gaps():
            warnings.warn(message, stacklevel=2)

    def frames(self) -> Generator[tuple[int, Picture]]:
        """Each frame and its number. Afterwards, ask `damage` and `gaps`."""
        if not self._capture.isOpened():
            raise ValueError(f"{self.name} has been read already; open it again")
        for number, frame in self._newest() if self.is_live else self._in_order():
            height, width = frame.shape[:2]
            yield number, Picture(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), (width, height))

    def damage(self) -> str | None:
        """A message, if frames were surely lost."""
        if not self._failures and not self._ends_early():
            return None
        total = max(self._declared, self._decoded + self._failures)
        lost = total - self._decoded
        return f"{self.name}: {lost} of its {total} frames could not be read, as it is damaged or cut short"

    def gaps(self) -> str | None:
        """A message, if the time stamps skip frames. Many containers show damage in no other way."""
        missing = min(self._declared, self._clock_end) - self._decoded
        if missing < 1 or self._declared - self._decoded < 2:
            return None
        return (
            f"{self.name}: {self._decoded} frames were read, and its length has room for {missing} more. "
            "Either its frame rate varies, or those were lost to damage"
        )

    def _ends_early(self) -> bool:
        expected: float = self._declared
        slack = 0.0
        if not self.name.lower().endswith(".avi"):  # which counts its frames exactly
            slack = 1 + min(self.rate, 0.1 * expected)  # sound often runs a little longer than the picture
        if self._is_file:
            expected = min(expected, _playing_seconds(self.name) * self.rate)
        return expected - max(self._decoded, self._clock_end) > slack

    def _in_order(self) -> Iterator[tuple[int, ndarray]]:
        number = -1
        due = 0
        try:
            while not self._stop.is_set() and self._grab():
                stamp = round(self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 * self.rate)
                self._clock_end = max(self._clock_end, stamp + 1)
                number += 1
                if self._failures:  # only the clock tells how many frames were lost
                    number = max(number, stamp)
                if number < due:
                    continue
                due = number - number % self.stride + self.stride
                retrieved, frame = self._capture.retrieve()
                if not retrieved:
                    raise DataError(f"{self.name}: cannot decode frame {number}")
                yield number, frame
        finally:
            self._capture.release()
        if not self._decoded:
            raise DataError(f"{self.name}: it has no frame that can be read")

    def _grab(self) -> bool:
        """Move to the next frame that can be decoded, if there is one."""
        start = time.monotonic()
        for failures in range(TRIES):
            if self._capture.grab():
                self._decoded += 1
                self._failures += failures
                return True
            if self.is_live and time.monotonic() - start > 0.9 * TIMEOUT_SECONDS:
                raise DataError(f"{self.name}: no frame has come for {TIMEOUT_SECONDS} seconds")
        if self._is_camera:
            raise DataError(f"{self.name}: it gives no more frames")
        return False

    def _newest(self) -> Iterator[tuple[int, ndarray]]:
        newest: list[tuple[int, ndarray]] = []
        ending: list[Exception | None] = []
        changed = threading.Condition()

        def read() -> None:
            failure = None
            try:
                for frame in self._in_order():
                    with changed:
                        self.dropped += len(newest)
                        newest[:] = [frame]
                        changed.notify()
            except Exception as error:  # the consumer raises it
                failure = error
            with changed:
                ending.append(failure)
                changed.notify()

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: newest or ending)
                    if not newest:
                        break
                    frame = newest.pop()
                yield frame
        finally:
            self._stop.set()
            reader.join()  # so that the camera is free again
        if ending[0]:
            raise ending[0]


def _playing_seconds(path: str) -> float:
    """From an MP4's header, or else infinite. A trimmed MP4 still counts the frames that it hides, as does OpenCV."""
    with open(path, "rb") as file, suppress(struct.error, ArithmeticError, ValueError, OSError):
        while True:
            start = file.tell()
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16))
            if kind == b"moov":
                (version,) = struct.unpack("B3x", file.read(4))
                layout = ">16xIQ" if version else ">8xII"
                ticks_per_second, ticks = struct.unpack_from(layout, file.read(28))
                return ticks / ticks_per_second or math.inf
            if size == 0 or (start == 0 and kind != b"ftyp"):
                break
            file.seek(start + max(8, long_size if size == 1 else size))
    return math.inf


def _shown(source: object) -> str:
    """For messages, which must not hold an address's password or token."""
    if isinstance(source, int):
        return f"camera {source}"
    if is_address(source):
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", str(source))
    return str(source)


def _open(source: Any) -> cv2.VideoCapture:
    name = _shown(source)
    if isinstance(source, bool):
        raise TypeError(f"expected a path, an address or a camera's number, not {source}")
    if isinstance(source, int) or name.startswith("/dev/video"):
        capture = cv2.VideoCapture(source)
        cause = "cannot open the camera"
    elif is_address(source):
        wait = round(1000 * TIMEOUT_SECONDS)
        options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, wait, cv2.CAP_PROP_READ_TIMEOUT_MSEC, wait]
        capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, options)
        cause = "cannot open the stream"
    elif os.path.isdir(source):
        raise DataError(f"{name}: this is a folder; give a list of its images, or use `varifocal.predict`")
    elif os.path.exists(source):
        capture = cv2.VideoCapture(opencv_path(source), cv2.CAP_FFMPEG)
        cause = "cannot read the video"
    else:
        raise DataError(f"{name}: no such file")
    if not capture.isOpened():
        raise DataError(f"{name}: {cause}")
    return capture


def opencv_path(path: str | os.PathLike[str]) -> Any:
    """FFmpeg takes a relative name with a colon for an address, and OpenCV crashes on a `str` that is not Unicode."""
    return os.fsencode(os.path.abspath(path))
