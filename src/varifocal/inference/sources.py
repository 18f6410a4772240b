"""What a caller gives to predict on: files, folders and globs, or images in memory."""

import glob
import io
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy import ndarray
from PIL import Image

from varifocal.data.images import Levels, Picture, as_picture, contents_of, is_encoded, is_image, is_tensor, is_video
from varifocal.data.tree import walk
from varifocal.inference.video import is_address
from varifocal.records import DataError

SNAPSHOT_BYTES = 32 * 2**20  # a larger file is no camera's frame


@dataclass
class Listing:
    paths: list[str] = field(default_factory=list)  # each file once
    errors: list[DataError] = field(default_factory=list)  # one for each source that gave no file
    passed_over: Counter[str] = field(default_factory=Counter)  # files that are no images or videos, by suffix


def expand(sources: Iterable[str | os.PathLike[str]]) -> Listing:
    """A file that is named is taken whatever its suffix. Folders and globs give their images and videos."""
    listing = Listing()
    taken: dict[str, str] = {}
    others: set[str] = set()
    for source in (os.fspath(each) for each in sources):
        if os.path.isfile(source):
            found = {source: True}
        else:
            found = {path: is_image(path) or is_video(path) for path in _files_at(source)}
        if not any(found.values()):
            listing.errors.append(DataError(f"{source}: {_why_empty(source, bool(found))}"))
        for path, usable in found.items():
            if usable:
                taken.setdefault(os.path.abspath(path), path)
            else:
                others.add(os.path.abspath(path))
    listing.paths = list(taken.values())
    listing.passed_over.update(Path(path).suffix.lower() or "no suffix" for path in sorted(others - taken.keys()))
    return listing


def _files_at(source: str) -> list[str]:
    matches = [source] if os.path.isdir(source) else sorted(glob.glob(source, recursive=True))
    paths = []
    for match in matches:
        if os.path.isdir(match):
            paths += [os.path.join(folder, name) for folder, names in walk(match) for name in names]
        else:
            paths.append(match)
    return paths


def _why_empty(source: str, has_files: bool) -> str:
    if is_address(source):
        return "the command reads files; `Detector.stream` reads cameras and addresses"
    if has_files or os.path.exists(source):
        return "no images or videos there"
    return "no such file or folder"


def is_one_image(source: Any) -> bool:
    """As against an iterable of them. Most images can be iterated too, by row, channel or byte."""
    if isinstance(source, ndarray) and source.dtype.kind in "OUS":  # of paths, or of images
        return False
    if isinstance(source, ndarray) or is_tensor(source):
        return source.ndim < 4
    return is_encoded(source) or isinstance(source, Image.Image | Picture)


def snapshot(source: Any, levels: Levels | None) -> Any:
    """A copy to decode later, as a generator may refill one array, image or file for each frame."""
    if isinstance(source, ndarray):
        return source.copy()
    if is_tensor(source):
        return source.detach().clone()
    if isinstance(source, Picture):
        return source._replace(pixels=source.pixels.copy())
    if isinstance(source, Image.Image):
        return as_picture(source, levels)
    if isinstance(source, str | os.PathLike):
        return _file_snapshot(source)
    if is_encoded(source):
        return contents_of(source)
    return source


def _file_snapshot(path: str | os.PathLike[str]) -> Any:
    with suppress(OSError, ValueError):  # the decoder will report it
        if os.path.getsize(path) <= SNAPSHOT_BYTES:
            copy = io.BytesIO(Path(path).read_bytes())
            copy.name = os.fspath(path)
            return copy
    return path
