"""The files of a data set: which there are, which split each belongs to, and which image a label means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from varifocal.data.images import SUFFIXES
from varifocal.records import DataError, Problem

OUTPUT_LIST = ".varifocal-outputs"  # names what `predict` wrote in its folder, which is never data
_SPLIT_WORDS = {
    "trainval": r"train(ing)?[ _-]?val(id|idation)?",
    "train": r"train(ing)?",
    "test": r"test(ing)?",
    "val": r"(mini)?val(id|idation)?|dev",
}
LONE_FILE_DEPTH = 3  # how far below a lone annotation file to look for its images
FEW_FOLDERS = 16


@cache
def split_named(name: str, *, alone: bool = False) -> str | None:
    """The split that a file or folder name mentions; with `alone`, only if it says nothing else."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    for split, pattern in _SPLIT_WORDS.items():
        word = f"(?<![a-z])({pattern})(set|data|images|labels)?"
        if re.fullmatch(word + r"(\d{4})?", words) if alone else re.search(word + "(?![a-z])", words):
            return split
    return None


def key(name: str) -> str:
    """What stays the same when a file name passes through Windows and macOS."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def own_outputs(folder: str | Path) -> list[str]:
    path = Path(folder, OUTPUT_LIST)
    return path.read_text().split() if path.is_file() else []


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
    ours = own_outputs(folder)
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
        self._listings: dict[str, frozenset[str]] = {}
        self._stems = cache(lambda folder: _by_stem({folder: self.folders[folder]}))
        self._choices: dict[tuple[object, ...], str | None] = {}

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
            for index in "_images", "_folders_by_name":
                self.__dict__.pop(index, None)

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
    def _images(self) -> dict[str, list[tuple[str, str]]]:
        return _by_stem(self.folders)

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """The folders of images, under each name in their paths."""
        by_name = defaultdict(list)
        for folder in filter(self._stems, self.folders):
            for name in set(key(self.shown(folder)).split(os.sep)):
                by_name[name].append(folder)
        return by_name

    def _related(self, base: str, names: list[str]) -> list[tuple[str, str]]:
        """The images of that stem in the folders that one of `names` singles out."""
        groups = (self._folders_by_name.get(key(name), []) for name in names)
        folders = dict.fromkeys(folder for group in groups if len(group) <= FEW_FOLDERS for folder in group)
        return [match for folder in folders for match in self._stems(folder).get(base, [])]

    def _listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            self._listings[folder] = frozenset(next(os.walk(folder), ("", [], []))[2])
        return self._listings[folder]

    def find_image(self, written: str, source: str, split: str | None) -> str | None:
        """The image that the label file `source` calls `written`, with or without its folders and suffix."""
        folders, _, name = written.replace("\\", "/").rpartition("/")
        near = source[: source.rindex(os.sep)]
        direct = os.path.normpath(os.path.join(near, folders)) if folders else near
        if name in self._listing(direct):
            return f"{direct}{os.sep}{name}"
        base, dot, suffix = name.rpartition(".")
        base = key(base if dot + suffix.lower() in SUFFIXES else name)
        if not (matches := self._images.get(base)):
            return None
        if len(matches) > FEW_FOLDERS:  # each film's frames have the same names, and ranking them all is quadratic
            matches = self._related(base, [*folders.split("/"), *self.shown(near).split(os.sep)]) or matches
        question = folders, near, split, tuple(dict.fromkeys(folder for folder, _ in matches))
        if question not in self._choices:
            self._choices[question] = self._likeliest_folder(*question, f"{source}: {written}")
        there = [match for folder, match in matches if folder == self._choices[question]]
        if not there:
            return None
        # Labels often name a .jpg that has since become a .png.
        best = min(there, key=lambda match: (match != name, key(match) != key(name)))
        return f"{self._choices[question]}{os.sep}{best}"

    @cached_property
    def _image_splits(self) -> set[str | None]:
        return set(map(self.split_of, {folder for found in self._images.values() for folder, _ in found}))

    def _likeliest_folder(
        self, written: str, near: str, split: str | None, folders: tuple[str, ...], subject: str
    ) -> str | None:
        def shared(a: list[str], b: list[str]) -> int:
            return sum(1 for _ in takewhile(bool, map(str.__eq__, a, b)))

        ranks, beside = {}, key(near).split(os.sep)
        for folder in folders:
            parts, own = key(folder).split(os.sep), self.split_of(folder)
            as_written = shared(parts[::-1], key(written).split("/")[::-1])
            of_another_split = own not in (None, split) and split is not None and split in self._image_splits
            if not of_another_split or (as_written and split_named(written) == own):
                usual = parts[-1] in ("images", "jpegimages", "img", "imgs")
                mirrors = shared(parts[::-1], beside[::-1])  # as annotations/clip1 does images/clip1
                ranks[folder] = as_written, own == split, shared(parts, beside), usual, mirrors
        best = best_ranked(ranks)
        if len(best) > 1:
            raise DataError(f"{subject} could be the image in {listed(best)}; give its folder, or move one away")
        return best[0] if best else None


def _by_stem(folders: dict[str, list[str]]) -> dict[str, list[tuple[str, str]]]:
    images = defaultdict(list)
    for folder, names in folders.items():
        for name in names:
            base, suffix = os.path.splitext(name)
            if suffix.lower() in SUFFIXES:
                images[key(base)].append((folder, name))
    return images


def best_ranked(ranks: Mapping[str, tuple[int, ...]]) -> list[str]:
    top = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == top]


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
