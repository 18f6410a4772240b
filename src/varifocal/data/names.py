"""What the names of files and folders say."""

import os
import re
import unicodedata
from functools import cache

_SPLIT_WORDS = {
    "trainval": r"train(ing)?[ _-]?val(id|idation)?",
    "train": r"train(ing)?",
    "test": r"test(ing)?",
    "val": r"(mini)?val(id|idation)?|dev",
}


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


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
