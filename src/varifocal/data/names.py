"""What the names of files and folders say."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Literal

type SplitName = Literal["train", "val", "test", "trainval"]

_SPLIT_WORDS: dict[SplitName, str] = {
    "trainval": r"train(ing)?[ _-]?val(id|idation)?",
    "train": r"train(ing)?",
    "test": r"test(ing)?",
    "val": r"(mini)?val(id|idation)?|dev",
}
_ENDINGS = "(set|data|images|labels)?"
_ANY_SPLIT = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_WORDS.values())}){_ENDINGS}(?![a-z])")
# Words that say what a file or folder is for, and nothing about what its pictures show.
_ROLE_WORDS = frozenset({
    "all", "ann", "anno", "annotation", "annotations", "annots", "bbox", "bboxes", "boxes", "coco", "csv", "data",
    "dataset", "full", "gt", "image", "images", "img", "imgs", "instances", "jpegimages", "json", "label", "labels",
    "list", "obj", "part", "set", "split", "txt", "voc", "xml", "xmls", "yolo",
})  # fmt: skip


def _lowered(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


@cache
def split_named(name: str, *, alone: bool = False) -> SplitName | None:
    """The split that a file or folder name mentions; with `alone`, only if it says nothing else."""
    words = _lowered(name)
    for split, pattern in _SPLIT_WORDS.items():
        word = f"(?<![a-z])({pattern}){_ENDINGS}"
        if alone and re.fullmatch(word + r"(\d{4})?", words):
            return split
        if not alone and re.search(word + "(?![a-z])", words):
            return split
    return None


def topic(name: str) -> tuple[str, ...]:
    """The words of a name besides its split and its role: `strip` in `test_strip`, and none in `test_images`."""
    words = re.findall(r"[^\W\d_]+", _ANY_SPLIT.sub(" ", _lowered(name)))
    return tuple(word for word in words if word not in _ROLE_WORDS)


def is_role(name: str) -> bool:
    """Whether a name says only what its folder is for, as `images` and `train2017` do, and `cam1` and `01` do not."""
    return not topic(name) and not any(part.isdecimal() for part in name.split("/"))


def splits_among(names: Iterable[str], *, in_a_split: bool = False) -> dict[str, SplitName]:
    """Which of these neighbouring names stand for splits.

    `cars_test` does beside `cars_train`, but `test_strip` is a class beside `syringe`, or inside `train`.
    """
    mentioned = {name: split_named(name) for name in names}
    by_topic = defaultdict(set)
    for name, split in mentioned.items():
        by_topic[topic(name)].add(split)
    candidates = {name: split for name, split in mentioned.items() if split}
    if in_a_split:
        return {name: split for name, split in candidates.items() if len(by_topic[topic(name)] - {None}) > 1}
    has_other_topics = any(topic(name) for name in mentioned.keys() - candidates.keys())
    if len(set(candidates.values())) > 1 and not has_other_topics:
        return candidates
    return {name: split for name, split in candidates.items() if not topic(name) or len(by_topic[topic(name)]) > 1}


def key(name: str) -> str:
    """What stays the same when a file name passes through Windows and macOS."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name).casefold()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def tails(path: str) -> list[str]:
    """The keys of `a/b/c`, `b/c` and `c`. A path in a label is often right only at its end."""
    parts = key(path).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def listed(names: list[str], most: int = 3) -> str:
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
