"""COCO JSON."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, compress, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from varifocal.data import attributes, shapes, units
from varifocal.data.account import ANGLE, FLAG_MEANINGS, unsettled
from varifocal.data.labels import Labels
from varifocal.data.layout import Part
from varifocal.data.names import listed, split_named
from varifocal.data.reading import Reading
from varifocal.data.text import decode_json, is_true
from varifocal.records import CROWD, DIFFICULT, ORDINARY, DataError, Dataset, Id, Problem

MAX_EXTRA_FIELDS = 100
_ANGLE_FIELDS = "rotation", "angle", "theta"
_MEANINGS = {
    **FLAG_MEANINGS,
    **dict.fromkeys(_ANGLE_FIELDS, ANGLE),
    "ignore": FLAG_MEANINGS["iscrowd"],
    "area": "the object's size, for scoring",
    "bbox_mode": "the form of the box",
}
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-?\d+)?")  # a field named `angle` may also hold a word, such as "front"
_UNKNOWN_FIELD = re.compile(r"unknown field `(.*)` - at `\$\.annotations")
# Detectron2's BoxMode.
_BOX_MODES = {"0": "XYXY_ABS", "1": "XYWH_ABS", "2": "XYXY_REL", "3": "XYWH_REL", "4": "XYWHA_ABS"}


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    filename: str | None = None
    coco_url: str | None = None  # all that LVIS has
    width: float | None = None
    height: float | None = None
    split: Any = None


class _Annotation(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """Typed records are several times faster than dictionaries, and leave segmentations unparsed."""

    image_id: Id
    category_id: Id | None = None
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    id: Any = None
    segmentation: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct):
    id: Id
    name: str | int | None = None
    supercategory: Any = None


class _File[Annotation](msgspec.Struct):
    images: list[_Image]
    annotations: list[Annotation] | None = None
    categories: list[_Category] = []


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


@cache
def _file_with(extras: tuple[str, ...]) -> Any:
    """The type of a file whose annotations have these fields beyond COCO's, as `extra0`, `extra1` and so on."""
    names = {f"extra{number}": name for number, name in enumerate(extras)}
    fields: list[Any] = [(attribute, Any, None) for attribute in names]
    annotation = msgspec.defstruct("Annotation", fields, bases=(_Annotation,), rename=names, gc=False)
    return _File[annotation]  # type: ignore[valid-type]


def _parse(path: str) -> tuple[_File[Any], tuple[str, ...]]:
    """The file, and the fields that its annotations have beyond COCO's."""
    contents = Path(path).read_bytes()
    extras: tuple[str, ...] = ()
    while True:
        try:
            return decode_json(path, contents, _file_with(extras)), extras
        except DataError as error:
            # The parser tells of a field only by refusing it. Most are met in the first annotation.
            unknown = _UNKNOWN_FIELD.search(str(error))
            if not unknown or len(extras) == MAX_EXTRA_FIELDS:
                raise
            extras += (unknown[1],)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    account = reading.account
    document, extras = _parse(path)
    if document.annotations is None or not document.images:
        lack = "has no annotations, only a list of images" if document.images else "lists no image"
        account.files[path] = False, f"it {lack}"
        account.note(f"not read: {account.shown(path)} {lack}")
        return []

    labels = Labels(part.split, is_ordered=True)
    labels.paths = [image.file_name or image.filename or _name_from_url(image) for image in document.images]
    labels.found = [False] * len(labels.paths)
    labels.sources = [path] * len(labels.paths)
    labels.sizes = [(image.width or 0, image.height or 0) for image in document.images]
    labels.ids = [image.id for image in document.images]
    splits = None
    if not part.split and any(_column(document.images, "split")):
        splits = [split_named(str(image.split)) for image in document.images]
    reading.find_images(labels, part, splits)

    annotations = document.annotations
    labels.images = _places(list(_column(annotations, "image_id")), labels.ids, path, "image")
    labels.labels = _read_classes(document, labels, reading, path)
    angles = {}
    if labels.images.min(initial=0) < 0 or {len(annotation.bbox or ()) for annotation in annotations} != {4}:
        annotations = _complete(annotations, labels, reading, path)
        angles = _take_angles(annotations)
    if angles and "bbox_mode" not in extras and not (part.box and part.angles):
        setting = "`box: cxcywh` or `xywh`, and `angles: degrees`, `radians` or `ignore`,"
        raise unsettled(f"{path}: a bbox has five numbers, of which the last may be an angle", setting)
    _read_boxes(annotations, extras, angles, labels, part, reading)
    return labels.divide(splits) if splits else [labels]


def _column(records: list[Any], name: str) -> Iterator[Any]:
    return map(attrgetter(name), records)


def _name_from_url(image: _Image) -> str:
    return "/".join((image.coco_url or "").split("/")[-2:]) or str(image.id)


def _read_classes(document: _File[Any], labels: Labels, reading: Reading, path: str) -> ndarray:
    """Fills in the classes, and returns each annotation's."""
    category_ids = list(_column(document.annotations or [], "category_id"))
    categories = document.categories or [_Category(each) for each in sorted(set(category_ids) - {None}, key=str)]
    labels.is_numbered = not document.categories
    places = _places(category_ids, [category.id for category in categories], path, "category")
    if unknown := {str(category_ids[row]) for row in np.flatnonzero(places < 0).tolist()}:
        raise DataError(f"{path}: annotations have category ids that are not listed: {listed(sorted(unknown))}")

    in_use = np.bincount(places, minlength=len(categories)) > 0
    names = [each.id if each.name in (None, "") else each.name for each in categories]
    parents = {str(each.supercategory) for each in categories}
    classes = np.zeros(len(categories), np.int32)
    entries = []
    for place, (category, name) in enumerate(zip(categories, names)):
        # Roboflow lists the project itself as a category, and makes it the parent of the others.
        if category.supercategory == "none" and name in parents and not in_use[place] and names.count(name) == 1:
            reading.account.field("class", str(name), "it is only the parent of the classes", used=False)
            continue
        classes[place] = labels.add_class(name)
        entries.append((in_use[place], category.id, int(classes[place])))
    # Of two categories with one name, the one in use comes last, and so gives the class its id.
    labels.categories = {category: label for _, category, label in sorted(entries, key=lambda entry: entry[0])}
    return classes[places]


def _complete(annotations: list[Any], labels: Labels, reading: Reading, path: str) -> list[Any]:
    """The annotations that have an image, and a box or a polygon to make one from. `labels` loses the others too."""
    for annotation in annotations:
        if len(annotation.bbox or ()) in (4, 5):
            continue
        annotation.bbox = None
        with suppress(msgspec.MsgspecError, ValueError):  # there is no segmentation, or it is a mask
            polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
            left, top, right, bottom = shapes.around_points(list(chain.from_iterable(polygons)))
            annotation.bbox = left, top, right - left, bottom - top
            reading.account.count("shape", path, shapes.POLYGON, used=True)

    usable = (labels.images >= 0) & np.array([bool(annotation.bbox) for annotation in annotations], bool)
    if dropped := int((~usable).sum()):
        message = "dropped: no bbox of four numbers, or an image_id that is not listed"
        reading.account.problems.append(Problem("incomplete annotation", path, message, dropped))
    labels.images = labels.images[usable]
    labels.labels = labels.labels[usable]
    return list(compress(annotations, usable))


def _take_angles(annotations: list[Any]) -> dict[int, float]:
    """Take the fifth value from each bbox that has one."""
    angles = {row: annotation.bbox[4] for row, annotation in enumerate(annotations) if len(annotation.bbox) == 5}
    for row in angles:
        annotations[row].bbox = annotations[row].bbox[:4]
    return angles


def _read_boxes(
    annotations: list[Any],
    extras: tuple[str, ...],
    fifth_values: dict[int, float],
    labels: Labels,
    part: Part,
    reading: Reading,
) -> None:
    count = len(annotations)
    labels.boxes = np.fromiter(chain.from_iterable(_column(annotations, "bbox")), np.float64, 4 * count)
    labels.areas = np.fromiter(_column(annotations, "area"), np.float64, count)  # None becomes NaN
    labels.kinds = bytearray([CROWD if annotation.iscrowd else ORDINARY for annotation in annotations])
    labels.pack()

    fields = _extra_fields(annotations, extras, part)
    sample = annotations[:1000]
    standard = [name for name in ("area", "iscrowd") if any(_column(sample, name))]
    reading.account.attributes([*fields, *standard], _MEANINGS)
    if any(re.search(rb"\d", annotation.segmentation) for annotation in sample):
        reading.account.field("attribute", "segmentation", "the bbox is used", used=False)
    for name, kind in ("iscrowd", CROWD), ("ignore", CROWD), ("difficult", DIFFICULT):
        if name in fields:
            is_marked = np.array(list(map(is_true, fields[name])), bool)
            labels.kinds[is_marked & (labels.kinds == ORDINARY)] = kind

    rivals = {name: dict(enumerate(fields[name])) for name in fields if attributes.may_be_class(name, part)}
    attributes.settle_classes(labels, rivals, part, reading.account)

    if "bbox_mode" in fields and not part.box:
        _follow_box_mode(set(map(str, fields["bbox_mode"])), part)
    units.interpret(labels, part, "xywh", is_sure=False)
    units.rotate(labels, part, fifth_values, "the fifth number of bbox", reading.account)
    for name in fields.keys() & _ANGLE_FIELDS:
        angles = {row: float(each) for row, each in enumerate(fields[name]) if each and _NUMBER.fullmatch(str(each))}
        units.rotate(labels, part, angles, f"`{name}`", reading.account)


def _extra_fields(annotations: list[Any], extras: tuple[str, ...], part: Part) -> dict[str, list[Any]]:
    """Each annotation's value of each field beyond COCO's. CVAT and Datumaro gather theirs under `attributes`."""
    fields = {name: list(_column(annotations, f"extra{number}")) for number, name in enumerate(extras)}
    nested = [each if isinstance(each, dict) else {} for each in fields.pop("attributes", [])]
    for name in sorted(set().union(*nested) - fields.keys()):
        fields[name] = [each.get(name) for each in nested]
        if name == "rotation":
            part.angles = part.angles or "degrees"
    return fields


def _follow_box_mode(written: set[str], part: Part) -> None:
    modes = {_BOX_MODES.get(mode, mode.removeprefix("BoxMode.")) for mode in written}
    if len(modes) > 1 or not modes <= set(_BOX_MODES.values()):
        raise unsettled(f"{part.labels}: bbox_mode is {' or '.join(sorted(written))}", "one `box` for all")
    (mode,) = modes
    part.box = "xyxy" if mode.startswith("XYXY") else "xywh"
    if mode == "XYWHA_ABS":
        part.box = "cxcywh"
        part.angles = part.angles or "degrees"
    if mode.endswith("REL"):
        part.units = part.units or "fractions"


def _places(wanted: list[Any], ids: list[Any], path: str, what: str) -> ndarray:
    """Where in `ids` each wanted id is, or -1. 7 and "7" are the same, as files edited by scripts mix them."""
    if len(set(ids)) < len(ids):
        repeated = Counter(ids).most_common(1)[0][0]
        raise DataError(f"{path}: the {what} id {repeated} is listed more than once")
    with suppress(TypeError, OverflowError):  # the usual small numbers go through a table, which is much faster
        known = np.asarray(array("I", ids))
        asked = np.asarray(array("I", wanted))
        if (largest := max(known.max(initial=0), asked.max(initial=0))) < 1 << 24:
            table = np.zeros(largest + 1, np.int32)
            table[known] = np.arange(1, len(known) + 1)
            return table[asked] - 1
    places = {_other_spelling(each): place for place, each in enumerate(ids)}
    places |= {each: place for place, each in enumerate(ids)}
    return np.fromiter(map(places.get, wanted, repeat(-1)), np.int32, len(wanted))


def _other_spelling(number: Id) -> Id:
    if isinstance(number, int):
        return str(number)
    return int(number) if number.isdecimal() and len(number) < 20 else number


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    (out / "annotations").mkdir()
    category_ids = dataset.category_ids()
    for name, split in dataset.splits.items():
        ids = split.ids if len(set(split.ids)) == len(split) else range(1, len(split) + 1)
        sized = np.hstack([split.boxes[:, :2], split.boxes[:, 2:] - split.boxes[:, :2]]).round(4)
        columns = split.box_images(), split.labels, sized, split.areas.round(4), split.kinds
        annotations = []
        for number, (image, label, box, area, kind) in enumerate(zip(*(column.tolist() for column in columns)), 1):
            annotation = {"id": number, "image_id": ids[image], "category_id": category_ids[label], "bbox": box}
            annotation |= {"area": area, "iscrowd": int(kind == CROWD)}
            if kind == DIFFICULT:
                annotation["difficult"] = 1
            annotations.append(annotation)
        document = {
            "info": {},
            "images": [
                {"id": image_id, "file_name": Path(file).name, "width": width, "height": height}
                for image_id, file, (width, height) in zip(ids, images[name], split.sizes.tolist())
            ],
            "annotations": annotations,
            "categories": [{"id": each, "name": title} for each, title in zip(category_ids, dataset.classes)],
        }
        file = f"instances_{name}.json" if dataset.has_splits else "instances.json"
        (out / "annotations" / file).write_bytes(msgspec.json.encode(document))
