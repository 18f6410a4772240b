"""The files of a data set: which there are, and which split each folder belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from varifocal.data.images import is_image
from varifocal.data.lookup import ImageLookup
from varifocal.data.names import SplitName, is_role, is_within, key, split_named, splits_among
from varifocal.files import outputs_of
from varifocal.records import DataError

MAX_DEPTH = 64
LONE_FILE_DEPTH = 3  # how far below a lone annotation file to look for its images
_HIDDEN = ".", "__MACOSX", "~$"
_PREDICT_RECORD = ".varifocal-predict.json"


def walk(root: str, depth: int = MAX_DEPTH, predicted: list[str] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, in order. Hidden ones are passed over, and so is what `predict` wrote.

    The paths of the latter are added to `predicted`.
    """
    real_root = os.path.realpath(root)
    seen: set[str] = set()

    def visit(folder: str, real: str, depth: int, links: int) -> Iterator[tuple[str, list[str]]]:
        if not os.access(folder, os.R_OK | os.X_OK):
            return
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        if "pyvenv.cfg" in entries and seen:
            return
        seen.add(real)
        if _PREDICT_RECORD in entries:
            for name in sorted(outputs_of("predict", folder) & entries.keys()):
                del entries[name]
                if predicted is not None:
                    predicted.append(os.path.join(folder, name))
        names = sorted(name for name in entries if not name.startswith(_HIDDEN))
        subfolders = {name: entries[name].is_symlink() for name in names if _is_folder(entries[name])}
        yield folder, [name for name in names if name not in subfolders]

        for name, is_link in subfolders.items() if depth else ():
            path = os.path.join(folder, name)
            if not is_link:
                yield from visit(path, os.path.join(real, name), depth - 1, links)
                continue
            target = os.path.realpath(path)
            is_repeat = target in seen or is_within(target, real_root)
            # A second path to a folder is worth having only if it gives the folder a role, as `val/images` does.
            gives_role = not links and is_role(name)
            if not is_within(real, target) and (gives_role or not is_repeat):
                yield from visit(path, target, depth - 1, links + 1)

    return visit(root, real_root, depth, 0)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


class Tree:
    """A data folder, or a lone annotation file and its surroundings."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.path.exists(path):
            raise DataError(f"{path}: no such file or folder")
        self.root = os.path.abspath(path)
        self.lone: str | None = None
        if not os.path.isdir(path):
            self.lone = self.root
            self.root = os.path.dirname(self.lone)
        self.prefix = os.path.join(self.root, "")  # a drive's root already ends in a separator
        self.predicted: list[str] = []
        self.folders = dict(walk(self.root, LONE_FILE_DEPTH if self.lone else MAX_DEPTH, self.predicted))
        if self.lone:
            self._include_neighbours()

    def _include_neighbours(self) -> None:
        parent = os.path.dirname(self.root)
        for name in next(os.walk(parent), ("", [], []))[1]:
            if key(name) in ("images", "jpegimages") or split_named(name, alone=True):
                self.folders.update(walk(os.path.join(parent, name), LONE_FILE_DEPTH))

    def include(self, folder: str) -> None:
        """Take in a folder elsewhere, which the labels point to."""
        if folder not in self.folders and os.path.isdir(folder):
            self.folders.update(walk(folder))
            self.__dict__.pop("lookup", None)

    def files(self, *suffixes: str) -> list[str]:
        return [
            os.path.join(folder, name)
            for folder, names in self.folders.items()
            for name in names
            if name.lower().endswith(suffixes)
        ]

    def folders_at(self, folder: str) -> list[str]:
        """The folder and all below it."""
        return [other for other in self.folders if is_within(other, folder)]

    def images_in(self, folder: str) -> list[str]:
        prefix = os.path.join(folder, "")
        return [prefix + name for name in self.folders.get(folder, ()) if is_image(name)]

    def shown(self, path: str) -> str:
        if path == self.root:
            return "."
        return path.removeprefix(self.prefix)

    def split_of(self, folder: str) -> SplitName | None:
        """The split that a folder lies in, not counting the data folder's own name or those above it."""
        if is_within(folder, self.root):
            return self._splits.get(folder)
        return next(filter(None, map(split_named, reversed(Path(folder).parts[-2:]))), None)

    @cached_property
    def _splits(self) -> dict[str, SplitName | None]:
        children: dict[str, dict[str, None]] = defaultdict(dict)
        for folder, names in self.folders.items():
            if any(is_image(name) or name.lower().endswith((".xml", ".txt", ".json", ".csv")) for name in names):
                while folder.startswith(self.prefix) and folder != self.root:
                    folder, name = os.path.split(folder)
                    children[folder][name] = None
        splits: dict[str, SplitName | None] = {self.root: None}
        for parent in sorted(children, key=len):
            stated = splits_among(children[parent], in_a_split=splits[parent] is not None)
            for name in children[parent]:
                splits[os.path.join(parent, name)] = stated.get(name, splits[parent])
        return splits

    @cached_property
    def lookup(self) -> ImageLookup:
        return ImageLookup(self.folders, self.prefix, self.split_of)
