"""Finding the image that a result names. A place in a list never counts, and a doubt is an error."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from os.path import splitext
from typing import NamedTuple

from varifocal.data.names import key, listed, split_named
from varifocal.records import DataError, Id, Split

SPLIT_FOLDER_DEPTH = 2  # as in `test/a.jpg` and `test/images/a.jpg`


class Reference(NamedTuple):
    """How a result names its image."""

    file_name: str | None
    image_id: Id | None

    def __str__(self) -> str:
        return self.file_name or str(self.image_id)


class ImageFinder:
    def __init__(self, split: Split, *, has_ids: bool) -> None:
        """`has_ids` is for COCO labels. The ids of other formats are only places in a list."""
        self._paths = split.paths
        self._by_id = {image_id: image for image, image_id in enumerate(split.ids)} if has_ids else {}

    def find(self, references: Sequence[Reference]) -> list[int | None]:
        """Each one's image, or `None` if the split does not have it."""
        by_id = self._by_ids({each.image_id for each in references if not each.file_name and each.image_id is not None})
        images = [self._by_file(each.file_name) if each.file_name else by_id[each.image_id] for each in references]
        file_of: dict[int, str] = {}
        for reference, image in zip(references, images):
            if image is None or not reference.file_name:
                continue
            other = file_of.setdefault(image, reference.file_name)
            if _parts(other) != _parts(reference.file_name):
                raise DataError(f"{other} and {reference.file_name} could both be {self._paths[image]}")
        return images

    def _by_ids(self, ids: set[Id]) -> dict[Id | None, int | None]:
        """All are taken in one way: as the labels' own ids, or else as names."""
        if ids <= self._by_id.keys():
            return {image_id: self._by_id[image_id] for image_id in ids}
        as_names: dict[Id | None, int | None] = {image_id: self._by_name(image_id) for image_id in ids}
        if not self._by_id or None not in as_names.values():
            return as_names
        by_text = {str(image_id): image for image_id, image in self._by_id.items()}  # scripts mix 7 and "7"
        return {image_id: by_text.get(str(image_id)) for image_id in ids}

    def _by_name(self, image_id: Id) -> int | None:
        if isinstance(image_id, str):
            return self._by_file(image_id)
        return self._only(str(image_id), self._by_number.get(image_id, []))

    def _by_file(self, name: str) -> int | None:
        """The image of that stem whose path ends most like `name`. The data may have been moved or converted."""
        parts = _parts(name)
        namesakes = self._by_stem.get(parts[-1]) or self._by_stem.get(splitext(parts[-1])[0], [])
        likeness = {}
        for image in namesakes:
            own = _parts(self._paths[image])
            if not self._contradict(parts[:-1], own[:-1]):
                likeness[image] = (_shared_ending(parts[:-1], own[:-1]), parts[-1] == own[-1])
        best = max(likeness.values(), default=None)
        return self._only(name, [image for image in likeness if likeness[image] == best])

    def _contradict(self, folders: list[str], own_folders: list[str]) -> bool:
        """Whether `folders` lead to another split, or to another of this split's folders."""
        splits = {_split_of(folders), _split_of(own_folders)} - {None}
        if len(splits) > 1:
            return True
        return bool(folders) and folders[-1:] != own_folders[-1:] and folders[-1] in self._folders

    def _only(self, name: str, images: list[int]) -> int | None:
        if len(images) > 1:
            paths = listed([self._paths[image] for image in images])
            raise DataError(f"{name} could be any of {paths}; name it with its folder and suffix")
        return images[0] if images else None

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        images = defaultdict(list)
        for image, path in enumerate(self._paths):
            images[splitext(_parts(path)[-1])[0]].append(image)
        return images

    @cached_property
    def _by_number(self) -> dict[int, list[int]]:
        images: dict[int, list[int]] = defaultdict(list)
        for stem, namesakes in self._by_stem.items():
            if stem.isdecimal():
                images[int(stem)] += namesakes
        return images

    @cached_property
    def _folders(self) -> set[str]:
        return {folder for path in self._paths for folder in _parts(path)[-2:-1]}


def _parts(path: str) -> list[str]:
    return key(path).replace("\\", "/").split("/")


def _shared_ending(folders: list[str], others: list[str]) -> int:
    pairs = zip(reversed(folders), reversed(others))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _split_of(folders: list[str]) -> str | None:
    for folder in reversed(folders[-SPLIT_FOLDER_DEPTH:]):
        if (split := split_named(folder, alone=True)) in ("train", "val", "test"):
            return split
    return None
