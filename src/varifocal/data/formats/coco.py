"""COCO JSON: annotation files, and the results files of detectors."""

import codecs
import re
from array import array
from collections import Counter
from contextlib import suppress
from itertools import chain, compress, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from varifocal.data.labels import Labels
from varifocal.data.names import listed, split_named, stem
from varifocal.data.tree import Tree
from varifocal.records import CROWD, DIFFICULT, DataError, Dataset, Id, Problem

SUFFIXES = (".json",)


# Typed records let the parser skip segmentations, which are most of a file.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # all that LVIS has
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    difficult: int | bool | None = 0


class _Category(msgspec.Struct):
    id: Id
    name: str | int | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


class Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None


def _decode[T](path: str, contents: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(contents.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: not as COCO has it: {error}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text; save the file as UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        at = re.search(r"byte (\d+)", str(error))
        line = contents.count(b"\n", 0, int(at[1]) if at else None) + 1
        raise DataError(f"{path}, line {line}: {error}") from error


def read_results(path: Path) -> list[Result]:
    return _decode(str(path), path.read_bytes(), list[Result])


def _may_hold_labels(path: str) -> bool:
    with Path(path).open("rb") as file:
        start = file.read(1 << 20).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return not start.startswith(b"[") and any(word in start for word in (b'"file_name"', b'"image_id"', b'"images": ['))


def sources(tree: Tree) -> list[str]:
    files = tree.annotation_files(*SUFFIXES)
    if tree.lone:
        return files
    # The official download puts other tasks' files beside the boxes.
    others = "captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_"
    files = [path for path in files if not stem(path).startswith(others)] or files
    return [path for path in files if _may_hold_labels(path)]


def read(tree: Tree, files: list[str]) -> list[Labels]:
    splits = {path: split_named(stem(path)) or tree.split_of(str(Path(path).parent)) for path in files}
    return [_read_file(tree, path, split) for path, split in tree.to_read(splits).items()]


def _read_file(tree: Tree, path: str, split: str | None) -> Labels:
    document = _decode(path, Path(path).read_bytes(), _File)
    labels, annotations = Labels(split), document.annotations
    for image in document.images:
        name = image.file_name or "/".join((image.coco_url or "").split("/")[-2:]) or str(image.id)
        labels.add_image(tree.find_image(name, path, split), name, path, (image.width or 0, image.height or 0))
    labels.ids = [image.id for image in document.images]

    def column(name: str) -> Any:
        return map(attrgetter(name), annotations)

    images = _places(list(column("image_id")), labels.ids, path, "image")
    category_ids = list(column("category_id"))
    used = set(category_ids)
    categories = document.categories or [_Category(i) for i in sorted(used - {None}, key=str)]
    classes = [labels.add_class(each.id if each.name in (None, "") else each.name) for each in categories]
    # Of two categories with one name, the one in use comes last, and so gives the class its id.
    labels.categories = dict(sorted(zip([c.id for c in categories], classes), key=lambda pair: pair[0] in used))
    places = _places(category_ids, [category.id for category in categories], path, "category")
    if unknown := {str(category_ids[row]) for row in np.flatnonzero(places < 0).tolist()}:
        raise DataError(f"{path}: annotations have category ids that are not listed: {listed(sorted(unknown))}")

    usable = (images >= 0) & (np.array(bytearray([len(a.bbox or ()) == 4 for a in annotations])) > 0)
    if dropped := int((~usable).sum()):
        message = "dropped: no bbox of four numbers, or an image_id that is not listed"
        tree.problems.append(Problem("incomplete annotation", path, message, dropped))
        annotations = list(compress(annotations, usable))
    labels.images, labels.labels = images[usable], np.array(classes, np.int32)[places[usable]]
    labels.boxes = np.fromiter(chain.from_iterable(column("bbox")), np.float64, 4 * len(annotations)).reshape(-1, 4)
    for axis in 0, 1:
        labels.boxes[:, axis + 2] += labels.boxes[:, axis]
    labels.kinds = np.array(bytearray([CROWD if a.iscrowd else DIFFICULT if a.difficult else 0 for a in annotations]))
    labels.areas = np.fromiter(column("area"), np.float64, len(annotations))  # None becomes NaN
    return labels


def _places(wanted: list[Any], ids: list[Any], path: str, what: str) -> ndarray:
    """Where in `ids` each wanted id is, or -1. 7 and "7" are the same, as files edited by scripts mix them."""
    exact = dict(zip(ids, range(len(ids))))
    if len(exact) < len(ids):
        repeated = Counter(ids).most_common(1)[0][0]
        raise DataError(f"{path}: the {what} id {repeated} is listed more than once")
    with suppress(TypeError, OverflowError):  # the usual small numbers go through a table, which is much faster
        known, asked = (np.asarray(array("I", numbers)) for numbers in (ids, wanted))
        if (largest := max(known.max(initial=0), asked.max(initial=0))) < 1 << 24:
            table = np.zeros(largest + 1, np.int32)
            table[known] = np.arange(1, len(known) + 1)
            return table[asked] - 1
    other = (str(i) if isinstance(i, int) else int(i) if i.isdecimal() and len(i) < 20 else i for i in ids)
    either = dict(zip(other, range(len(ids)))) | exact
    return np.fromiter(map(either.get, wanted, repeat(-1)), np.int32, len(wanted))


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    (out / "annotations").mkdir()
    category_ids = dataset.category_ids()
    for name, split in dataset.splits.items():
        ids = split.ids if len(set(split.ids)) == len(split) else range(1, len(split) + 1)
        sized = np.hstack([split.boxes[:, :2], split.boxes[:, 2:] - split.boxes[:, :2]]).round(4)
        columns = split.box_images(), split.labels, sized, split.areas.round(4), split.kinds
        document = {
            "info": {},
            "images": [
                {"id": i, "file_name": Path(file).name, "width": width, "height": height}
                for i, file, (width, height) in zip(ids, images[name], split.sizes.tolist())
            ],
            "annotations": [
                {"id": number, "image_id": ids[image], "category_id": category_ids[label], "bbox": box}
                | {"area": area, "iscrowd": int(kind == CROWD)}
                | ({"difficult": 1} if kind == DIFFICULT else {})
                for number, (image, label, box, area, kind) in enumerate(zip(*(c.tolist() for c in columns)), 1)
            ],
            "categories": [{"id": i, "name": title} for i, title in zip(category_ids, dataset.classes)],
        }
        file = f"instances_{name}.json" if dataset.has_splits else "instances.json"
        (out / "annotations" / file).write_bytes(msgspec.json.encode(document))
