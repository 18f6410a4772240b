"""Loading a data set in three steps: discover what is there, settle a layout, and read it."""

import os
from pathlib import Path

from varifocal.data import joining, lists, rivals
from varifocal.data.account import Account, unsettled
from varifocal.data.cleaning import clean
from varifocal.data.discovery import discover
from varifocal.data.formats import READERS
from varifocal.data.labels import Labels
from varifocal.data.layout import Layout, Part, is_layout_file, read_layout
from varifocal.data.leftovers import TEST_UNREAD, account_for_the_rest
from varifocal.data.merging import merge
from varifocal.data.reading import TITLES, Reading
from varifocal.data.settling import NoLabelsError, formats_present, nothing_found, settle
from varifocal.data.tree import Tree
from varifocal.records import CROWD, FORMAT_NAMES, DataError, DataPath, DataPaths, Dataset, Problem, Split


def load_dataset(
    path: DataPaths, *, format: str | None = None, with_test: bool = True, for_results: bool = False
) -> Dataset:
    """Read a folder, an annotation file or a layout file. Several are merged by class name.

    `format` names the labels to read, where there are several kinds. `for_results` is for scoring a results file:
    images need not exist, and COCO boxes stay as written.
    """
    loaders = [Loader(each, format) for each in as_list(path)]
    datasets = [loader.load(with_test=with_test, for_results=for_results) for loader in loaders]
    if len(datasets) == 1:
        return datasets[0]
    numbered = [str(loader.tree.root) for loader in loaders if loader.has_numbered_classes]
    if len(numbered) > 1:
        raise unsettled(f"{' and '.join(numbered)} have class numbers, but no names to merge by", "`classes` for each")
    merged = merge(datasets)
    if merged.has_splits and not with_test:
        merged.splits.pop("test", None)
    return merged


def as_list(paths: DataPaths) -> list[DataPath]:
    if isinstance(paths, str | os.PathLike):
        return [paths]
    if not paths:
        raise ValueError("give at least one data set")
    return list(paths)


class Loader:
    """One data set. After `load`, even if that failed, `layout` holds as much as could be settled."""

    def __init__(self, path: DataPath, format: str | None = None) -> None:
        if format not in (None, *FORMAT_NAMES):
            raise ValueError(f"there is no format named {format!r}; choose from {', '.join(FORMAT_NAMES)}")
        self.format = format
        self.is_stated = is_layout_file(path)
        self.layout = read_layout(path) if self.is_stated else None
        self.has_numbered_classes = False
        self.tree = Tree(self.layout.root if self.layout else path)
        if self.layout:
            if format not in (None, self.layout.format):
                raise ValueError(f"{path} gives the format {self.layout.format}, not {format}")
            for part in self.layout.parts:
                for folder in filter(None, (part.labels, part.images)):
                    self.tree.include(folder)
        self.kinds = discover(self.tree)

    def load(self, *, with_test: bool = True, for_results: bool = False) -> Dataset:
        if self.is_stated and self.layout:
            formats = [self.layout.format]
        else:
            formats = formats_present(self.tree, self.kinds, self.format)
        best = formats[0]
        differences: list[Problem] = []
        if len(formats) > 1:
            formats = [name for name in formats if self._may_have_parts(name)] or formats
            best = formats[0]
        if len(formats) > 1:
            formats, best, differences = self._compare(formats)

        reading, parts = self._read(best, with_test)
        account = reading.account
        account.problems += differences
        for other in formats:
            if other != best:
                account.note(f"read the {TITLES[best]} labels, and not those in {TITLES[other]}")
                files = (path for path, kind in self.kinds.items() if kind == other)
                account.ignore_files(files, f"it holds {TITLES[other]} labels, and the {TITLES[best]} ones are read")
        self.has_numbered_classes = any(labels.is_numbered for labels in parts)
        divided = lists.divide(parts, reading.layout.lists, account)
        account_for_the_rest(reading, parts, is_format_given=self.format is not None)
        return _assemble(reading, divided, with_test=with_test, for_results=for_results)

    def _may_have_parts(self, format: str) -> bool:
        """A stray file may look like labels, which is no reason to read the real ones twice."""
        try:
            return bool(settle(self.tree, self.kinds, format, Account(self.tree.shown)).parts)
        except DataError:
            return True

    def _compare(self, formats: list[str]) -> tuple[list[str], str, list[Problem]]:
        """The formats that were compared, the one to read, and where the others differ from it."""
        datasets = []
        for name in formats:
            try:
                reading, parts = self._read(name, with_test=True)
                datasets.append(_assemble(reading, lists.divide(parts, reading.layout.lists, reading.account)))
            except NoLabelsError:
                continue
            except DataError:
                # The preferred format has to be sound. A later one's files are judged with the other leftovers.
                if not datasets:
                    return formats, name, []
        if not datasets:
            return formats, formats[0], []
        # If they disagree, this is the layout to write.
        self.layout = settle(self.tree, self.kinds, datasets[0].format, Account(self.tree.shown))
        best, differences = rivals.choose(datasets)
        return [dataset.format for dataset in datasets], best.format, differences

    def _read(self, format: str, with_test: bool) -> tuple[Reading, list[Labels]]:
        account = Account(self.tree.shown, is_stated=self.is_stated)
        if not self.is_stated or self.layout is None:
            self.layout = settle(self.tree, self.kinds, format, account)
        reading = Reading(self.tree, self.kinds, self.layout, account, _parts_to_read(self.layout, with_test))
        parts = [labels for labels in READERS[format](reading) if labels.paths]
        if not parts:
            remarks = [problem.message for problem in account.problems[:2]] + account.notes[:2]
            raise nothing_found(self.tree, self.kinds, remarks)
        return reading, parts


def _assemble(reading: Reading, parts: list[Labels], *, with_test: bool = True, for_results: bool = False) -> Dataset:
    tree = reading.tree
    account = reading.account
    format = reading.layout.format
    if not parts:
        raise DataError(f"{tree.root}: the lists of the splits name none of the labelled images")
    joining.unify_numbers(parts)
    was_chosen = bool(tree.lone) or (account.is_stated and not reading.skips_test)
    by_split, has_splits = joining.by_split(tree, parts, was_chosen=was_chosen)
    if has_splits and not with_test:
        for labels in by_split.pop("test", []):
            account.count("image", labels.paths[0], TEST_UNREAD, len(labels.paths), used=False)
    classes = joining.class_list(by_split)
    has_pictures = any(any(labels.found) for labels in parts)
    if not has_pictures and not for_results:
        count = sum(len(labels.paths) for labels in parts)
        message = f"none of its images was found, such as {parts[0].paths[0]}"
        account.problems.append(Problem("missing image", parts[0].sources[0], message, count))

    splits = {}
    for name, members in by_split.items():
        split = clean(
            joining.join(members, classes, account),
            account,
            needs_pictures=has_pictures and not for_results,
            as_written=for_results and format == "coco",
        )
        if len(split):
            splits[name] = split
            account.count("image", split.paths[0], f"in {name}" if has_splits else "labelled", len(split), used=True)
    account.problems += _nothing_to_learn(splits, parts[0].sources[0])
    return Dataset(
        Path(tree.root), format, classes, splits, has_splits, account.problems, account.notes, account.entries()
    )


def _parts_to_read(layout: Layout, with_test: bool) -> list[Part]:
    """Unless training has labels of its own, the test split is needed to keep its images out of the rest."""
    named = {part.split for part in layout.parts}
    if with_test or "train" not in named or not named.isdisjoint({None, "trainval"}):
        return layout.parts
    return [part for part in layout.parts if part.split != "test"]


def _nothing_to_learn(splits: dict[str, Split], source: str) -> list[Problem]:
    if not splits or any((split.kinds != CROWD).any() for split in splits.values()):
        return []
    cause = "no image has a box"
    if any(len(split.boxes) for split in splits.values()):
        cause = "every box is marked as a crowd (iscrowd)"
    return [Problem("nothing to learn", source, f"{cause}, so there is nothing to learn")]
