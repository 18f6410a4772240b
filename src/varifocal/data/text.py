"""Parsing label files, with errors that name the file, the line and the cause."""

import codecs
import json
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec
import yaml

from varifocal.data.images import is_image
from varifocal.records import DataError

_NAMESPACE = re.compile(r"""\sxmlns=("[^"]*"|'[^']*')""")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"'](?!(?i:utf))([\w.-]+)")


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_names(path: str) -> list[str]:
    """The images in a list. Some lists give each one's label file or class after it."""
    lines = read_lines(path)
    return [first if is_image(first := line.split()[0]) else line for line in lines]


def read_yaml(path: str) -> Any:
    """Every value stays text, so that a class may be called `no` or `007`."""
    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error


def decode_json[T](path: str, contents: bytes, kind: type[T], title: str = "COCO") -> T:
    """`contents` as a `kind`. `title` names the format, for the message if they are not."""
    contents = contents.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(contents, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's own writer puts NaN in JSON. Its reader is slower, but takes that and knows the line of a fault.
            document = json.loads(contents.decode(), parse_constant=lambda _: None)
            return msgspec.json.decode(msgspec.json.encode(document), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: not as {title} has it: {error}") from error
    except UnicodeError as error:
        raise DataError(f"{path}: not UTF-8 text; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: not valid JSON, or truncated: {error.msg}") from error
    except RecursionError as error:
        raise DataError(f"{path}: the JSON is nested too deeply") from error


def read_xml(path: str) -> Element:
    with open(path, "rb") as file:
        contents = file.read().lstrip()
    encoding = "utf-8-sig"
    if contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif declared := _DECLARED_ENCODING.match(contents):
        encoding = declared[1].decode()  # the parser itself refuses such as GB2312
    try:
        text = contents.decode(encoding).lstrip()
    except (UnicodeError, LookupError) as error:
        cause = f"it is not {encoding}, which it declares"
        if encoding == "utf-8-sig":
            cause = "it is not UTF-8 and declares no encoding that fits"
        raise DataError(f"{path}: {cause}; save the file as UTF-8") from error
    if "<!ENTITY" in text.replace("\0", ""):
        raise DataError(f"{path}: it declares XML entities, which are not expanded")
    try:
        return fromstring(_NAMESPACE.sub("", text) if "xmlns=" in text else text)
    except (ParseError, ValueError) as error:
        raise DataError(f"{path}: not well-formed XML: {error}") from error


def number(text: str | None, where: str, name: str) -> float:
    """A number in XML, which a tool may have written with a decimal comma."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        raise DataError(f"{where}: {name} should be a number, not {(text or '').strip()!r}") from None


def is_true(value: object) -> bool:
    return value is not None and str(value).strip().lower() in ("1", "1.0", "true", "yes")
