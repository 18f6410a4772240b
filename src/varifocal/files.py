"""Writing files without losing any: not to a crash, a full disk or a clash of names."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


class UniqueStems:
    """Gives files of the same name different stems, even for a file system that ignores case."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def of(self, path: str) -> str:
        stem = Path(path.replace("\\", "/")).stem
        self._uses[stem.casefold()] += 1
        uses = self._uses[stem.casefold()]
        return stem if uses == 1 else self.of(f"{stem}-{uses}.image")
