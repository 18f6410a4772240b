"""What a YOLO data set's own files say about it: its class names, and which images make up each split."""

import os
from pathlib import Path
from typing import Any

import yaml

from varifocal.data.images import is_image
from varifocal.data.names import key, listed, split_named, stem
from varifocal.data.tree import Tree, read_text
from varifocal.records import DataError, Problem

NAME_FILES = *(f"{os.sep}{name}.txt" for name in ("classes", "labels", "names")), ".names", ".labels"


def lines_of(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def settings_file(tree: Tree) -> tuple[str, dict[str, Any]] | None:
    """The `data.yaml`, whatever its name, or Darknet's `obj.data`."""
    found = {}
    for path in tree.annotation_files(".yaml", ".yml"):
        if b"names" not in Path(path).read_bytes().replace(b"\0", b""):
            continue
        try:  # BaseLoader keeps a class called "no" or "007" as text
            found[path] = yaml.load(read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise DataError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
    found = {path: each for path, each in found.items() if isinstance(each, dict) and "names" in each}
    for path in [] if found else tree.annotation_files(".data"):
        pairs = [line.split("=", 1) for line in lines_of(path) if "=" in line]
        found[path] = {name.strip(): value.strip() for name, value in pairs if name.strip() != "names"}
    usual = [path for path in found if key(stem(path)) in ("data", "dataset", "obj")] or list(found)
    nearest = [path for path in usual if path.count(os.sep) == min(other.count(os.sep) for other in usual)]
    if len(nearest) > 1:
        raise DataError(f"{listed(nearest)} each describe a data set; give the path of the one to use")
    return (nearest[0], found[nearest[0]]) if nearest else None


def declared_names(path: str, settings: dict[str, Any]) -> dict[int, str]:
    names = settings["names"]
    names = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(i.isdecimal() and isinstance(n, str) for i, n in names.items()):
        raise DataError(f"{path}: names must be a list, or a map from class numbers to names")
    return dict(sorted((int(index), name or index) for index, name in names.items()))


def nearest_names(name_files: list[str], folder: str) -> dict[int, str] | None:
    """Each split may have its own `classes.txt`, in its own order."""

    def closeness(path: str) -> tuple[int, int]:
        return len(os.path.commonpath([path, folder])), -path.count(os.sep)

    return dict(enumerate(lines_of(max(name_files, key=closeness)))) if name_files else None


def declared_images(tree: Tree, settings: tuple[str, dict[str, Any]] | None) -> dict[str, list[str]]:
    """The images of each split that the settings or Darknet's lists name. One that is missing is reported."""
    splits: dict[str, list[str]] = {}
    path, entries = settings or ("", {})
    used = set()
    for name, value in entries.items():
        split = split_named(name, alone=True)
        if split is None or (split == "test" and not tree.with_test and "train" in entries):
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str) or entry in ("", "null", "~", "None"):
                continue
            if target := _locate(os.path.dirname(path), str(entries.get("path", "")), entry):
                used.add(target)
                splits.setdefault(split, []).extend(_images_in(tree, target, split))
            elif split not in set(map(tree.split_of, tree.folders)):
                tree.problems.append(Problem("missing folder", path, f"{name}: {entry} was not found"))
    for file in sorted(set(tree.annotation_files(".txt")) - used):
        split = split_named(stem(file), alone=True) or ("train" if tree.lone else None)
        if split and split not in splits and any(map(is_image, lines_of(file)[:1])):
            splits[split] = _images_in(tree, file, split)
    return splits


def _locate(home: str, base: str, entry: str) -> str | None:
    """Where an entry points. Paths are often right only on the machine, or in the folder, that wrote them."""
    base, entry = base.replace("\\", "/"), entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # A tail that has lost the split's name could be any split's.
    tails = [tail for tail in tails if split_named(tail) == split_named(tails[0])]
    options = [*tails[:1], os.path.join(base, entry), os.path.join("..", base, entry) if base else entry, *tails]
    if base and not base.startswith(("/", "..")):
        options.insert(0, os.path.join(base, entry))
    return next(filter(os.path.exists, (os.path.normpath(os.path.join(home, option)) for option in options)), None)


def _images_in(tree: Tree, target: str, split: str) -> list[str]:
    if os.path.isdir(target):
        tree.include(target)
        below = [folder for folder in tree.folders if (folder + os.sep).startswith(target + os.sep)]
        return [os.path.join(folder, name) for folder in below for name in tree.folders[folder] if is_image(name)]
    images = []
    for line in lines_of(target):
        if found := tree.find_image(line, target, split):
            images.append(found)
        else:
            tree.problems.append(Problem("missing image", line, f"left out: {target} lists it, but it was not found"))
    return images
