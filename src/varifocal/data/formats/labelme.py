"""labelme, and the tools that share its format: one JSON file for each image."""

import math
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from varifocal.data import shapes
from varifocal.data.account import FLAG_MEANINGS
from varifocal.data.labels import FLAGS, Labels, flagged_kind
from varifocal.data.layout import Part
from varifocal.data.names import key, stem
from varifocal.data.reading import Reading
from varifocal.data.text import decode_json
from varifocal.records import DataError, Dataset

_WITHOUT_AREA = "point", "points", "line", "linestrip"
_NO_CLASS = "__ignore__", "_background_"
_MEANINGS = FLAG_MEANINGS | {"group_id": "joins the polygons of one object"}


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions have only polygons
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[dict[str, Any]]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def read(reading: Reading) -> list[Labels]:
    parts = reading.each_part(_read_part)
    reading.report_unlabelled(parts, "JSON file")
    return parts


def _read_part(reading: Reading, part: Part) -> list[Labels]:
    files = reading.files_of(part, ".json")
    files = [path for path in files if path == part.labels or reading.kinds.get(path) == "labelme"]
    stems = {key(stem(path)) for path in files}
    labels = Labels(part.split)
    for path in files:
        document = decode_json(path, Path(path).read_bytes(), _File, "labelme")
        written = document.image_path or stem(path)
        found = reading.image_for(path, written, part, stems)
        image = labels.add_image(found, written, path, (document.image_width or 0, document.image_height or 0))
        _read_shapes(reading, document.shapes, labels, image, path)
    reading.use(files, part)
    return [labels]


def _read_shapes(reading: Reading, written: list[dict[str, Any]], labels: Labels, image: int, path: str) -> None:
    group_rows: dict[tuple[int, int | str], int] = {}
    for fields in written:
        try:
            shape = msgspec.convert(fields, _Shape, strict=False)
        except msgspec.ValidationError as error:
            raise DataError(f"{path}: a shape is not as labelme has it: {error}") from error
        form = shape.shape_type or "polygon"
        attributes = {name: value for name, value in (fields | (shape.flags or {})).items() if value}
        reading.account.attributes(attributes.keys() - {"label", "points", "shape_type", "flags"}, _MEANINGS)
        if form in _WITHOUT_AREA or shape.label in _NO_CLASS:
            reading.ignore_shape(path, form if form in _WITHOUT_AREA else str(shape.label))
            continue
        if len(shape.points) < 2 or not str(shape.label).strip():
            raise DataError(f"{path}: a {form} has no label, or fewer than two points")

        box = shapes.around_points(list(chain.from_iterable(shape.points)))
        if form == "circle":
            radius = math.dist(shape.points[0], shape.points[1])
            box = shapes.around_ellipse(*shape.points[0], radius, radius)
        if form != "rectangle":
            reading.account.count("shape", path, shapes.ENCLOSED.format(form), used=True)
        label = labels.add_class(shape.label)
        if form == "polygon" and shape.group_id is not None:
            row = group_rows.setdefault((label, shape.group_id), len(labels.boxes))
            if row < len(labels.boxes):
                labels.boxes[row] = shapes.around_points([*labels.boxes[row], *box])
                continue
        kind = flagged_kind(attributes)
        labels.add_box(image, label, box, kind)


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    flags = {kind: {flag: True} for kind, flag in FLAGS.items()}
    for name, split in dataset.splits.items():
        for index, file in enumerate(map(Path, images[name])):
            width, height = split.sizes[index].tolist()
            rectangles = [
                {
                    "label": dataset.classes[label],
                    "points": [box[:2], box[2:]],
                    "group_id": None,
                    "description": "",
                    "shape_type": "rectangle",
                    "flags": flags.get(kind, {}),
                }
                for box, label, kind in split.objects(index)
            ]
            document = {
                "version": "5.4.1",
                "flags": {},
                "shapes": rectangles,
                "imagePath": file.name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            (out / file.with_suffix(".json")).write_bytes(msgspec.json.format(msgspec.json.encode(document)))
