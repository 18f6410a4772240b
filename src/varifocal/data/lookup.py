"""Which image a label means."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from itertools import takewhile

from varifocal.data.images import SUFFIXES
from varifocal.data.names import key, listed, split_named
from varifocal.records import DataError

FEW_FOLDERS = 16


class ImageLookup:
    """`folders` has the names of the files in each folder, and `prefix` is the data folder's path."""

    def __init__(self, folders: dict[str, list[str]], prefix: str, split_of: Callable[[str], str | None]) -> None:
        self.folders, self.prefix, self.split_of = folders, prefix, split_of
        self._listing = cache(lambda folder: frozenset(next(os.walk(folder), ("", [], []))[2]))
        self._stems = cache(lambda folder: _by_stem({folder: folders[folder]}))
        self._choices: dict[tuple[object, ...], str | None] = {}

    @cached_property
    def _images(self) -> dict[str, list[tuple[str, str]]]:
        return _by_stem(self.folders)

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """The folders of images, under each name in their paths."""
        by_name = defaultdict(list)
        for folder in filter(self._stems, self.folders):
            for name in set(key(folder.removeprefix(self.prefix)).split(os.sep)):
                by_name[name].append(folder)
        return by_name

    def _related(self, base: str, names: list[str]) -> list[tuple[str, str]]:
        """The images of that stem in the folders that one of `names` singles out."""
        groups = (self._folders_by_name.get(key(name), []) for name in names)
        folders = dict.fromkeys(folder for group in groups if len(group) <= FEW_FOLDERS for folder in group)
        return [match for folder in folders for match in self._stems(folder).get(base, [])]

    def find(self, written: str, source: str, split: str | None) -> str | None:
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
            names = [*folders.split("/"), *near.removeprefix(self.prefix).split(os.sep)]
            matches = self._related(base, names) or matches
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
            return sum(1 for _ in takewhile(bool, map(str.__eq__, a, b, strict=False)))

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
