"""A layout says which files make up a data set and how to read them. Users can have it as a YAML file, and edit it."""

import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from varifocal import files
from varifocal.data.names import SplitName
from varifocal.data.text import read_yaml
from varifocal.records import FORMAT_NAMES, DataError

MARK = "varifocal_layout"
VERSION = "1"
MARKED = re.compile(rf"^\W?{MARK}\W?:", re.MULTILINE)
SHARED_SETTINGS = "columns", "box", "units", "angles", "classes"  # a file may give these once for all parts
_PATHS = "labels", "images", "names"
_HELP = """\
# How to read a data set. Edit this file, and give it as DATA. What it leaves out is told from the data.
# `root` is relative to this file, and the other paths to `root`. Each part may have:
#   split: train, val or test
#   labels: a label file, or a folder of them
#   images: the folder of its images
#   names: a file that lists its images (voc and yolo)
# These stand in a part, or at the top for all parts:
#   columns: {image: NAME, class: NAME, box: [NAME, ...]}, by header or by number from 1 (csv);
#     also folder, angle, image_width, image_height, split, crowd and difficult
#   box: xyxy, yxyx, xywh, cxcywh or polygon
#   units: pixels, fractions or percent
#   angles: degrees or radians, about the box's centre; or ignore
#   classes: {0: cat, 1: dog}, a name for each class as the labels write it
# `lists: {train: [FILE], val: [FILE]}` at the top divides the images by the files that name them.
"""

type BoxForm = Literal["xyxy", "yxyx", "xywh", "cxcywh", "polygon"]
type Units = Literal["pixels", "fractions", "percent"]
type Angles = Literal["degrees", "radians", "ignore"]


class Columns(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The headers of a table's columns, or their numbers from 1."""

    image: str | None = None
    folder: str | None = None  # of the image
    label: str | None = msgspec.field(default=None, name="class")
    box: list[str] = []  # one for each value, or one that holds them all
    angle: str | None = None
    image_width: str | None = None
    image_height: str | None = None
    split: str | None = None
    crowd: str | None = None
    difficult: str | None = None


class Part(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Labels that are read alike. A reader fills in the settings that it had to tell from the data."""

    split: SplitName | None = None
    labels: str | None = None
    images: str | None = None
    names: str | None = None
    columns: Columns | None = None
    box: BoxForm | None = None
    units: Units | None = None
    angles: Angles | None = None
    classes: dict[str, str] | None = None


class Layout(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    root: str
    format: str
    parts: list[Part]
    lists: dict[SplitName, list[str]] = {}


def is_layout_file(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return bool(MARKED.search(file.read(1 << 16)))


def read_layout(path: str | os.PathLike[str]) -> Layout:
    """With absolute paths, each of which exists."""
    document = read_yaml(os.fspath(path))
    if not isinstance(document, dict) or document.pop(MARK, None) != VERSION:
        raise DataError(f"{path}: a layout file must say `{MARK}: {VERSION}`")
    document = _tidied(document)
    shared = {name: document.pop(name) for name in SHARED_SETTINGS if name in document}
    if isinstance(document.get("parts"), list):
        document["parts"] = [shared | _tidied(part) if isinstance(part, dict) else part for part in document["parts"]]
    try:
        layout = msgspec.convert({"root": "."} | document, Layout)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: not a valid layout: {error}") from error
    layout.format = layout.format.lower()
    if layout.format not in FORMAT_NAMES:
        raise DataError(f"{path}: the format should be one of {', '.join(FORMAT_NAMES)}, not {layout.format!r}")
    for part in layout.parts:
        if not part.labels and not (layout.format == "yolo" and (part.images or part.names)):
            raise DataError(f"{path}: each part needs `labels`")
        if part.names and layout.format not in ("voc", "yolo"):
            raise DataError(f"{path}: `names` is for voc and yolo; divide other labels with `lists`")

    def resolve(start: str, written: str) -> str:
        target = os.path.abspath(os.path.join(start, written.replace("\\", "/")))
        if not os.path.exists(target):
            raise DataError(f"{path}: {target} was not found")
        return target

    root = resolve(os.path.dirname(os.path.abspath(path)), layout.root)
    return _with_paths(layout, root, lambda written: resolve(root, written))


def _tidied(settings: dict[str, Any]) -> dict[str, Any]:
    """Without empty values, and with the short spellings of lists and maps written out."""
    settings = {name: value for name, value in settings.items() if value not in ("", "~", "null")}
    if isinstance(settings.get("classes"), list):
        settings["classes"] = {str(number): name for number, name in enumerate(settings["classes"])}
    if isinstance(columns := settings.get("columns"), dict):
        settings["columns"] = {role: name for role, name in columns.items() if name not in ("", "~", "null")}
        if isinstance(columns.get("box"), str):
            settings["columns"]["box"] = [columns["box"]]
    if isinstance(lists := settings.get("lists"), dict):
        settings["lists"] = {split: [each] if isinstance(each, str) else each for split, each in lists.items()}
    return settings


def write_layout(layout: Layout, path: Path, unsettled: str | None = None) -> None:
    """`unsettled` is the error that reading the data set ended in, which the user is to settle in the file."""
    root = _relative(layout.root, os.path.dirname(os.path.abspath(path)))
    document = msgspec.to_builtins(_with_paths(layout, root, lambda target: _relative(target, layout.root)))
    parts = document.pop("parts")
    for name in SHARED_SETTINGS:
        if parts and name in parts[0] and all(part.get(name) == parts[0][name] for part in parts):
            document[name] = parts[0][name]
            for part in parts:
                del part[name]
    text = _HELP
    if unsettled:
        lines = textwrap.wrap(f"TO SETTLE: {unsettled}", 118, break_long_words=False, break_on_hyphens=False)
        text += "#\n" + "".join(f"# {line}\n" for line in lines)
    document = {MARK: int(VERSION)} | document | {"parts": parts}
    text += yaml.safe_dump(document, allow_unicode=True, sort_keys=False, default_flow_style=None, width=120)
    files.save({path: text.encode(errors="backslashreplace")}, "check")


def _relative(target: str, start: str) -> str:
    try:
        return Path(os.path.relpath(target, start)).as_posix()
    except ValueError:  # on another drive
        return target


def _with_paths(layout: Layout, root: str, change: Callable[[str], str]) -> Layout:
    parts = []
    for part in layout.parts:
        changed = {name: change(getattr(part, name)) for name in _PATHS if getattr(part, name)}
        parts.append(msgspec.structs.replace(part, **changed))
    lists = {split: [change(path) for path in paths] for split, paths in layout.lists.items()}
    return Layout(root, layout.format, parts, lists)
