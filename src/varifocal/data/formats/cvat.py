"""CVAT's own XML, version 1.1: one file for the images, or the video frames, of a task or a project."""

import math
import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from varifocal.data import attributes, shapes
from varifocal.data.account import ANGLE, FLAG_MEANINGS
from varifocal.data.labels import FLAGS, Labels, flagged_kind
from varifocal.data.layout import Part
from varifocal.data.names import split_named
from varifocal.data.reading import Reading
from varifocal.data.text import is_true, number, read_xml
from varifocal.records import DataError, Dataset

_CORNERS = "xtl", "ytl", "xbr", "ybr"
_WITH_AREA = "box", "polygon", "ellipse", "mask"
_GEOMETRY = {*_CORNERS, "points", "cx", "cy", "rx", "ry", "rle", "left", "top", "width", "height", "label", "frame"}
_MEANINGS = FLAG_MEANINGS | {"rotation": ANGLE, "outside": "marks where a track's object is gone"}


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    root = read_xml(path)
    if root.tag != "annotations":
        raise DataError(f"{path}: not as CVAT has it: the root is <{root.tag}>, not <annotations>")
    reader = _FileReader(reading, part, path)
    labels = reader.labels
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type", "any") in ("any", "rectangle", "bbox", *_WITH_AREA) and not label.findtext("parent"):
            labels.add_class(label.findtext("name"))
            labels.is_ordered = True

    of_task = part.split or split_named(root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "")
    splits = []
    for element in root.iterfind("image"):
        reader.read_image(element)
        splits.append(split_named(element.get("subset", "")) or of_task)
    reader.read_tracks(root)
    splits += [of_task] * (len(labels.paths) - len(splits))
    reading.find_images(labels, part, splits)
    attributes.settle_classes(labels.pack(), reader.rivals, part, reading.account)
    return labels.divide(splits)


class _FileReader:
    def __init__(self, reading: Reading, part: Part, path: str) -> None:
        self.reading = reading
        self.part = part
        self.path = path
        self.labels = Labels(part.split)
        self.rivals: dict[str, dict[int, object]] = defaultdict(dict)  # attributes that may be the class

    def read_image(self, element: Element) -> None:
        name = element.get("name", "")
        if subset := element.get("subset"):  # a project's export has a folder of images for each
            name = f"{subset}/{name}"
        width, height = (number(element.get(side) or "0", self.path, side) for side in ("width", "height"))
        image = self.labels.add_image(None, name, self.path, (width, height))
        for shape in element:
            self._read_shape(shape, shape.get("label"), image)

    def read_tracks(self, root: Element) -> None:
        """The frames of a video, under the names that CVAT exports them by."""
        tracks = root.findall("track")
        if len({track.get("task_id") for track in tracks}) > 1:
            raise DataError(f"{self.path}: it has the tracks of several videos; export the project as CVAT for images")
        sides = (root.findtext(f"meta//original_size/{side}") for side in ("width", "height"))
        width, height = (number(side or "0", self.path, "the video's size") for side in sides)
        frames: dict[str, int] = {}
        for track in tracks:
            for shape in track:
                name = f"frame_{shape.get('frame', ''):0>6}"
                if name not in frames:
                    frames[name] = self.labels.add_image(None, name, self.path, (width, height))
                if not is_true(shape.get("outside")):
                    self._read_shape(shape, track.get("label"), frames[name])

    def _read_shape(self, shape: Element, name: str | None, image: int) -> None:
        if shape.tag not in _WITH_AREA:
            self.reading.ignore_shape(self.path, shape.tag)
            return
        where = f"{self.path}, image {self.labels.paths[image]}"
        if not name:
            raise DataError(f"{where}: a <{shape.tag}> has no label")
        box, outcome = _box(shape, where)
        if outcome:
            self.reading.account.count("shape", self.path, outcome, used=True)

        fields = {each.get("name", ""): each.text for each in shape.findall("attribute")}
        self.reading.account.attributes((shape.attrib.keys() - _GEOMETRY) | fields.keys(), _MEANINGS)
        for title, value in fields.items():
            if attributes.may_be_class(title, self.part):
                self.rivals[title][len(self.labels.boxes)] = value
        kind = flagged_kind(fields)
        self.labels.add_box(image, self.labels.add_class(name), box, kind)


def _box(shape: Element, where: str) -> tuple[shapes.Box, str]:
    """The enclosing box, and the account's words for it unless it was a plain box."""

    def values(*names: str) -> list[float]:
        return [number(shape.get(name), where, name) for name in names]

    radians = math.radians(number(shape.get("rotation") or "0", where, "rotation"))
    if shape.tag == "box":
        box = shapes.around_points(values(*_CORNERS))
        if radians:
            return shapes.around_rotated(box, radians), shapes.ROTATED
        return box, ""
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        return shapes.around_ellipse(x, y, radius_x, radius_y, radians), shapes.ENCLOSED.format("ellipse")
    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        return (left, top, left + width, top + height), shapes.ENCLOSED.format("mask")
    points = [number(value, where, "a point") for value in re.split("[,;]", shape.get("points", ""))]
    if len(points) < 4:
        raise DataError(f"{where}: a <polygon> has fewer than two points")
    return shapes.around_points(points), shapes.POLYGON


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
                if kind in FLAGS:
                    SubElement(element, "attribute", name=FLAGS[kind]).text = "true"
    indent(root)
    (out / "annotations.xml").write_bytes(tostring(root, encoding="utf-8", xml_declaration=True))


def _describe(owner: Element, dataset: Dataset) -> None:
    """CVAT imports only the labels and the attributes that are declared."""
    flags = [flag for kind, flag in FLAGS.items() if any(kind in split.kinds for split in dataset.splits.values())]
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
