"""Pascal VOC: one XML file for each image. Coordinates are taken as written."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from varifocal.data import attributes, shapes, units
from varifocal.data.account import ANGLE, FLAG_MEANINGS
from varifocal.data.images import is_image
from varifocal.data.labels import Labels, flagged_kind
from varifocal.data.layout import Part
from varifocal.data.lookup import Asker, best_ranked
from varifocal.data.names import key, listed, split_named, stem, tails
from varifocal.data.reading import Reading
from varifocal.data.text import is_true, number, read_names, read_xml
from varifocal.data.tree import Tree
from varifocal.records import CROWD, ORDINARY, DataError, Dataset

CORNERS = "xmin", "ymin", "xmax", "ymax"
_TITLES = [(tag, f"<{tag}>") for tag in CORNERS]
_USUAL_TAGS = {"name", "bndbox", "difficult", "truncated"}
_SHAPES = "bndbox", "robndbox", "polygon"
_MEANINGS = FLAG_MEANINGS | {"deleted": "marks a box that was deleted", "rotation": ANGLE, "angle": ANGLE}


def settle(tree: Tree, files: list[str]) -> list[Part]:
    """A part for each list in `ImageSets`, and for each folder with XML files that no list names."""
    parts = []
    for path in tree.files(".txt"):
        folder = key(os.path.dirname(path)).split(os.sep)
        in_place = folder[-2:] == ["imagesets", "main"] or folder[-1] == "imagesets"
        if in_place and (split := split_named(stem(path), alone=True)):
            home = next(each.parent for each in Path(path).parents if key(each.name) == "imagesets")
            parts.append(Part(split, str(home), names=path))
    homes = tuple(os.path.join(part.labels or "", "") for part in parts)
    named = _listed_files(tree, parts)
    for unlisted in dict.fromkeys(os.path.dirname(path) for path in files if path not in named):
        split = None if os.path.join(unlisted, "").startswith(homes) else tree.split_of(unlisted)
        parts.append(Part(split, unlisted))
    return parts


def read(reading: Reading) -> list[Labels]:
    named = set()
    if any(not part.names for part in reading.parts):
        named = _listed_files(reading.tree, reading.layout.parts)
    parts = reading.each_part(partial(_read_part, named=named))
    if not any(part.names for part in reading.layout.parts):
        reading.report_unlabelled(parts, "XML file")
    return parts


def _listed_files(tree: Tree, parts: list[Part]) -> set[str]:
    return {path for part in parts if part.names for _, path in _members(tree, part) if path}


def _members(tree: Tree, part: Part) -> list[tuple[str, str | None]]:
    """Each name in the part's list, and its XML file. Names may have folders, of which the innermost count most."""
    assert part.labels and part.names
    home = os.path.join(part.labels, "")
    by_tail = defaultdict(list)
    for path in tree.files(".xml"):
        for tail in tails(path.removeprefix(home)[: -len(".xml")]) if path.startswith(home) else ():
            by_tail[tail].append(path)
    videos = {key(os.path.basename(folder)) for folder, names in tree.folders.items() if any(map(is_image, names))}
    members = []
    for name in read_names(part.names):
        endings = chain.from_iterable(zip(tails(name), tails(os.path.splitext(name)[0])))
        paths = next(filter(None, map(by_tail.get, endings)), [])
        if (video := _folder_name(name)) in videos:  # a frame with no XML file must not take another video's
            paths = [path for path in paths if _folder_name(path) == video or _folder_name(path) not in videos]
        if len(paths) > 1:
            usual = key(home + "annotations")
            folders = {path: os.path.dirname(path) for path in paths}
            ranks = {path: (tree.split_of(each) == part.split, key(each) == usual) for path, each in folders.items()}
            paths = best_ranked(ranks)
        if len(paths) > 1:
            raise DataError(f"{part.names}: {name} could be {listed(paths)}; give its folder, or move one away")
        members.append((name, paths[0] if paths else None))
    return members


def _folder_name(path: str) -> str:
    return key(os.path.basename(os.path.dirname(path.replace("\\", "/"))))


def _read_part(reading: Reading, part: Part, named: set[str]) -> list[Labels]:
    members: list[tuple[str, str | None]]
    if part.names:
        members = _members(reading.tree, part)
        reading.account.use_files([part.names], "the images of each split")
    else:
        members = [(path, path) for path in reading.files_of(part, ".xml") if path not in named]

    reader = _PartReader(reading, part, {key(stem(path)) for _, path in members if path})
    for name, path in members:
        if path:
            reader.read_file(path)
        else:  # listed without labels, so it shows background
            image = reading.tree.lookup.find(name, Asker(part.names or "", part.split, part.images))
            reader.labels.add_image(image, name, image or part.names or "")
    labels = reader.labels.pack()
    reading.use(reader.files, part)
    reading.account.attributes(reader.tags - {"name", "object", *_SHAPES}, _MEANINGS)
    attributes.settle_classes(labels, reader.rivals, part, reading.account)
    units.interpret(labels, part, "xyxy", is_sure=False)
    units.rotate(labels, part, reader.angles, "<angle> or <rotation>", reading.account)
    return [labels]


class _PartReader:
    def __init__(self, reading: Reading, part: Part, stems: set[str]) -> None:
        self.reading = reading
        self.part = part
        self.stems = stems
        self.labels = Labels(part.split)
        self.files: list[str] = []
        self.tags: set[str] = set()
        self.angles: dict[int, float] = {}
        self.rivals: dict[str, dict[int, object]] = defaultdict(dict)  # attributes that may be the class

    def read_file(self, path: str) -> None:
        root = read_xml(path)
        if root.tag.lower() != "annotation":
            return
        self.files.append(path)
        written = (root.findtext("filename") or "").strip() or stem(path)
        found = self.reading.image_for(path, written, self.part, self.stems)
        image = self.labels.add_image(found, written, path, _size(root, path))
        objects = list(root.iter("object"))
        if not objects and next(root.iter("bndbox"), None) is not None:
            raise DataError(f"{path}: it has a <bndbox> that is in no <object>")
        for item in filter(len, objects):  # some tools mark an image without objects by an empty one
            self._read_object(item, image, path)

    def _read_object(self, item: Element, image: int, path: str) -> None:
        fields = {child.tag: child.text for child in item}
        if "attributes" in fields:  # as CVAT writes them
            del fields["attributes"]
            named = {each.findtext("name", ""): each.findtext("value") for each in item.iterfind("attributes/*")}
            fields = named | fields
            if "rotation" in named:
                self.part.angles = self.part.angles or "degrees"
        self.tags.update(fields)
        if "deleted" in fields and is_true(fields["deleted"]):
            return
        name = (fields.get("name") or "").strip()
        if not name:
            raise DataError(f"{path}: an <object> has no <name>")
        label = self.labels.add_class(name)
        kind = flagged_kind(fields)
        rivals = [tag for tag in fields.keys() - _USUAL_TAGS if attributes.may_be_class(tag, self.part)]
        upright: list[Element | None] = [each for each in item.findall("bndbox") if each.find("xmin") is not None]
        for shape in upright or [None]:
            row = len(self.labels.boxes)
            for tag in rivals:
                self.rivals[tag][row] = fields[tag]
            if shape is None:
                self.labels.add_box(image, label, self._other_box(item, path), kind)
                continue
            if angle := fields.get("rotation") or fields.get("angle") or shape.findtext("angle"):
                self.angles[row] = number(angle, path, "the angle")
            box = [number(shape.findtext(tag), path, title) for tag, title in _TITLES]
            self.labels.add_box(image, label, box, kind)

    def _other_box(self, item: Element, path: str) -> shapes.Box:
        turned = item.find("robndbox")
        if turned is not None and turned.find("cx") is not None:  # roLabelImg's, in radians
            x, y, width, height, angle = (
                number(turned.findtext(tag), path, f"<{tag}>") for tag in ("cx", "cy", "w", "h", "angle")
            )
            self.reading.account.count("shape", path, shapes.ROTATED, used=True)
            return shapes.around_rotated(shapes.around_centre(x, y, width, height), angle)
        for shape in (child for child in item if child.tag in _SHAPES):
            xs, ys = (
                [number(each.text, path, f"<{each.tag}>") for each in shape.iter() if re.match(axis, each.tag)]
                for axis in (r"x(\d|_|$)", r"y(\d|_|$)")
            )
            if len(xs) == len(ys) > 1:
                self.reading.account.count("shape", path, shapes.POLYGON, used=True)
                return min(xs), min(ys), max(xs), max(ys)
        raise DataError(f"{path}: an <object> has no <bndbox> with {', '.join(CORNERS)}")


def _size(root: Element, path: str) -> tuple[float, float]:
    """Zeros where it is absent or says `Unknown`, as the image itself has its size."""
    size = root.find("size")
    if size is not None:
        with suppress(DataError):
            return number(size.findtext("width"), path, "width"), number(size.findtext("height"), path, "height")
    return 0, 0


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    def add(parent: Element, **children: object) -> None:
        for tag, value in children.items():
            SubElement(parent, tag).text = str(value)

    for name, split in dataset.splits.items():
        for index, file in enumerate(map(Path, images[name])):
            root = Element("annotation")
            add(root, filename=file.name)
            add(SubElement(root, "size"), width=split.sizes[index, 0], height=split.sizes[index, 1], depth=3)
            for box, label, kind in split.objects(index):
                item = SubElement(root, "object")
                add(item, name=dataset.classes[label], difficult=int(kind != ORDINARY))
                if kind == CROWD:
                    add(item, iscrowd=1)
                add(SubElement(item, "bndbox"), **{tag: f"{value:.10g}" for tag, value in zip(CORNERS, box)})
            indent(root)
            path = out.joinpath("annotations", *file.with_suffix(".xml").parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tostring(root, encoding="utf-8"))
