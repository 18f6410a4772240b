"""What a YOLO data set's own files say about it: its class names, its splits, and where each image's labels are."""

import os
import re
from pathlib import Path
from typing import Any

from varifocal.data.account import Account
from varifocal.data.images import is_image
from varifocal.data.layout import MARK, Part
from varifocal.data.lookup import Asker
from varifocal.data.names import is_within, key, listed, split_named, stem
from varifocal.data.text import read_lines, read_names, read_text, read_yaml
from varifocal.data.tree import Tree
from varifocal.records import DataError, Problem

_IMAGE_FOLDERS = "images", "jpegimages", "image", "img", "imgs"
_LABEL_FOLDERS = "labels", "Labels", "label", "annotations", "Annotations"
_NAME_FILES = "classes", "labels", "names"
_OTHER_NAME_FILES = re.compile(r"(predefined|obj|yolo|my)?[ _-]?(class(es)?|labels?)[ _-]?(names?|list|map)?")
_NUMBERED_NAME = re.compile(r"(\d+)[\s:,]+(.+)")


def is_described(tree: Tree) -> bool:
    """Whether a file speaks of YOLO data, even if no label file was seen."""
    if tree.lone and tree.lone.lower().endswith(".txt"):
        return any(map(is_image, read_names(tree.lone)[:1]))
    return bool(_yaml_files(tree)) or bool(tree.lone and tree.lone.lower().endswith(".data"))


def _candidates(tree: Tree, *suffixes: str) -> list[str]:
    if tree.lone:
        return [tree.lone] if tree.lone.lower().endswith(suffixes) else []
    return tree.files(*suffixes)


def _yaml_files(tree: Tree) -> list[str]:
    texts = {path: Path(path).read_bytes().replace(b"\0", b"") for path in _candidates(tree, ".yaml", ".yml")}
    return [path for path, text in texts.items() if b"names" in text and MARK.encode() not in text]


def settle(tree: Tree, kinds: dict[str, str], account: Account) -> list[Part]:
    """The splits that are declared, and then any other folder of images that has labels."""
    path, settings = _settings_file(tree)
    parts = _declared_parts(tree, path, settings, account)
    if path:
        account.use_files([path], "the classes and the splits")
    if path or not tree.lone:
        parts += _other_folders(tree, parts, account)
    parts = parts or _only_pair(tree, kinds)
    classes = _declared_names(path, settings["names"]) if "names" in settings else None
    if classes:
        _check_same_order(tree, path, classes)
    for part in parts:
        part.classes = classes
        if "kpt_shape" in settings:
            part.box = "cxcywh"
    return parts


def _settings_file(tree: Tree) -> tuple[str, dict[str, Any]]:
    """The `data.yaml`, whatever its name, or Darknet's `obj.data`."""
    found = {path: read_yaml(path) for path in _yaml_files(tree)}
    found = {path: each for path, each in found.items() if isinstance(each, dict) and "names" in each}
    for path in [] if found else _candidates(tree, ".data"):
        pairs = [line.split("=", 1) for line in read_lines(path) if "=" in line]
        found[path] = {name.strip(): value.strip() for name, value in pairs if name.strip() != "names"}
    if not found:
        return "", {}
    usual = [path for path in found if key(stem(path)) in ("data", "dataset", "obj")] or list(found)
    least_depth = min(path.count(os.sep) for path in usual)
    nearest = [path for path in usual if path.count(os.sep) == least_depth]
    if len(nearest) > 1:
        raise DataError(f"{listed(nearest)} each describe a data set; give the paths of those to use")
    return nearest[0], found[nearest[0]]


def _declared_names(path: str, names: Any) -> dict[str, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(i.isdecimal() and isinstance(name, str) for i, name in names.items()):
        raise DataError(f"{path}: names must be a list, or a map from class numbers to names")
    return {index: names[index] or index for index in sorted(names, key=int)}


def _check_same_order(tree: Tree, path: str, classes: dict[str, str]) -> None:
    """The labelling tool writes `classes.txt`, and a person may then type the names in another order."""
    for file in name_files(tree):
        if tree.lone or key(stem(file)) != "classes":
            continue
        names = names_by_line(file)
        if any(name in classes.values() and classes.get(number, name) != name for number, name in names.items()):
            way_on = "mend the wrong one, or give the first as DATA"
            raise DataError(f"{path} and {file} list the classes in different orders; {way_on}")


def name_files(tree: Tree) -> list[str]:
    files = tree.files(
        ".names", ".labels", *(f"{end}.txt" for end in ("classes", "labels", "names", "name", "list", "map"))
    )
    usual = [path for path in files if not path.lower().endswith(".txt") or key(stem(path)) in _NAME_FILES]
    return usual or [path for path in files if _OTHER_NAME_FILES.fullmatch(key(stem(path)))]


def nearest_name_file(files: list[str], folder: str) -> str | None:
    """Each split may have its own `classes.txt`, in its own order."""

    def closeness(path: str) -> tuple[int, int]:
        return len(os.path.commonpath([path, folder])), -path.count(os.sep)

    return max(files, key=closeness, default=None)


def names_by_line(path: str) -> dict[str, str]:
    """A blank line keeps its number, as it does for the tools that write labels."""
    names = {str(number): line.strip() for number, line in enumerate(read_text(path).split("\n")) if line.strip()}
    numbered = [
        match for number, line in names.items() if (match := _NUMBERED_NAME.fullmatch(line)) and match[1] == number
    ]
    if len(numbered) == len(names):
        return {match[1]: match[2] for match in numbered}
    return names


def _declared_parts(tree: Tree, path: str, settings: dict[str, Any], account: Account) -> list[Part]:
    """What the settings or Darknet's lists name."""
    parts = []
    base = settings.get("path")
    for name, value in settings.items():
        split = split_named(name, alone=True)
        for entry in (value if isinstance(value, list) else [value]) if split else ():
            if not isinstance(entry, str) or entry in ("", "null", "~", "None"):
                continue
            target = _locate(os.path.dirname(path), base if isinstance(base, str) else "", entry)
            if target is None:
                if split not in set(map(tree.split_of, tree.folders)):
                    account.problems.append(Problem("missing folder", path, f"{name}: {entry} was not found"))
            elif os.path.isdir(target) or is_image(target):
                tree.include(target)
                parts.append(Part(split, images=target))
            else:
                parts.append(Part(split, names=target))

    for file in sorted(set(_candidates(tree, ".txt")) - {part.names for part in parts}):
        split = split_named(stem(file), alone=True) or ("train" if tree.lone else None)
        if split and all(part.split != split for part in parts) and any(map(is_image, read_names(file)[:1])):
            parts.append(Part(split, names=file))
    return parts


def _locate(home: str, base: str, entry: str) -> str | None:
    """Where an entry points. Paths are often right only on the machine, or in the folder, that wrote them."""
    base = base.replace("\\", "/")
    entry = entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # A tail that has lost the split's name could be any split's.
    tails = [tail for tail in tails if split_named(tail) == split_named(tails[0])]
    options = [*tails[:1], os.path.join(base, entry), os.path.join("..", base, entry) if base else entry, *tails]
    if base and not base.startswith(("/", "..")):
        options.insert(0, os.path.join(base, entry))
    return next(filter(os.path.exists, (os.path.normpath(os.path.join(home, option)) for option in options)), None)


def _other_folders(tree: Tree, declared: list[Part], account: Account) -> list[Part]:
    placed = {image for part in declared for _, image in images_of(tree, part)}
    declared_splits = {part.split for part in declared}
    parts = []
    for folder in tree.folders_at(tree.root):
        images = tree.images_in(folder)
        if placed.issuperset(images):
            continue
        split = tree.split_of(folder)
        if labels := label_folder(tree, folder):
            is_spoken_for = split in declared_splits or not placed.isdisjoint(images)
            parts.append(Part(None if is_spoken_for else split, labels, folder))
        elif split:
            account.note(f"not read, as its images have no labels: {tree.shown(folder)}")
    return parts


def _only_pair(tree: Tree, kinds: dict[str, str]) -> list[Part]:
    """One folder of images and one of labels belong together, whatever their names."""
    labels = list({os.path.dirname(path) for path, kind in kinds.items() if kind == "yolo"})
    images = [folder for folder in tree.folders if tree.images_in(folder)]
    if len(labels) == len(images) == 1 and label_files(tree, images[0], labels[0]):
        return [Part(tree.split_of(images[0]), labels[0], images[0])]
    return []


def images_of(tree: Tree, part: Part) -> list[tuple[str, str | None]]:
    """Each image of a part, as written and as found."""
    if part.names:
        names = read_names(part.names)
        return list(zip(names, tree.lookup.find_all(names, Asker(part.names, part.split, part.images))))
    root = part.images or part.labels or ""
    if os.path.isfile(root):
        return [(root, root)]
    images = tree.images_in(root) if part.labels else []
    images = images or [image for folder in tree.folders_at(root) for image in tree.images_in(folder)]
    return list(zip(images, images))


def label_folder(tree: Tree, folder: str, part: Part | None = None) -> str | None:
    """The folder that holds the labels for a folder of images: the part's, or else by YOLO's customs."""
    if part and part.labels:
        below = os.path.relpath(folder, part.images) if part.images and is_within(folder, part.images) else "."
        options = [os.path.normpath(os.path.join(part.labels, below)), part.labels]
        return next((option for option in options if label_files(tree, folder, option)), part.labels)
    names = folder.split(os.sep)
    places = [place for place in reversed(range(len(names))) if key(names[place]) in _IMAGE_FOLDERS]
    mirrors = [os.sep.join([*names[:place], name, *names[place + 1 :]]) for place in places for name in _LABEL_FOLDERS]
    beside = os.path.join(os.path.dirname(folder), "labels")
    options = [*mirrors, folder, os.path.join(folder, "labels"), os.path.join(beside, names[-1]), beside]
    options += [os.sep.join([*names[:place], "labels"]) for place in places[:1]]  # one folder for all the splits
    with_labels = (option for option in options if label_files(tree, folder, option))
    return next(with_labels, None) or next(filter(os.path.isdir, mirrors), None)


def label_files(tree: Tree, folder: str, labels: str) -> dict[str, str]:
    """The label file in `labels` of each image in `folder` that has one."""
    files = [name for name in _listing(tree, labels) if name.lower().endswith(".txt")]
    if not files:
        return {}
    images = [name for name in _listing(tree, folder) if is_image(name)]
    exact = {name[: -len(".txt")]: name for name in files}
    stems = {name: name.rpartition(".")[0] for name in images}
    # `a.txt` is `A.jpg`'s only if there is no `a.jpg`.
    loose = {key(name): exact[name] for name in exact.keys() - stems.values()}
    pairs = {}
    for image, name in stems.items():
        if file := exact.get(image) or exact.get(name) or loose.get(key(name)) or loose.get(key(image)):
            pairs[f"{folder}{os.sep}{image}"] = f"{labels}{os.sep}{file}"
    return pairs


def _listing(tree: Tree, folder: str) -> list[str]:
    if folder in tree.folders:
        return tree.folders[folder]
    if folder in tree.predicted or os.path.dirname(folder) in tree.predicted:
        return []
    return [name for name in next(os.walk(folder), ("", [], []))[2] if not name.startswith(".")]
