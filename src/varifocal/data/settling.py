"""The second step of loading: from the files that were discovered to a layout for each format among them."""

import os

from varifocal.data.account import Account
from varifocal.data.discovery import FOREIGN, refusal
from varifocal.data.formats import voc, yolo_layout
from varifocal.data.layout import Layout, Part
from varifocal.data.lists import find_lists
from varifocal.data.names import SplitName, listed, split_named, splits_among, stem, topic
from varifocal.data.tree import Tree
from varifocal.records import FORMAT_NAMES, DataError, Problem

# A file that we are given by name is read by its suffix if all else fails, so that its reader can say what is wrong.
_BY_SUFFIX = {".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl"}
# The official COCO download puts the files of other tasks beside the boxes.
_OTHER_TASKS = "captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_"


class NoLabelsError(DataError):
    """There is nothing that we can read, as opposed to something that is broken."""


def formats_present(tree: Tree, kinds: dict[str, str], wanted: str | None) -> list[str]:
    """The formats that there are labels in, the preferred first; or only the one that is `wanted`."""
    present = set(kinds.values())
    is_foreign_file = tree.lone and not present.isdisjoint(FOREIGN)
    if not is_foreign_file and yolo_layout.is_described(tree):
        present.add("yolo")
    formats = [name for name in FORMAT_NAMES if name in present]
    if wanted in formats or (wanted and tree.lone and "archive" not in present):
        return [wanted]
    if formats and not wanted:
        return formats
    foreign = [kind for kind in FOREIGN if kind in present]
    if "unknown table" in present and (wanted == "csv" or (foreign[0] == "unknown table" and not wanted)):
        return ["csv"]
    if formats:
        raise DataError(f"{tree.root}: found no {wanted} labels, but there are labels in {', '.join(formats)}")
    by_suffix = _BY_SUFFIX.get(os.path.splitext(tree.lone or "")[1].lower())
    if by_suffix and present <= {"other", "results"}:
        return [by_suffix]
    raise nothing_found(tree, kinds)


def nothing_found(tree: Tree, kinds: dict[str, str], remarks: list[str] | None = None) -> DataError:
    for kind in FOREIGN:
        paths = [path for path in kinds if kinds[path] == kind]
        if paths and (kind != "empty" or not paths[0].lower().endswith(".txt")):
            return NoLabelsError(refusal(paths[0], kind))
    causes = [
        f"{tree.lone or tree.root}: found no labelled images in a format that we read ({', '.join(FORMAT_NAMES)})",
        *(remarks or []),
    ]
    if tables := [tree.shown(path) for path in kinds if path.lower().endswith((".csv", ".tsv"))]:
        causes.append(f"no box columns were found in {listed(tables)}")
    if results := [tree.shown(path) for path, kind in kinds.items() if kind == "results"]:
        causes.append(f"a detector's results are no labels: {listed(results)}")
    if tree.predicted:
        causes.append(f"passed over what `predict` wrote: {listed([*map(tree.shown, tree.predicted)])}")
        causes.append("`predict --to FORMAT` writes a data set")
    return NoLabelsError("; ".join(causes))


def settle(tree: Tree, kinds: dict[str, str], format: str, account: Account) -> Layout:
    files = [path for path, kind in kinds.items() if kind == format]
    if tree.lone:
        files = [tree.lone]
    elif format == "csv" and not files:
        files = [path for path, kind in kinds.items() if kind == "unknown table"]

    if format == "yolo":
        parts = yolo_layout.settle(tree, kinds, account)
    elif format == "voc" and not tree.lone:
        parts = voc.settle(tree, files)
    elif format == "labelme" and not tree.lone:
        folders = dict.fromkeys(map(os.path.dirname, files))
        parts = [Part(tree.split_of(folder), folder) for folder in folders]
    else:
        parts = _file_parts(tree, files, format, account)

    _forget_class_named_train(tree, parts)
    layout = Layout(tree.root, format, _without_repeats(parts, account))
    is_undivided = all(part.split in (None, "train", "trainval") and not part.names for part in layout.parts)
    if is_undivided and not tree.lone:
        layout.lists = find_lists(tree, kinds, set(files))
    return layout


def _file_parts(tree: Tree, files: list[str], format: str, account: Account) -> list[Part]:
    """A part for each file. Its own name or else its folder's gives the split."""
    boxes = [path for path in files if not stem(path).startswith(_OTHER_TASKS)]
    if format == "coco" and boxes:
        account.ignore_files(sorted(set(files) - set(boxes)), "it is for another of COCO's tasks")
        files = boxes
    stems = {stem(path) for path in files}
    by_name = splits_among(stems)
    in_pairs = splits_among(stems, in_a_split=True)
    has_other_topics = any(topic(name) and not split_named(name) for name in stems)
    parts = []
    for path in files:
        name = stem(path)
        of_folder = tree.split_of(os.path.dirname(path))
        split: SplitName | None
        if of_folder and topic(name):
            split = in_pairs.get(name, of_folder)
        elif has_other_topics or of_folder:
            split = by_name.get(name, of_folder)
        else:
            split = split_named(name)
        parts.append(Part(split, path))
    return parts


def _forget_class_named_train(tree: Tree, parts: list[Part]) -> None:
    """A folder `train` beside `bus` and `car`, with no other split anywhere, holds pictures of trains."""
    if {part.split for part in parts} != {"train", None} or {*map(tree.split_of, tree.folders)} != {"train", None}:
        return
    for part in parts:
        path = part.images or part.labels or ""
        if part.split and (part.names or part.classes or not tree.split_of(_folder_of(path))):
            return  # a file has stated it
    for part in parts:
        part.split = None


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)


def _without_repeats(parts: list[Part], account: Account) -> list[Part]:
    """Once training has labels of its own, others can only repeat the splits or lie outside them."""
    named = {part.split for part in parts}
    if "train" not in named:
        return parts
    kept = []
    for part in parts:
        path = part.names or part.labels or part.images or ""
        if part.split == "trainval" and "val" in named:
            account.ignore_files(filter(os.path.isfile, [path]), "it repeats train and val")
        elif part.split is None:
            message = "what is in no split is not read, as train has labels of its own; a layout file can give it one"
            account.problems.append(Problem("labels in no split", path, message))
        else:
            kept.append(part)
    return kept
