"""What every format's reader is given."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from varifocal.data.account import Account
from varifocal.data.images import is_image
from varifocal.data.labels import Labels, images_by_split
from varifocal.data.layout import Layout, Part
from varifocal.data.lookup import Asker
from varifocal.data.names import key, stem
from varifocal.data.tree import Tree
from varifocal.records import DataError, Problem

TITLES = {
    "coco": "COCO",
    "voc": "Pascal VOC",
    "yolo": "YOLO",
    "csv": "CSV",
    "labelme": "labelme",
    "cvat": "CVAT",
    "label-studio": "Label Studio",
    "jsonl": "Hugging Face",
}


@dataclass
class Reading:
    tree: Tree
    kinds: dict[str, str]  # of the files that were discovered
    layout: Layout
    account: Account
    parts: list[Part]  # those of the layout's that are wanted

    @property
    def skips_test(self) -> bool:
        return len(self.parts) < len(self.layout.parts)

    def each_part(self, read: Callable[[Reading, Part], list[Labels]]) -> list[Labels]:
        """An error waits for the other parts, so that a layout written then has all that can be told of them."""
        results = []
        errors = []
        for part in self.parts:
            try:
                found = [labels.pack() for labels in read(self, part)]
            except DataError as error:
                errors.append(error)
                continue
            results += found
            if part.names and not any(labels.paths for labels in found):
                self.account.note(f"{self.tree.shown(part.names)} gives no image for {part.split or 'training'}")
            if self.layout.format != "yolo":  # whose reader starts from the images and the class names
                part.images = part.images or _common_folder(found)
                for labels in found:
                    labels.rename_classes(part.classes or {})
        if errors:
            raise errors[0]
        return results

    def use(self, paths: Iterable[str], part: Part) -> None:
        reason = f"{TITLES[self.layout.format]} labels"
        self.account.use_files(paths, f"{reason} for {part.split}" if part.split else reason)

    def ignore_shape(self, path: str, form: str) -> None:
        self.account.count("shape", path, f"{form} gives no box", used=False)
        self.account.note(f"shapes of the kind {form} give no box, and are left out")

    def file_of(self, part: Part) -> str:
        """The label file of a part, in a format with one file for many images."""
        if not part.labels or not os.path.isfile(part.labels):
            raise DataError(f"{part.labels}: {TITLES[self.layout.format]} labels are a file, not a folder")
        self.use([part.labels], part)
        return part.labels

    def files_of(self, part: Part, suffix: str) -> list[str]:
        """Where each image has a file: those in the part's folder, or below it if it holds none itself."""
        assert part.labels
        if os.path.isfile(part.labels):
            return [part.labels]

        def files_in(folder: str) -> list[str]:
            prefix = os.path.join(folder, "")
            return [prefix + name for name in self.tree.folders.get(folder, ()) if name.lower().endswith(suffix)]

        if not part.names and (files := files_in(part.labels)):
            return files
        return [path for folder in self.tree.folders_at(part.labels) for path in files_in(folder)]

    def find_images(self, labels: Labels, part: Part, splits: Sequence[str | None] | None = None) -> None:
        """Look for the images of one file, whose `paths` are still as written. `splits` may give each one's."""
        for split, images in images_by_split(splits or [labels.split] * len(labels.paths)).items():
            names = [labels.paths[image] for image in images]
            paths = self.tree.lookup.find_all(names, Asker(part.labels or "", split, part.images))
            for image, path in zip(images, paths):
                if path:
                    labels.paths[image] = path
                    labels.found[image] = True

    def image_for(self, path: str, written: str, part: Part, stems: Collection[str]) -> str | None:
        """The image of a file that labels just one. `stems` has the keys of the names of the part's files."""
        asker = Asker(path, part.split, part.images)
        own = stem(path)
        name = written.replace("\\", "/").rpartition("/")[2]
        # Renaming a pair of files leaves the old name inside, so that counts only for its suffix, or as a last resort.
        if is_image(name) and stem(name) == own:
            return self.tree.lookup.find(name, asker)
        if found := self.tree.lookup.find(own, asker):
            return found
        if key(stem(name)) != key(own) and key(stem(name)) in stems:
            return None
        return self.tree.lookup.find(written, asker)

    def report_unlabelled(self, parts: list[Labels], lack: str) -> None:
        """The images that lie among labelled ones, but have no file of their own."""
        if self.tree.lone:
            return
        labelled = {path for labels in parts for path in labels.paths}
        unread = self.kinds.keys() - {source for labels in parts for source in labels.sources}
        unread_stems = {key(stem(path)) for path in unread if self.kinds[path] == self.layout.format}
        for folder in sorted({path.rpartition(os.sep)[0] for path in labelled}):
            for path in self.tree.images_in(folder):
                if path not in labelled and key(stem(path)) not in unread_stems:
                    self.account.problems.append(Problem("unlabelled image", path, f"left out: it has no {lack}"))


def _common_folder(parts: list[Labels]) -> str | None:
    folders = {path.rpartition(os.sep)[0] for each in parts for path, found in zip(each.paths, each.found) if found}
    try:
        return os.path.commonpath(list(folders))
    except ValueError:  # there are none, or they are on several drives
        return None
