"""Closing the account: the files, images and videos that no reader took."""

import os
import re
from collections.abc import Iterable

from varifocal.data.discovery import FOREIGN, HARMLESS, refusal
from varifocal.data.images import is_image, is_video
from varifocal.data.labels import Labels
from varifocal.data.names import key, split_named, stem
from varifocal.data.reading import TITLES, Reading
from varifocal.records import DataError

TEST_UNREAD = "the test split is not needed here"
BYTES_SEARCHED = 1 << 26  # of a file that we do not read, for the names of images
_LABEL_WORDS = re.compile(r"annot|instances|label|metadata|bbox|boxes", re.IGNORECASE)


def account_for_the_rest(reading: Reading, parts: list[Labels], *, is_format_given: bool) -> None:
    """`parts` is all that was read. Stops if a file that was not read has labels for an image that has none."""
    tree = reading.tree
    account = reading.account
    if tree.lone:
        return
    skips_test = reading.skips_test
    named = {path for labels in parts for path in labels.paths}
    unnamed = []
    for folder, names in tree.folders.items():
        prefix = os.path.join(folder, "")
        others = [prefix + name for name in names if prefix + name not in named]
        images = [path for path in others if is_image(path)]
        if skips_test and tree.split_of(folder) not in ("train", "val"):
            account.ignore_all("image", images, f"no label names it, or {TEST_UNREAD}")
        else:
            account.ignore_all("image", images, "no label names it")
            unnamed += images
        videos = [path for path in others if is_video(path)]
        account.ignore_all("video", videos, "only frames that are saved as images can be labelled")

    account.ignore_files(tree.predicted, "`predict` wrote it")
    unread = {path: kind for path, kind in reading.kinds.items() if path not in account.files}
    suspects = [path for path, kind in unread.items() if kind not in HARMLESS and kind != "archive"]
    if suspects and not account.is_stated:
        if is_format_given:
            suspects = [path for path in suspects if unread[path] == "empty"]
        _check_unread(reading, parts, suspects, unnamed, skips_test)
    if not account.is_stated:
        _check_lost_splits(reading, parts, unread)
    for path, kind in unread.items():
        account.ignore_files([path], _reason(reading, kind))


def _check_lost_splits(reading: Reading, parts: list[Labels], unread: dict[str, str]) -> None:
    """A file that is named like the labels of a split that we lack may be those labels, damaged or still packed."""
    read = {labels.split for labels in parts} | {part.split for part in reading.layout.parts} | {*reading.layout.lists}
    if None in read:
        read.add("train")
    suffixes = {os.path.splitext(part.labels or "")[1].lower() for part in reading.layout.parts} - {""}
    for path, kind in unread.items():
        name = stem(path)
        split = split_named(name) or reading.tree.split_of(os.path.dirname(path))
        if split in (None, "trainval") or split in read or kind in (*TITLES, "results", "layout"):
            continue
        looks_like_labels = _LABEL_WORDS.search(name) or split_named(name, alone=True)
        if kind == "archive":
            reading.account.note(f"{reading.tree.shown(path)} is not unpacked, and there is no {split} split")
        elif kind == "empty" and split_named(name, alone=True):
            reading.account.note(f"{reading.tree.shown(path)} is empty, and there is no {split} split")
        elif looks_like_labels and path.lower().endswith(tuple(suffixes)):
            message = f"{path} is named like the labels of {split}, but no boxes can be read from it"
            if split == "test":  # whose labels are often withheld
                reading.account.note(message)
            else:
                reading.account.doubt(message, "mend it, or list the files to read")


def _reason(reading: Reading, kind: str) -> str:
    if kind in HARMLESS:
        return HARMLESS[kind]
    if kind in ("archive", "empty"):
        return "it is empty" if kind == "empty" else "an archive is not unpacked"
    if kind in FOREIGN:
        return f"it holds {FOREIGN[kind].title}, which are not read"
    if kind != reading.layout.format:
        return f"it holds {TITLES[kind]} labels, and the {TITLES[reading.layout.format]} ones are read"
    return "it is in no split that is read"


def _check_unread(reading: Reading, parts: list[Labels], files: list[str], unnamed: list[str], skips: bool) -> None:
    tree = reading.tree

    def places(images: Iterable[str]) -> set[tuple[str | None, str]]:
        """Each image's stem with its folder's split, and with none, for label files that lie in none."""
        pairs = {(tree.split_of(os.path.dirname(path)), key(stem(path))) for path in images}
        return pairs | {(None, name) for _, name in pairs}

    sources = [(path, source) for labels in parts for path, source in zip(labels.paths, labels.sources)]
    labelled = places(path for path, source in sources if path != source)
    background = places(path for path, source in sources if path == source) - labelled
    left_out = places(unnamed) - labelled
    without_labels = background | left_out
    for path in files:
        kind = reading.kinds[path]
        if kind == reading.layout.format:  # its reader has judged it
            continue
        split = tree.split_of(os.path.dirname(path))
        name = key(stem(path))
        is_text = path.lower().endswith(".txt")
        if kind == "empty":
            is_needed = split_named(name) or _LABEL_WORDS.search(name) or (split, name) in without_labels
            if is_needed and not is_text and not (skips and "test" in (split, split_named(name))):
                raise DataError(refusal(path, kind))
            continue
        # A table of other facts may well name background images.
        wanted = left_out if kind == "unknown table" else without_labels
        image = name if (split, name) in wanted else _first_named(path, {name for _, name in wanted})
        if image is None:
            continue
        cause = f"{path} holds {TITLES[kind]} labels" if kind in TITLES else refusal(path, kind)
        reading.account.doubt(
            f"{cause}. The {TITLES[reading.layout.format]} labels have nothing for its image {image}",
            f"to read those alone give --format {reading.layout.format}, or list the files to read",
        )


def _first_named(path: str, stems: set[str]) -> str | None:
    """One of `stems` that the file mentions. A bare number is no mention."""
    if not stems or not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        text = key(file.read(BYTES_SEARCHED).decode(errors="replace"))
    for word in {*re.split(r"[\"',;\t\r\n/\\<>]", text), *text.split()}:
        if is_image(word) and stem(word) in stems:
            return word
        if word in stems and len(word) > 5 and re.search(r"\d", word):
            return word
    return None
