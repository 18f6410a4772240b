"""The `metadata.jsonl` of a Hugging Face image folder: a line for each image, with boxes as COCO has them."""

import json
from typing import Any

from varifocal.data import units
from varifocal.data.account import ANGLE, FLAG_MEANINGS
from varifocal.data.labels import Labels, flagged_kind
from varifocal.data.layout import Part
from varifocal.data.names import listed, split_named
from varifocal.data.reading import Reading
from varifocal.data.text import read_text
from varifocal.records import DataError

_BOX_KEYS = "bbox", "bboxes", "boxes"
_CLASS_KEYS = (
    "category_name", "class_name", "category", "categories", "label", "labels", "class", "classes", "name", "names",
    "category_id", "category_ids", "class_id", "class_ids", "label_id", "label_ids",
)  # fmt: skip
_ANGLE_KEYS = "angle", "angles", "rotation"
_HARMLESS = {"id", "ids", "area", "areas", "score", "scores", "segmentation", "image_id"}
_MEANINGS = FLAG_MEANINGS | dict.fromkeys(_ANGLE_KEYS, ANGLE)

type Json = dict[str, Any]


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    labels = Labels(part.split)
    splits = []
    angles: dict[int, float] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
            size = float(record.get("width") or 0), float(record.get("height") or 0)
            image = labels.add_image(None, str(record["file_name"]), path, size)
            splits.append(split_named(str(record.get("split"))) or part.split)
            for fields in _objects(record, where):
                angles[len(labels.boxes)] = float(next(filter(None, map(fields.get, _ANGLE_KEYS)), 0))
                _read_object(reading, fields, labels, image, where)
        except DataError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            expected = '{"file_name": ..., "objects": {"bbox": [...], "categories": [...]}}'
            raise DataError(f"{where}: expected {expected}, but: {type(error).__name__}: {error}") from error
    reading.find_images(labels, part, splits)
    labels.is_numbered = bool(labels.classes) and all(map(str.isdecimal, labels.classes))
    if labels.is_numbered and not part.classes:
        reading.account.note("the classes have only numbers; `classes` in a layout file can name them")
    units.interpret(labels.pack(), part, "xywh", is_sure=False)
    units.rotate(labels, part, angles, "an angle", reading.account)
    return labels.divide(splits)


def _objects(record: Json, where: str) -> list[Json]:
    """The objects may be a list, or a list for each of their fields, under any name or in the record itself."""
    for holder in record.get("objects"), *record.values(), record:
        if isinstance(holder, list) and holder and isinstance(holder[0], dict) and holder[0].keys() & _BOX_KEYS:
            return holder
        if isinstance(holder, dict) and holder.keys() & _BOX_KEYS:
            columns = {name: values for name, values in holder.items() if isinstance(values, list)}
            count = len(next(holder[name] or [] for name in _BOX_KEYS if name in holder))
            if uneven := [name for name in columns.keys() & _CLASS_KEYS if len(columns[name]) != count]:
                raise DataError(f"{where}: there are {count} boxes, but {len(columns[uneven[0]])} in {uneven[0]}")
            columns = {name: values for name, values in columns.items() if len(values) == count}
            return [dict(zip(columns, values)) for values in zip(*columns.values())]
    if record.get("objects"):
        raise DataError(f"{where}: its objects have no bbox")
    return []


def _read_object(reading: Reading, fields: Json, labels: Labels, image: int, where: str) -> None:
    box_key = next((name for name in _BOX_KEYS if name in fields), "bbox")
    class_key = next((name for name in _CLASS_KEYS if name in fields), None)
    others = fields.keys() - {box_key, class_key}
    if class_key is None and (unknown := sorted(others - _HARMLESS - _MEANINGS.keys())):
        raise DataError(f"{where}: no field is known to hold the class; if it is {listed(unknown)}, call it category")
    reading.account.attributes(others, _MEANINGS)
    box = list(map(float, fields[box_key]))
    name = fields[class_key] if class_key else "object"
    if len(box) != 4 or not isinstance(name, str | int):
        raise DataError(f"{where}: an object should have a class, and a {box_key} of four numbers")
    kind = flagged_kind(fields)
    labels.add_box(image, labels.add_class(name), box, kind)
