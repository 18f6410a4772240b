"""Pascal VOC: one XML file for each image. Coordinates are taken as written."""

import os
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, indent, tostring

from varifocal.data.images import is_image
from varifocal.data.labels import Labels
from varifocal.data.lookup import best_ranked
from varifocal.data.names import key, listed, split_named, stem
from varifocal.data.tree import Tree, read_text
from varifocal.records import CROWD, DIFFICULT, ORDINARY, DataError, Dataset, Problem

CORNERS = "xmin", "ymin", "xmax", "ymax"


def sources(tree: Tree) -> list[str]:
    def is_voc(path: str) -> bool:
        with Path(path).open("rb") as file:
            return bool(re.search(rb"<annotation[\s>]", file.read(1 << 14).replace(b"\0", b"")))

    files = tree.annotation_files(".xml")
    return files if tree.lone or _image_sets(tree) or any(map(is_voc, files)) else []


def read(tree: Tree, files: list[str]) -> list[Labels]:
    lists = {} if tree.lone else _image_sets(tree)
    covered = tuple({_home(path) for path in lists})
    by_folder: dict[str, list[str]] = {}
    for path in files:
        if not path.startswith(covered):
            by_folder.setdefault(os.path.dirname(path), []).append(path)
    members = {path: _members(tree, path, split, files) for path, split in lists.items()}
    if unlisted := {p for p in files if p.startswith(covered)} - {xml for m in members.values() for _, xml in m}:
        members[f"{len(unlisted)} XML files that no list names"] = [(stem(p), p) for p in sorted(unlisted)]
    members |= {folder: [(stem(path), path) for path in paths] for folder, paths in by_folder.items()}
    splits = {group: lists.get(group) or (tree.split_of(group) if group in by_folder else None) for group in members}

    parts: dict[str | None, Labels] = {}
    for group, split in tree.to_read(splits).items():
        labels = parts.setdefault(split, Labels(split))
        for name, xml in members[group]:
            if xml is None:  # listed without labels, so it shows background
                labels.add_image(tree.find_image(name, group, split), name, group)
            else:
                _read_file(tree, xml, labels)
    for labels in parts.values():
        labels.sort_classes()
    if not lists and not tree.lone:
        _report_unlabelled(tree, {path for labels in parts.values() for path in labels.paths})
    return list(parts.values())


def _image_sets(tree: Tree) -> dict[str, str | None]:
    lists: dict[str, str | None] = {}
    for path in tree.files(".txt"):
        folder = key(os.path.dirname(path)).split(os.sep)
        in_place = folder[-2:] == ["imagesets", "main"] or folder[-1] == "imagesets"
        if in_place and (split := split_named(stem(path), alone=True)):
            lists[path] = split
    return lists


def _home(image_set: str) -> str:
    """The folder that holds `ImageSets`, with a closing separator."""
    return next(
        os.path.join(folder.parent, "") for folder in Path(image_set).parents if key(folder.name) == "imagesets"
    )


def _members(tree: Tree, image_set: str, split: str | None, files: list[str]) -> list[tuple[str, str | None]]:
    """Each name in the list, and its XML file. Names may have folders, of which the innermost count most."""
    home, by_tail = _home(image_set), defaultdict(list)
    for path in files:
        for tail in _tails(path.removeprefix(home)[: -len(".xml")]) if path.startswith(home) else ():
            by_tail[tail].append(path)
    films = {key(os.path.basename(folder)) for folder, names in tree.folders.items() if any(map(is_image, names))}
    members = []
    for name in filter(None, map(str.strip, read_text(image_set).splitlines())):
        tails = chain.from_iterable(zip(_tails(name), _tails(os.path.splitext(name)[0])))
        paths = next(filter(None, map(by_tail.get, tails)), [])
        if (film := _folder_name(name)) in films:  # a frame with no XML file must not take another film's
            paths = [path for path in paths if _folder_name(path) == film or _folder_name(path) not in films]
        if len(paths) > 1:
            folders = {path: os.path.dirname(path) for path in paths}
            usual = key(home + "annotations")
            paths = best_ranked({p: (tree.split_of(f) == split, key(f) == usual) for p, f in folders.items()})
        if len(paths) > 1:
            raise DataError(f"{image_set}: {name} could be {listed(paths)}; give its folder, or move one away")
        members.append((name, paths[0] if paths else None))
    return members


def _folder_name(path: str) -> str:
    return key(os.path.basename(os.path.dirname(path.replace("\\", "/"))))


def _tails(path: str) -> list[str]:
    parts = key(path).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _read_file(tree: Tree, path: str, labels: Labels) -> None:
    contents = Path(path).read_bytes().lstrip()
    if b"<!ENTITY" in contents.replace(b"\0", b""):  # the zeros are UTF-16's
        raise DataError(f"{path}: it declares XML entities, which are not expanded")
    try:
        root = fromstring(contents)
    except (ParseError, ValueError, LookupError) as error:
        raise DataError(f"{path}: not well-formed XML: {error}") from error
    if root.tag != "annotation":
        return

    def number(element: Element, tag: str, default: str = "") -> float:
        text = (element.findtext(tag) or "").strip() or default
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise DataError(f"{path}: <{tag.rpartition('/')[2]}> should be a number, not {text!r}") from None

    # Renaming a pair of files leaves the old name inside.
    written = (root.findtext("filename") or "").strip() or stem(path)
    found = tree.find_image(stem(path), path, labels.split) or tree.find_image(written, path, labels.split)
    image = labels.add_image(found, written, path, (number(root, "size/width", "0"), number(root, "size/height", "0")))
    for item in root.iterfind("object"):
        name, corners = (item.findtext("name") or "").strip(), item.find("bndbox")
        if not name or corners is None:
            raise DataError(f"{path}: an <object> has no <{'bndbox' if name else 'name'}>")
        crowd, difficult = ((item.findtext(t) or "").strip().lower() in ("1", "true") for t in ("iscrowd", "difficult"))
        kind = CROWD if crowd else DIFFICULT if difficult else ORDINARY
        labels.add_box(image, labels.add_class(name), tuple(number(corners, tag) for tag in CORNERS), kind)


def _report_unlabelled(tree: Tree, labelled: set[str]) -> None:
    for folder in sorted({os.path.dirname(path) for path in labelled} & tree.folders.keys()):
        for path in (os.path.join(folder, name) for name in tree.folders[folder]):
            if is_image(path) and path not in labelled:
                tree.problems.append(Problem("unlabelled image", path, "left out: it has no XML file"))


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    def add(parent: Element, **children: object) -> None:
        for tag, value in children.items():
            SubElement(parent, tag).text = str(value)

    for name, split in dataset.splits.items():
        for index, file in enumerate(map(Path, images[name])):
            root, rows = Element("annotation"), split.rows(index)
            add(root, filename=file.name)
            add(SubElement(root, "size"), width=split.sizes[index, 0], height=split.sizes[index, 1], depth=3)
            for box, label, kind in zip(split.boxes[rows], split.labels[rows], split.kinds[rows]):
                item = SubElement(root, "object")
                add(item, name=dataset.classes[label], difficult=int(kind != ORDINARY))
                if kind == CROWD:
                    add(item, iscrowd=1)
                add(SubElement(item, "bndbox"), **{tag: f"{round(v, 4):.10g}" for tag, v in zip(CORNERS, box)})
            indent(root)
            path = out.joinpath("annotations", *file.with_suffix(".xml").parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tostring(root, encoding="utf-8"))
