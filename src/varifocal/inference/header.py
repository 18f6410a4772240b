"""The JSON that says what a model, a checkpoint or an exported file holds, and the checksum of the whole file."""

import zlib
from pathlib import Path
from typing import Any

import msgspec

from varifocal.inference import migration
from varifocal.records import DataError

FORMAT_VERSION = 2
KEY = "varifocal"  # in the file's metadata
_BLANK_CHECKSUM = "crc32:--------"  # stands in the file while its checksum is taken


class _Envelope(msgspec.Struct):
    format_version: int
    kind: str
    checksum: str | None = None  # version 1 has none


class _SafetensorsHeader(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


def encode(kind: str, contents: dict[str, Any]) -> str:
    """Pass the finished file through `with_checksum`."""
    envelope = {"format_version": FORMAT_VERSION, "kind": kind, "checksum": _BLANK_CHECKSUM}
    return msgspec.json.encode(envelope | contents).decode()


def with_checksum(file: bytes) -> bytes:
    return file.replace(_BLANK_CHECKSUM.encode(), _checksum(file).encode(), 1)


def _checksum(file: bytes) -> str:
    return f"crc32:{zlib.crc32(file):08x}"


def decode[T](path: Path, file: bytes, text: str | None, kind: str, schema: type[T]) -> T:
    """Check the `file` that was read from `path`, and give its header `text` in today's format."""
    if text is None:
        hint = "; `varifocal import` reads MMDetection's and torchvision's weights" if kind == "model" else ""
        raise DataError(f"{path}: not a varifocal {kind}{hint}")
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        _check_envelope(path, file, envelope, kind)
        contents = msgspec.json.decode(text)
        migration.upgrade(contents)
        return msgspec.convert(contents, schema)
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise DataError(f"{path}: its settings are damaged: {error}") from error


def _check_envelope(path: Path, file: bytes, envelope: _Envelope, kind: str) -> None:
    if envelope.format_version > FORMAT_VERSION:
        raise DataError(
            f"{path}: it has format version {envelope.format_version}, newer than the {FORMAT_VERSION} "
            "that this release reads; upgrade varifocal"
        )
    if envelope.kind != kind:
        raise DataError(f"{path}: this is a {envelope.kind}, not a {kind}")
    if envelope.checksum is not None:
        as_summed = file.replace(envelope.checksum.encode(), _BLANK_CHECKSUM.encode(), 1)
        if _checksum(as_summed) != envelope.checksum:
            raise DataError(f"{path}: its checksum is wrong, so it has been damaged or changed since it was written")


def from_safetensors[T](path: Path, file: bytes, kind: str, schema: type[T]) -> T:
    """`decode`, for a safetensors file. It needs no PyTorch."""
    length = int.from_bytes(file[:8], "little")
    try:
        metadata = msgspec.json.decode(file[8 : 8 + length], type=_SafetensorsHeader).metadata
    except ValueError as error:
        hint = "; `varifocal import` reads PyTorch checkpoints" if path.suffix in (".pt", ".pth") else ""
        raise DataError(f"{path}: truncated, damaged or not a safetensors file{hint}") from error
    return decode(path, file, metadata.get(KEY), kind, schema)
