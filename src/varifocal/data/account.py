"""What became of everything that was found in a data set."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from varifocal.records import DataError, Entry, Problem

FILES_NAMED = 6  # more files than this with one fate share a line
ANGLE = "the box's angle"
FLAG_MEANINGS = {"iscrowd": "marks a crowd", "difficult": "marks a difficult box"}
LAYOUT_FILE = "a layout file, which `varifocal check DATA --write-layout FILE` writes"


def unsettled(message: str, setting: str) -> DataError:
    """The error for labels that can be read in two ways. `setting` is the line of a layout file that decides."""
    return DataError(f"{message}; state {setting} in {LAYOUT_FILE}")


class Account:
    """`is_stated` tells that the user has given the layout, and so has answered our doubts about it."""

    def __init__(self, shown: Callable[[str], str], *, is_stated: bool = False) -> None:
        self.shown = shown
        self.is_stated = is_stated
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.files: dict[str, tuple[bool, str]] = {}  # whether each label file was used, and the reason
        self._counts: dict[tuple[str, bool, str], Entry] = {}
        self._fields: dict[tuple[str, str], Entry] = {}

    def use_files(self, paths: Iterable[str], reason: str) -> None:
        self.files.update(dict.fromkeys(paths, (True, reason)))

    def ignore_files(self, paths: Iterable[str], reason: str) -> None:
        """Of files that have no fate yet."""
        for path in paths:
            self.files.setdefault(path, (False, reason))

    def count(self, what: str, path: str, reason: str, number: int = 1, *, used: bool) -> None:
        """Images, shapes or videos. `path` shows where the first of them is."""
        if number:
            first = self._counts.get((what, used, reason)) or Entry(what, self.shown(path), 0, used, reason)
            self._counts[what, used, reason] = first._replace(number=first.number + number)

    def ignore_all(self, what: str, paths: list[str], reason: str) -> None:
        if paths:
            self.count(what, paths[0], reason, len(paths), used=False)

    def field(self, what: str, name: str, reason: str, *, used: bool) -> None:
        """A column or an attribute, however many files have it."""
        if used or (what, name) not in self._fields:
            self._fields[what, name] = Entry(what, name, 1, used, reason)

    def attributes(self, names: Iterable[str], meanings: dict[str, str]) -> None:
        """The attributes that objects have besides their class and shape. Those in `meanings` were used."""
        for name in sorted(names):
            reason = meanings.get(name, "it is neither the box nor the class")
            self.field("attribute", name, reason, used=name in meanings)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def doubt(self, message: str, way_on: str) -> None:
        """Stop, unless the layout was stated. `way_on` ends with what to do in a layout file."""
        if not self.is_stated:
            raise DataError(f"{message}; {way_on} in {LAYOUT_FILE}")
        self.note(message)

    def entries(self) -> list[Entry]:
        by_fate = defaultdict(list)
        for path, fate in self.files.items():
            by_fate[fate].append(path)
        files = []
        for (used, reason), paths in by_fate.items():
            if len(paths) > FILES_NAMED:
                files.append(Entry("label file", self.shown(paths[0]), len(paths), used, reason))
            else:
                files += [Entry("label file", self.shown(path), 1, used, reason) for path in paths]
        entries = [*files, *self._counts.values(), *self._fields.values()]
        return sorted(entries, key=lambda entry: not entry.used)
