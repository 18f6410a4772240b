"""The files of a data set: which there are, and which split each belongs to."""

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from varifocal.data.lookup import ImageLookup
from varifocal.data.names import key, listed, split_named
from varifocal.files import outputs_of
from varifocal.records import DataError, Problem

LONE_FILE_DEPTH = 3  # how far below a lone annotation file to look for its images


def walk(folder: str, depth: int = 64, seen: set[str] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, in order, following links but not their loops. Hidden ones are passed over."""
    seen = seen or set()
    real = os.path.realpath(folder)
    if real in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    with os.scandir(folder) as listing:
        entries = sorted((e.name, e.is_dir()) for e in listing if not e.name.startswith((".", "__MACOSX", "~$")))
    if ("pyvenv.cfg", False) in entries and seen:
        return
    ours = outputs_of("predict", folder)
    yield folder, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder and depth and name not in ours:
            yield from walk(os.path.join(folder, name), depth - 1, seen | {real})


class Tree:
    """A data folder, or a lone annotation file and its surroundings. Readers leave their remarks here too."""

    def __init__(self, path: Path, with_test: bool) -> None:
        if not path.exists():
            raise DataError(f"{path}: no such file or folder")
        self.lone = None if path.is_dir() else os.path.abspath(path)
        self.root = os.path.dirname(self.lone) if self.lone else os.path.abspath(path)
        self.prefix = os.path.join(self.root, "")  # a drive's root already ends in a separator
        self.with_test = with_test
        self.notes: list[str] = []
        self.problems: list[Problem] = []

    @cached_property
    def folders(self) -> dict[str, list[str]]:
        if not self.lone:
            return dict(walk(self.root))
        folders, parent = dict(walk(self.root, LONE_FILE_DEPTH)), os.path.dirname(self.root)
        for name in next(os.walk(parent), ("", [], []))[1]:
            if key(name) in ("images", "jpegimages") or split_named(name, alone=True):
                folders |= walk(os.path.join(parent, name), LONE_FILE_DEPTH)
        return folders

    def include(self, folder: str) -> None:
        """Take in a folder elsewhere, which the labels point to."""
        if folder not in self.folders and os.path.isdir(folder):
            self.folders.update(walk(folder))
            self.__dict__.pop("_lookup", None)

    def files(self, *suffixes: str) -> list[str]:
        return [
            folder + os.sep + name
            for folder, names in self.folders.items()
            for name in names
            if (os.sep + name.lower()).endswith(suffixes)
        ]

    def annotation_files(self, *suffixes: str) -> list[str]:
        if self.lone:
            return [self.lone] if self.lone.lower().endswith(suffixes) else []
        files = self.files(*suffixes)
        # A file for one image says nothing of the split by its own name.
        splits = [
            self.split_of(os.path.dirname(path) if path[-4:].lower() in (".xml", ".txt") else path) for path in files
        ]
        return [path for path, split in zip(files, splits) if split != "test"] if self._skips_test(splits) else files

    def _skips_test(self, splits: Collection[str | None]) -> bool:
        """Unless training has labels of its own, the test split is needed to keep its images out of the rest."""
        return not self.with_test and "train" in splits and ("val" in splits or "trainval" not in splits)

    def shown(self, path: str) -> str:
        return path.removeprefix(self.prefix)

    def split_of(self, path: str) -> str | None:
        """By the innermost name that mentions a split, not counting the data folder's own or those above it."""
        inside = path.startswith(self.prefix) or path == self.root
        parts = path.removeprefix(self.root).split(os.sep) if inside else path.split(os.sep)[-2:]
        return next(filter(None, map(split_named, reversed(parts))), None)

    def to_read(self, splits: dict[str, str | None]) -> dict[str, str | None]:
        """Leave out the test split if it is not wanted, and what only repeats other splits."""
        named = set(splits.values())
        unread: set[str | None] = set()
        if "train" in named:
            unread = {None, "trainval"} if "val" in named else {None}
        if repeats := [self.shown(path) for path, split in splits.items() if split in unread]:
            self.notes.append(f"not read, as there are files for each split: {listed(repeats)}")
        if self._skips_test(named):
            unread.add("test")
        return {path: split for path, split in splits.items() if split not in unread}

    @cached_property
    def _lookup(self) -> ImageLookup:
        return ImageLookup(self.folders, self.prefix, self.split_of)

    def find_image(self, written: str, source: str, split: str | None) -> str | None:
        """The image that the label file `source` calls `written`, with or without its folders and suffix."""
        return self._lookup.find(written, source, split)


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
