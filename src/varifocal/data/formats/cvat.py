"""CVAT's own XML, version 1.1: one file for the images, or the video frames, of a task or a project."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from varifocal.data import shapes
from varifocal.data.labels import Labels, box_kind
from varifocal.data.layout import Part
from varifocal.data.names import split_named
from varifocal.data.reading import Reading
from varifocal.data.text import is_true, number, read_xml
from varifocal.records import CROWD, DIFFICULT, DataError, Dataset

_CORNERS = "xtl", "ytl", "xbr", "ybr"
_WITH_AREA = "box", "polygon", "ellipse", "mask"
_GEOMETRY = {*_CORNERS, "points", "cx", "cy", "rx", "ry", "rle", "left", "top", "width", "height", "label", "frame"}
_MEANINGS = {
    "iscrowd": "marks a crowd",
    "difficult": "marks a difficult box",
    "rotation": "the box's angle",
    "outside": "marks where a track's object is gone",
}
_FLAGS = {CROWD: "iscrowd", DIFFICULT: "difficult"}


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    root = read_xml(path)
    if root.tag != "annotations":
        raise DataError(f"{path}: not as CVAT has it: the root is <{root.tag}>, not <annotations>")
    labels = Labels(part.split)
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type", "any") in ("any", "rectangle", "bbox", *_WITH_AREA) and not label.findtext("parent"):
            labels.add_class(label.findtext("name"))
            labels.is_ordered = True

    of_task = part.split or split_named(root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "")
    splits = []
    for element in root.iterfind("image"):
        subset = element.get("subset", "")
        name = element.get("name", "")
        size = tuple(number(element.get(side) or "0", path, side) for side in ("width", "height"))
        # A project's export has a folder of images for each subset.
        image = labels.add_image(None, f"{subset}/{name}" if subset else name, path, (size[0], size[1]))
        splits.append(split_named(subset) or of_task)
        for shape in element:
            _read_shape(reading, shape, shape.get("label"), labels, image, path)
    if root.find("track") is not None:
        splits += [of_task] * _read_tracks(reading, root, labels, path)
    reading.find_images(labels, part, splits)
    return labels.pack().divide(splits)


def _read_tracks(reading: Reading, root: Element, labels: Labels, path: str) -> int:
    """Adds the frames of a video, under the names that CVAT exports them by, and returns their count."""
    if len({track.get("task_id") for track in root.iterfind("track")}) > 1:
        raise DataError(f"{path}: it has the tracks of several videos; export the project as CVAT for images")
    width, height = (
        number(root.findtext(f"meta//original_size/{side}") or "0", path, side) for side in ("width", "height")
    )
    frames: dict[str, int] = {}
    for track in root.iterfind("track"):
        for shape in track:
            name = f"frame_{shape.get('frame', ''):0>6}"
            if name not in frames:
                frames[name] = labels.add_image(None, name, path, (width, height))
            if not is_true(shape.get("outside")):
                _read_shape(reading, shape, track.get("label"), labels, frames[name], path)
    return len(frames)


def _read_shape(reading: Reading, shape: Element, name: str | None, labels: Labels, image: int, path: str) -> None:
    if shape.tag not in _WITH_AREA:
        reading.ignore_shape(path, shape.tag)
        return
    where = f"{path}, image {labels.paths[image]}"
    if not name:
        raise DataError(f"{where}: a <{shape.tag}> has no label")

    def values(*names: str) -> list[float]:
        return [number(shape.get(each), where, each) for each in names]

    radians = math.radians(number(shape.get("rotation") or "0", where, "rotation"))
    outcome = shapes.ENCLOSED.format(shape.tag)
    if shape.tag == "box":
        box = shapes.around_points(values(*_CORNERS))
        outcome = ""
        if radians:
            box = shapes.around_rotated(box, radians)
            outcome = shapes.ROTATED
    elif shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        box = shapes.around_ellipse(x, y, radius_x, radius_y, radians)
    elif shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        box = left, top, left + width, top + height
    else:
        points = [number(value, where, "a point") for value in re.split("[,;]", shape.get("points", ""))]
        if len(points) < 4:
            raise DataError(f"{where}: a <polygon> has fewer than two points")
        box = shapes.around_points(points)
    if outcome:
        reading.account.count("shape", path, outcome, used=True)

    attributes = {each.get("name", ""): each.text for each in shape.iterfind("attribute")}
    reading.account.attributes((shape.attrib.keys() - _GEOMETRY) | attributes.keys(), _MEANINGS)
    kind = box_kind(crowd=is_true(attributes.get("iscrowd")), difficult=is_true(attributes.get("difficult")))
    labels.add_box(image, labels.add_class(name), box, kind)


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    _describe(SubElement(SubElement(root, "meta"), "project" if dataset.has_splits else "task"), dataset)
    for name, split in dataset.splits.items():
        for index, file in enumerate(images[name]):
            width, height = map(str, split.sizes[index].tolist())
            image = SubElement(root, "image", id=str(len(root) - 2), name=Path(file).name, width=width, height=height)
            if dataset.has_splits:
                image.set("subset", name)
            for box, label, kind in split.objects(index):
                corners = {corner: f"{value:.10g}" for corner, value in zip(_CORNERS, box)}
                element = SubElement(image, "box", {"label": dataset.classes[label], "occluded": "0"} | corners)
                if kind in _FLAGS:
                    SubElement(element, "attribute", name=_FLAGS[kind]).text = "true"
    indent(root)
    (out / "annotations.xml").write_bytes(tostring(root, encoding="utf-8", xml_declaration=True))


def _describe(owner: Element, dataset: Dataset) -> None:
    """CVAT imports only the labels and the attributes that are declared."""
    flags = [flag for kind, flag in _FLAGS.items() if any(kind in split.kinds for split in dataset.splits.values())]
    declared = SubElement(owner, "labels")
    for name in dataset.classes:
        label = SubElement(declared, "label")
        SubElement(label, "name").text = name
        SubElement(label, "type").text = "any"
        attributes = SubElement(label, "attributes")
        for flag in flags:
            attribute = SubElement(attributes, "attribute")
            settings = {"mutable": "False", "input_type": "checkbox", "default_value": "false", "values": "false"}
            for tag, text in ({"name": flag} | settings).items():
                SubElement(attribute, tag).text = text
