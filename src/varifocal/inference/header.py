"""The JSON that says what a model, a checkpoint or an exported file holds."""

from pathlib import Path
from typing import Any

import msgspec

from varifocal.records import DataError

FORMAT_VERSION = 1
KEY = "varifocal"  # in the file's metadata


class _Envelope(msgspec.Struct):
    format_version: int
    kind: str


def encode(kind: str, contents: dict[str, Any]) -> str:
    return msgspec.json.encode({"format_version": FORMAT_VERSION, "kind": kind} | contents).decode()


def decode[T](path: Path, text: str | None, kind: str, schema: type[T]) -> T:
    if text is None:
        hint = "; `varifocal import` reads MMDetection's and torchvision's weights" if kind == "model" else ""
        raise DataError(f"{path}: not a varifocal {kind}{hint}")
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.format_version > FORMAT_VERSION:
            raise DataError(
                f"{path}: it has format version {envelope.format_version}, newer than the {FORMAT_VERSION} "
                "that this release reads; upgrade varifocal"
            )
        if envelope.kind != kind:
            raise DataError(f"{path}: this is a {envelope.kind}, not a {kind}")
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: its settings are damaged: {error}") from error
