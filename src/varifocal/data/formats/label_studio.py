"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with regions in percent of the image."""

import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec
import numpy as np

from varifocal.data import shapes, units
from varifocal.data.account import ANGLE
from varifocal.data.images import is_image
from varifocal.data.labels import FLAGS, Labels, box_kind
from varifocal.data.layout import Part
from varifocal.data.reading import Reading
from varifocal.data.text import decode_json
from varifocal.records import DataError, Dataset

LOCAL_FILES = "/data/local-files/?d="
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # which Label Studio puts before an uploaded file's name
_GEOMETRY = {"x", "y", "width", "height", "radiusX", "radiusY", "points", "closed"}
_MEANINGS = {"rotation": ANGLE}

type Json = dict[str, Any]


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    document = decode_json(path, Path(path).read_bytes(), list[Json] | Json, "Label Studio")  # type: ignore[arg-type]
    labels = Labels(part.split, fractions=True)
    try:
        tasks = _annotated_tasks(reading, document if isinstance(document, list) else [document], path)
        for address, _ in tasks:
            labels.add_image(None, unquote(address).rpartition("?d=")[2].partition("?")[0], path)
        reading.find_images(labels, part)
        if not all(labels.found):
            labels.paths = [
                name if found else _UPLOAD_PREFIX.sub("", name) for name, found in zip(labels.paths, labels.found)
            ]
            reading.find_images(labels, part)
        for image, (_, results) in enumerate(tasks):
            for region in _regions(results):
                _read_region(reading, region, labels, image, path)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{path}: not as Label Studio has it: {type(error).__name__}: {error}") from error
    return [labels]


def _annotated_tasks(reading: Reading, tasks: list[Json], path: str) -> list[tuple[str, list[Json]]]:
    """The image and the results of each task that somebody has finished."""
    annotated = []
    for task in tasks:
        if "task" in task and "result" in task:  # a target storage keeps each annotation in a file of its own
            task = task["task"] | {"annotations": [task]}
        address = _image_address(task.get("data", task), path)
        annotations = task.get("annotations") or task.get("completions") or []
        if "data" not in task:
            annotations = [{"result": _results_of_short_form(task)}]
        annotations = [each for each in annotations if not each.get("was_cancelled") and not each.get("skipped")]
        annotations = [each for each in annotations if each.get("ground_truth")] or annotations
        if task.get("predictions"):
            reading.account.field("attribute", "predictions", "they are a model's, not labels", used=False)
        if not annotations:
            reading.account.count("image", address, "its task has no finished annotation", used=False)
            reading.account.note("tasks with no finished annotation are left out, even if they have predictions")
            continue
        if len({str([result.get("value") for result in each["result"]]) for each in annotations}) > 1:
            reading.account.doubt(
                f"{path}: some tasks have several annotations that differ",
                f"mark one as the ground truth, as for {address}, or take the latest by naming this file",
            )
        latest = max(reversed(annotations), key=lambda each: each.get("updated_at") or "")
        annotated.append((address, latest["result"]))
    return annotated


def _image_address(data: Json, path: str) -> str:
    texts = {name: value for name, value in data.items() if isinstance(value, str)}
    images = [value for value in texts.values() if is_image(value) or is_image(value.partition("?")[0])]
    if "image" in texts:
        return texts["image"]
    if len(images) != 1:
        raise DataError(f"{path}: a task should have one image, but has {len(images)} among {', '.join(data)}")
    return images[0]


def _results_of_short_form(task: Json) -> list[Json]:
    values = [each for value in task.values() if isinstance(value, list) for each in value if isinstance(each, dict)]
    return [value | {"value": value} for value in values]


def _regions(results: list[Json]) -> list[Json]:
    """A shape and its label may be two results with one id."""
    regions: dict[object, Json] = {}
    for place, result in enumerate(results):
        if "value" in result:  # relations have none
            region = regions.setdefault(result.get("id", place), result | {"value": {}})
            region["value"] |= result["value"]
    return list(regions.values())


def _read_region(reading: Reading, region: Json, labels: Labels, image: int, path: str) -> None:
    value = region["value"]
    where = f"{path}, image {labels.paths[image]}"
    if "rle" in value:
        reading.account.doubt(
            f"{path}: brush masks are not read", "export as COCO, or leave them out by naming this file"
        )
    if value.keys().isdisjoint({"height", "radiusX", "points"}):
        reading.ignore_shape(path, region.get("type", "region"))
        return
    class_keys = [name for name in value if name.endswith("labels")]
    names = [name for each in class_keys for name in value[each]] or value.get("choices", [])
    if len(names) > 1 or (class_keys and not names):
        raise DataError(f"{where}: a region should have one label, not {len(names)}")
    if region.get("original_width") and region.get("original_height"):
        labels.sizes[image] = float(region["original_width"]), float(region["original_height"])
    attributes = value.keys() - _GEOMETRY - {*class_keys, "original_width", "original_height"}
    reading.account.attributes(attributes, _MEANINGS)

    # An angle holds in pixels, whatever the image's shape.
    radians = math.radians(float(value.get("rotation") or 0))
    size = np.array((radians and units.pixel_size(labels, image)) or (1, 1))
    box, outcome = _shape(value, size / 100, radians)
    if outcome:
        reading.account.count("shape", path, outcome, used=True)
    notes = (region.get("meta") or {}).get("text", [])
    kind = box_kind(crowd="iscrowd" in notes, difficult="difficult" in notes)
    labels.add_box(image, labels.add_class(names[0] if names else "object"), box / np.tile(size, 2), kind)


def _shape(value: Json, scale: np.ndarray, radians: float) -> tuple[shapes.Box, str]:
    """The enclosing box, and the account's words for it unless it was a plain box."""
    if "points" in value:
        return shapes.around_points((np.array(value["points"], float) * scale).ravel().tolist()), shapes.POLYGON
    x, y = np.array([value["x"], value["y"]], float) * scale
    if "radiusX" in value:
        radius_x, radius_y = np.array([value["radiusX"], value["radiusY"]], float) * scale
        return shapes.around_ellipse(x, y, radius_x, radius_y, radians), shapes.ENCLOSED.format("ellipse")
    width, height = np.array([value["width"], value["height"]], float) * scale
    box = x, y, x + width, y + height
    if radians:
        return shapes.around_rotated(box, radians, pivot=(x, y)), shapes.ROTATED
    return box, ""


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    for name, split in dataset.splits.items():
        tasks = []
        for index, file in enumerate(images[name]):
            size = split.sizes[index].tolist()
            results = [
                _result(f"{index}-{row}", box, dataset.classes[label], kind, size)
                for row, (box, label, kind) in enumerate(split.objects(index))
            ]
            tasks.append({"data": {"image": LOCAL_FILES + quote(file)}, "annotations": [{"result": results}]})
        (out / (f"{name}.json" if dataset.has_splits else "tasks.json")).write_bytes(msgspec.json.encode(tasks))

    # The project's labelling interface, whose names the results refer to.
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    control = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in dataset.classes:
        SubElement(control, "Label", value=name)
    indent(view)
    (out / "interface.xml").write_bytes(tostring(view, encoding="utf-8"))


def _result(region_id: str, box: list[float], name: str, kind: int, size: list[int]) -> Json:
    left, top, right, bottom = (100 * value / side for value, side in zip(box, size * 2))
    value = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
    result = {
        "id": region_id,
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": value | {"rectanglelabels": [name]},
    }
    if kind in FLAGS:  # the format has no such marks, so they go in the region's note
        result["meta"] = {"text": [FLAGS[kind]]}
    return result
