"""Writing files without losing any: not to a crash, a signal, a second run or a clash of names.

Each command keeps a hidden record, beside its outputs, of what it wrote there and each file's checksum. It may
replace a file only if that record shows the file to be its own, and unchanged.

- `save` writes files that the user named, such as an export or a report.
- `output_folder` replaces all the outputs of a command's earlier run, and keeps a stopped run's work as partial.
- `new_folder` fills a folder that was empty, wholly or not at all.
- `write` replaces a file without asking, for a folder that the caller already holds, such as a training run's.
"""

import hashlib
import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from varifocal.console import say
from varifocal.signals import exiting_on_signals, signals_deferred

PREFIX = ".varifocal-"  # of the records, the locks and the staging folders

type Checksums = dict[str, str]  # by path within the folder, with forward slashes


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f"{PREFIX}{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


def check_replaceable(paths: Iterable[Path], command: str) -> None:
    """Raise `FileExistsError` where `save` would. Call it before long work."""
    for path in paths:
        _check_own(path.parent, path.name, _read_record(path.parent, command), command)


def save(contents: Mapping[Path, bytes], command: str) -> None:
    """Write files of one folder, or none of them if any would replace what is not `command`'s own unchanged output."""
    (folder,) = {path.parent for path in contents}
    with _staging(folder, command, wait=True) as staging:
        for path, data in contents.items():
            try:
                write(staging / path.name, data)
            except OSError as error:
                error.filename = str(path)
                raise
        check_replaceable(contents, command)
        record = _read_record(folder, command)
        with signals_deferred():
            for path, data in contents.items():
                (staging / path.name).replace(path)
                record[path.name] = hashlib.sha256(data).hexdigest()
            _write_record(folder, command, record)


@contextmanager
def new_folder(folder: Path, command: str) -> Iterator[Path]:
    """A staging folder, whose contents move to the new or empty `folder` if the block ends well."""
    check_empty(folder)
    with _staging(folder, command) as staging:
        check_empty(folder)  # another run may have finished before we had the lock
        yield staging
        with signals_deferred():
            check_empty(folder)
            for entry in list(staging.iterdir()):
                entry.rename(folder / entry.name)


def check_empty(folder: Path) -> None:
    """Raise `FileExistsError` unless `folder` is new or empty. What a killed run left hidden there does not count."""
    if not folder.exists():
        return
    if not folder.is_dir() or any(not name.startswith(PREFIX) for name in os.listdir(folder)):
        raise FileExistsError(f"{folder} already holds something; choose a new or empty folder")


@contextmanager
def output_folder(folder: Path, command: str, names: Iterable[str], inputs: Iterable[str] = ()) -> Iterator[Path]:
    """A staging folder for one run's outputs: the files and folders `names`, made from the files `inputs`.

    If the block ends well, they take the place of all that `command` wrote in `folder` before. If it fails or is
    stopped, the earlier outputs stay, and the new ones get `.partial` in their names. If it wrote nothing, nothing
    changes. What may not be replaced is refused before the block starts.
    """
    names = list(names)
    with _staging(folder, command) as staging:
        record = _read_record(folder, command)
        _check_tree(folder, [*record, *names, *map(partial_name, names)], record, command)
        _check_not_inputs(folder, record, inputs)
        try:
            yield staging
            # Somebody may have corrected a file while we ran.
            _check_tree(folder, [*record, *os.listdir(staging)], record, command)
        except BaseException:
            with suppress(OSError):  # the first error is the one to report
                _keep_partial(staging, folder, record, command)
            raise
        if _files_below(staging):
            _publish(staging, folder, record, list(record), command)


def partial_name(name: str) -> str:
    """`detections.json` becomes `detections.partial.json`, and `images` becomes `images.partial`."""
    stem, suffix = os.path.splitext(name)
    return f"{stem}.partial{suffix}"


def outputs_of(command: str, folder: str | os.PathLike[str]) -> set[str]:
    """The names of the files and folders, directly in `folder`, that `command` wrote."""
    return {name.partition("/")[0] for name in _read_record(Path(folder), command)}


def _keep_partial(staging: Path, folder: Path, record: Checksums, command: str) -> None:
    with signals_deferred():
        names = sorted({name.partition("/")[0] for name in _files_below(staging)})
        if not names:
            return
        earlier = [name for name in record if ".partial" in name.partition("/")[0]]
        _check_tree(folder, [*earlier, *map(partial_name, names)], record, command)
        for name in names:
            (staging / name).rename(staging / partial_name(name))
        _publish(staging, folder, record, earlier, command)
        say(f"{command} did not finish. The work so far is in {folder}: {', '.join(map(partial_name, names))}")


def _publish(staging: Path, folder: Path, record: Checksums, replaced: list[str], command: str) -> None:
    """Delete the files `replaced`, and move the staged ones in. The record is written first, to survive a crash."""
    with signals_deferred():
        staged = {name: checksum(staging / name) for name in _files_below(staging)}
        kept = {name: record[name] for name in record.keys() - set(replaced)}
        _write_record(folder, command, kept | staged)
        for name in replaced:
            (folder / name).unlink(missing_ok=True)
        emptied = {parent for name in replaced for parent in Path(name).parents[:-1]}
        for parent in sorted(emptied, reverse=True):
            with suppress(OSError):  # it holds something else
                (folder / parent).rmdir()
        for name in staged:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging / name, folder / name)


def _check_tree(folder: Path, names: Iterable[str], record: Checksums, command: str) -> None:
    """Each of `names` is absent, or our own unchanged file, or a folder of those."""
    files = set()
    for name in names:
        if (folder / name).is_dir():
            below = _files_below(folder / name)
            # File managers leave hidden files in folders that were only looked at.
            files |= {f"{name}/{each}" for each in below if not Path(each).name.startswith(".")}
        else:
            files.add(name)
    for name in sorted(files):
        _check_own(folder, name, record, command)


def _check_own(folder: Path, name: str, record: Checksums, command: str) -> None:
    path = folder / name
    if not os.path.lexists(path):
        return
    if name not in record:
        raise FileExistsError(f"{path} exists and was not written by {command}; move it, or write somewhere else")
    if not path.is_file() or checksum(path) != record[name]:
        raise FileExistsError(f"{path} has been changed since {command} wrote it; move it, or write somewhere else")


def _check_not_inputs(folder: Path, record: Checksums, inputs: Iterable[str]) -> None:
    if not record:
        return
    earlier = {os.path.realpath(folder / name) for name in record}
    for path in inputs:
        if os.path.realpath(path) in earlier:
            raise FileExistsError(f"{path} is one of the sources, and would be replaced; write somewhere else")


def _files_below(folder: Path) -> list[str]:
    return [(parent / name).relative_to(folder).as_posix() for parent, _, names in folder.walk() for name in names]


def checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(folder: Path, command: str) -> Checksums:
    """Without a sound record nothing is ours, which errs on the safe side."""
    try:
        record = dict(json.loads((folder / f"{PREFIX}{command}.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return {}
    # A folder may have come from somebody else, and its record must not lead us out of it.
    return {name: record[name] for name in record if _stays_inside(name)}


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str):
        return False
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _write_record(folder: Path, command: str, record: Checksums) -> None:
    write(folder / f"{PREFIX}{command}.json", json.dumps(record, indent=0, sort_keys=True).encode())


@contextmanager
def _staging(folder: Path, command: str, *, wait: bool = False) -> Iterator[Path]:
    """An empty hidden folder within `folder`, held under a lock that ends with the process."""
    import filelock  # it takes 50 ms, which commands that write nothing should not pay

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f"{PREFIX}{command}.lock")
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise FileExistsError(f"{folder} is in use by another {command}; wait, or write somewhere else") from None
    staging = folder / f"{PREFIX}{command}.partial"
    try:
        with exiting_on_signals():
            shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
            staging.mkdir()
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()


class UniqueStems:
    """Gives files of the same name different stems, even for a file system that ignores case."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def of(self, path: str) -> str:
        stem = Path(path.replace("\\", "/")).stem
        self._uses[stem.casefold()] += 1
        uses = self._uses[stem.casefold()]
        if uses == 1:
            return stem
        return self.of(f"{stem}-{uses}.image")
