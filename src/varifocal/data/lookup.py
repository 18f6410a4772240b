"""Which image a label means."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import NamedTuple

from varifocal.data.images import SUFFIXES
from varifocal.data.names import is_role, is_within, key, listed, split_named, tails
from varifocal.records import DataError

FEW_FOLDERS = 16


class Asker(NamedTuple):
    """The label file that names an image."""

    source: str
    split: str | None
    root: str | None = None  # the folder that a layout gives for its images


class ImageLookup:
    """`folders` has the names of the files in each folder, and `prefix` is the data folder's path."""

    def __init__(self, folders: dict[str, list[str]], prefix: str, split_of: Callable[[str], str | None]) -> None:
        self.folders = folders
        self.prefix = prefix
        self.split_of = split_of
        self._listing = cache(lambda folder: frozenset(folders.get(folder) or next(os.walk(folder), ("", [], []))[2]))
        self._stems = cache(lambda folder: _by_stem({folder: folders[folder]}))
        self._direct = cache(_direct_folder)
        self._choices: dict[tuple[object, ...], str | None] = {}

    def find(self, written: str, asker: Asker) -> str | None:
        """The image that a label calls `written`, with or without its folders and suffix."""
        folders, _, name = written.replace("\\", "/").rpartition("/")
        near = asker.source.rpartition(os.sep)[0]
        direct = self._direct(asker.root or near, folders)
        if name in self._listing(direct):
            return f"{direct}{os.sep}{name}"
        if not self._images:
            return None
        base, dot, suffix = name.rpartition(".")
        base = key(base if dot + suffix.lower() in SUFFIXES else name)
        matches = self._images.get(base, [])
        if len(matches) > FEW_FOLDERS:  # each video's frames have the same names, and ranking them all is quadratic
            names = [*folders.split("/"), *near.removeprefix(self.prefix).split(os.sep)]
            matches = self._related(base, names) or matches
        candidates = tuple(dict.fromkeys([folder for folder, _ in matches]))
        question = folders, near, asker.split, asker.root, candidates
        if question not in self._choices:
            self._choices[question] = self._likeliest_folder(written, folders, candidates, asker)
        chosen = self._choices[question]
        there = [match for folder, match in matches if folder == chosen]
        if not there:
            return None
        if name not in there:  # labels often name a .jpg that has since become a .png
            name = min(there, key=lambda match: key(match) != key(name))
        return f"{chosen}{os.sep}{name}"

    def find_all(self, names: Sequence[str], asker: Asker) -> list[str | None]:
        """The images that one file names. A missing one never takes the place of another that the file names."""
        if not self._image_folders and not re.search(r"[/\\]", "".join(names)):  # labels alone, as for scoring
            return [None] * len(names)
        paths = [self.find(name, asker) for name in names]
        claims: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (name, path) in enumerate(zip(names, paths)):
            if path:
                written = name.replace("\\", "/").rpartition("/")[0]
                claims[path.rpartition(os.sep)[0]][written].append(index)
        for folder, by_written in claims.items():
            for written in _misdirected(folder, list(by_written)):
                for index in by_written[written]:
                    paths[index] = None
        _drop_double_claims(names, paths, asker.source)
        return paths

    @cached_property
    def _images(self) -> dict[str, list[tuple[str, str]]]:
        return _by_stem(self.folders)

    @cached_property
    def _image_folders(self) -> list[str]:
        return [folder for folder, names in self.folders.items() if any(map(_has_image_suffix, names))]

    @cached_property
    def _image_splits(self) -> set[str | None]:
        return set(map(self.split_of, self._image_folders))

    @cached_property
    def _folder_tails(self) -> set[str]:
        inside = [folder for folder in self._image_folders if folder.startswith(self.prefix)]
        return {tail for folder in inside for tail in tails(folder.removeprefix(self.prefix))}

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """The folders of images, under each name in their paths."""
        by_name = defaultdict(list)
        for folder in self._image_folders:
            for name in set(key(folder.removeprefix(self.prefix)).split(os.sep)):
                by_name[name].append(folder)
        return by_name

    def _related(self, base: str, names: list[str]) -> list[tuple[str, str]]:
        """The images of that stem in the folders that one of `names` singles out."""
        groups = (self._folders_by_name.get(key(name), []) for name in names)
        folders = dict.fromkeys(folder for group in groups if len(group) <= FEW_FOLDERS for folder in group)
        return [match for folder in folders for match in self._stems(folder).get(base, [])]

    def _likeliest_folder(self, name: str, written: str, candidates: Sequence[str], asker: Asker) -> str | None:
        near = os.path.dirname(asker.source)
        beside = key(near).split(os.sep)
        # If the folder that the label gives is there, an image in another folder is another image.
        longest_known = next((tail for tail in tails(written) if tail in self._folder_tails), None)
        required = len(longest_known.split("/")) if longest_known else 0
        ranks = {}
        for folder in candidates:
            if asker.root and not is_within(folder, asker.root):
                continue
            parts = key(folder).split(os.sep)
            own = self.split_of(folder)
            as_written = _agreement(folder, written)
            of_another_split = own not in (None, asker.split) and asker.split in self._image_splits - {None}
            if of_another_split and not asker.root and not (as_written and split_named(written) == own):
                continue
            # Labels still say `train/` or `images/` after their images have been moved to another split.
            was_moved = (folder == near or (own and own == asker.split)) and is_role(longest_known or "")
            if as_written < required and not was_moved:
                continue
            usual = parts[-1] in ("images", "jpegimages", "img", "imgs")
            mirrors = _shared(parts[::-1], beside[::-1])  # as annotations/clip1 does images/clip1
            ranks[folder] = as_written, own == asker.split, _shared(parts, beside), usual, mirrors
        best = best_ranked(ranks)
        if len(best) > 1:
            raise DataError(
                f"{asker.source}: {name} could be the image in {listed(best)}; give its folder in the label, "
                "or as `images` in a layout file"
            )
        return best[0] if best else None


def _direct_folder(start: str, written: str) -> str:
    return os.path.normpath(os.path.join(start, written))


def _has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def _by_stem(folders: dict[str, list[str]]) -> dict[str, list[tuple[str, str]]]:
    images = defaultdict(list)
    for folder, names in folders.items():
        for name in filter(_has_image_suffix, names):
            images[key(name.rpartition(".")[0])].append((folder, name))
    return images


def _shared(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second, strict=False)))


def _agreement(folder: str, written: str) -> int:
    """How many of the innermost folders are as the label gives them."""
    return _shared(key(folder).split(os.sep)[::-1], key(written).split("/")[::-1])


def _misdirected(folder: str, spellings: list[str]) -> list[str]:
    """Of the folders as written that all led to `folder`, those that are its neighbours, as `cam2` is of `cam1`."""
    right = max(spellings, key=lambda written: _agreement(folder, written))
    right_parts = right.split("/")
    wrong = []
    for written in spellings:
        parts = written.split("/")
        is_neighbour = len(parts) == len(right_parts) and sum(map(str.__ne__, parts, right_parts, strict=True)) == 1
        if written and is_neighbour and _agreement(folder, written) < _agreement(folder, right):
            wrong.append(written)
    return wrong


def _drop_double_claims(names: Sequence[str], paths: list[str | None], source: str) -> None:
    """Where two different names led to one file, it belongs to the name that fits it better."""
    found = [path for path in paths if path]
    if len(set(found)) == len(found):
        return
    claimants = defaultdict(list)
    for index, path in enumerate(paths):
        if path:
            claimants[path].append(index)
    for path, indices in claimants.items():
        folder, file = os.path.split(path)
        written = {index: names[index].replace("\\", "/").removeprefix("./").rpartition("/") for index in indices}
        with_folder = {index: parts[0] for index, parts in written.items() if parts[0]}
        best = best_ranked({each: (_agreement(folder, each),) for each in with_folder.values()})
        if len(best) > 1 and not _agreement(folder, best[0]):
            raise DataError(f"{source}: {file} is labelled in {listed(best)}, but there is only {path}")
        is_named_exactly = any(parts[2] == file for parts in written.values())
        for index, (written_folder, _, name) in written.items():
            is_other_file = is_named_exactly and name != file and _has_image_suffix(name)
            if is_other_file or (written_folder and written_folder not in best):
                paths[index] = None


def best_ranked(ranks: Mapping[str, tuple[int, ...]]) -> list[str]:
    top = max(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == top]
