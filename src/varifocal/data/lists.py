"""Files that state the splits by naming each one's images, beside labels that do not."""

import csv
import io
import os
import re
from collections import defaultdict

import msgspec

from varifocal.data import table_header
from varifocal.data.account import Account
from varifocal.data.images import is_image
from varifocal.data.labels import Labels
from varifocal.data.names import SplitName, key, listed, split_named, splits_among, stem, tails
from varifocal.data.text import decode_json, read_names, read_text
from varifocal.data.tree import Tree
from varifocal.records import DataError


class _Image(msgspec.Struct):
    file_name: str = ""


class _Images(msgspec.Struct):
    images: list[_Image]


def find_lists(tree: Tree, kinds: dict[str, str], label_files: set[str]) -> dict[SplitName, list[str]]:
    """The files, other than `label_files`, that name images of the tree for a split."""
    candidates = [
        path
        for path, kind in kinds.items()
        if path not in label_files and (kind in ("coco", "csv") or (kind == "other" and _is_text(path)))
    ]
    # The official VOC has lists for other tasks too, and one for each class.
    if main := [path for path in candidates if key(os.path.dirname(path)).endswith(f"imagesets{os.sep}main")]:
        candidates = [path for path in main if split_named(stem(path), alone=True)]
    by_stem = splits_among({stem(path) for path in candidates if split_named(stem(path))})
    wanted = [(by_stem[stem(path)], path) for path in candidates if stem(path) in by_stem]
    for path in candidates:
        if stem(path) not in by_stem and not path.lower().endswith((".txt", ".json")):
            wanted += [(split, path) for split in ("train", "val", "test")]
    if not wanted:
        return {}
    images = {folder: tree.images_in(folder) for folder in tree.folders}
    stems = {key(stem(image)) for each in images.values() for image in each}
    # The list of a folder `test/` may well have the names of other images in `train/`.
    with_folders = {tree.split_of(folder) for folder in images if images[folder]} - {"train"}
    wanted = [(split, path) for split, path in wanted if split not in with_folders]

    lists: dict[SplitName, list[str]] = defaultdict(list)
    covered: set[str] = set()
    for split, path in wanted:
        try:
            names = {tails(_bare(name))[-1] for name in names_in(path, split, by_column=stem(path) not in by_stem)}
        except DataError:
            if kinds[path] == "other":
                continue
            raise
        if names & stems or (names and not stems):
            lists[split].append(path)
            covered |= names
    names_everything = len(lists) == 1 and stems and covered >= stems
    if names_everything or set(lists) in ({"train"}, {"trainval"}):  # which divides nothing
        return {}
    return dict(lists)


def _is_text(path: str) -> bool:
    return path.lower().endswith((".txt", ".csv", ".tsv"))


def _bare(name: str) -> str:
    if is_image(name) or name.lower().endswith((".xml", ".json", ".txt")):
        return os.path.splitext(name)[0]
    return name


def names_in(path: str, split: str, *, by_column: bool = False) -> list[str]:
    """The images that a list, a table or a COCO file names. A table's split column picks the rows.

    With `by_column`, a table that has no such column names none.
    """
    if path.lower().endswith(".json"):
        with open(path, "rb") as file:
            return [image.file_name for image in decode_json(path, file.read(), _Images).images]
    if not path.lower().endswith((".csv", ".tsv")):
        return read_names(path)
    text = read_text(path)
    header = table_header.find_header(text, lambda columns: columns.image is not None)
    if header is None:
        return [] if by_column else [re.split(r"[,;\t]", line)[0].strip('"') for line in text.splitlines()]
    columns = header.guess()
    if by_column and not columns.split:
        return []
    image = header.place(columns.image)
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise DataError(f"{path}: {error}") from error
    rows = [row for row in rows[header.skipped :] if len(row) > image]
    if columns.split:
        place = header.place(columns.split)
        rows = [row for row in rows if len(row) > place and split_named(row[place]) == split]
    return list(dict.fromkeys(row[image].strip() for row in rows))


def divide(parts: list[Labels], lists: dict[SplitName, list[str]], account: Account) -> list[Labels]:
    """Give each image of `parts` to the splits that list it. The rest get no split."""
    if not lists:
        return parts
    by_tail = defaultdict(list)
    for number, labels in enumerate(parts):
        for image, path in enumerate(labels.paths):
            for tail in tails(_bare(path)):
                by_tail[tail].append((number, image))

    members: dict[tuple[str | None, int], dict[int, None]] = defaultdict(dict)
    for split, paths in lists.items():
        account.use_files(paths, "the images of each split")
        for path in paths:
            for name in names_in(path, split):
                matches = next(filter(None, map(by_tail.get, tails(_bare(name)))), [])
                images = sorted({parts[number].paths[image] for number, image in matches})
                if len({_bare(image) for image in images}) > 1:
                    raise DataError(f"{path}: {name} could be {listed(images)}; give its folder")
                for number, image in matches:
                    members[split, number][image] = None

    placed = {(number, image) for (_, number), images in members.items() for image in images}
    has_training_list = "train" in lists or "trainval" in lists
    for number, labels in enumerate(parts):
        rest = [image for image in range(len(labels.paths)) if (number, image) not in placed]
        if rest and has_training_list:
            account.count("image", labels.paths[rest[0]], "no list of a split names it", len(rest), used=False)
            account.note("labelled images that no list of a split names are left out")
        elif rest:
            members[None, number] = dict.fromkeys(rest)
    return [parts[number].subset(list(images), split) for (split, number), images in members.items()]
