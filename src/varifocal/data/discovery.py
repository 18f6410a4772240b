"""The first step of loading: what kind of file each label-like file is, told from how it begins."""

import os
import re
from typing import NamedTuple

from varifocal.data import table_header
from varifocal.data.images import is_image
from varifocal.data.layout import MARK, MARKED
from varifocal.data.names import stem
from varifocal.data.tree import Tree


class Foreign(NamedTuple):
    """Labels that we can tell, but do not read."""

    title: str
    way_on: str = "convert them to COCO, for example with Datumaro or FiftyOne"


# A kind is the name of a format that we read, a key of `FOREIGN`, or a key of `HARMLESS`.
FOREIGN = {
    "kitti": Foreign("KITTI labels"),
    "mot": Foreign("MOT tracking labels", "convert them to COCO, for example with Datumaro or CVAT"),
    "dota": Foreign("DOTA (YOLOv5 OBB) labels", "export them as YOLOv8 OBB or COCO, or convert them with Datumaro"),
    "visdrone": Foreign("VisDrone labels", "convert them to YOLO or COCO"),
    "wider": Foreign("WIDER FACE labels", "convert them to COCO, for example with Datumaro or CVAT"),
    "keras": Foreign("Keras YOLO labels, with a line for each image", "export them as YOLOv8 or COCO"),
    "via": Foreign("VIA (VGG Image Annotator) labels", "export them from VIA as COCO"),
    "createml": Foreign("CreateML labels", "export them as COCO, Pascal VOC or YOLO"),
    "supervisely": Foreign("Supervisely labels", "export them as COCO, Pascal VOC or YOLO"),
    "packed": Foreign("labels in a binary file", "write them out as COCO or CSV, with the images as files"),
    "unknown": Foreign("labels in a form that is not known", "write them as COCO, or as CSV with a row for each box"),
    "unknown table": Foreign("rows of numbers under headers that are not known", "name the columns"),
    "empty": Foreign("nothing", "restore the file, or remove it"),
    "archive": Foreign("an archive", "unpack it first"),
}
HARMLESS = {
    "results": "it holds a detector's results",
    "layout": "it is a layout file, which counts only when it is given as DATA",
    "other": "it holds no boxes",
}

_ARCHIVES = ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"
_PACKED = ".tfrecord", ".tfrecords", ".record", ".parquet", ".arrow", ".mat", ".xlsx", ".xls"
_TEXT = ".json", ".jsonl", ".ndjson", ".odgt", ".manifest", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml"
_YOLO_EXTRAS = ".data", ".names", ".labels", ".crowd"
_BYTES_READ = {".txt": 1 << 10, ".xml": 1 << 14, ".json": 1 << 20, ".jsonl": 1 << 20}

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_PLAIN_YOLO_ROW = re.compile(r"\d+( [\d.]+){4}")
_TEXT_ROWS = {
    "kitti": re.compile(rf"[^\W\d]\S*(\s+{_NUMBER}){{14,15}}"),
    "dota": re.compile(rf"imagesource:.*|({_NUMBER}\s+){{8}}[^\W\d].*"),
    "visdrone": re.compile(r"(-?\d+,){4}[01],\d+,\d,\d,?"),
    "mot": re.compile(rf"\d+, ?-?\d+(, ?{_NUMBER}){{4,8}},?"),
    "yolo": re.compile(r"\d[\d.,]*([\s,;]+[-+\d.eE]+){4}.*"),
    "keras": re.compile(r".+\.\w{3,4}( (-?[\d.]+,){4}\d+)+"),
    "unknown": re.compile(rf"[^\s,;]*([\s,;]+{_NUMBER}){{4}}([\s,;].*)?"),
}
_BOX_KEYS = re.compile(
    r'"(b?box(es|2d)?|bounding_?box(es)?|x_?min|points|geometry|gtboxes|bndbox)"\s*:\s*([-\d\[]|\{\s*"\w+")',
    re.IGNORECASE,
)


def discover(tree: Tree) -> dict[str, str]:
    """The kind of each file that could hold labels, in the order of the folders."""
    if tree.lone:
        return {tree.lone: kind_of(tree.lone)}
    return {path: kind_of(path) for path in tree.files(*_TEXT, *_YOLO_EXTRAS, *_ARCHIVES, *_PACKED)}


def kind_of(path: str) -> str:
    suffix = path[path.rfind(".") :].lower()
    if suffix in _ARCHIVES:
        return "archive"
    if suffix in _PACKED:
        return "packed"
    if suffix not in _TEXT or not os.path.isfile(path):
        return "other"
    with open(path, "rb", buffering=0) as file:
        start = file.read(_BYTES_READ.get(suffix, 1 << 16))
    # Read loosely, so that a file in the wrong encoding reaches its reader, which says so.
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").decode(errors="replace")
    if not text or text.startswith("version https://git-lfs"):
        return "empty"
    if MARK in text and MARKED.search(text):
        return "layout"
    if suffix == ".txt":
        return _text_kind(text)
    if suffix == ".xml":
        return _xml_kind(text)
    if suffix in (".csv", ".tsv"):
        return _table_kind(path, text)
    if suffix in (".yaml", ".yml"):
        return "other"
    return _json_kind(text, suffix)


def _text_kind(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    if not lines:
        return "other"
    if _PLAIN_YOLO_ROW.fullmatch(lines[0]):  # nearly all files are, and the rest takes longer
        return "yolo"
    if is_image(lines[0]):
        return "wider" if len(lines) > 2 and lines[1].isdecimal() else "other"
    if len(lines) > 1 and lines[0].isdecimal() and _TEXT_ROWS["unknown"].fullmatch(lines[1]):
        return "unknown"  # the count of boxes, and then the boxes
    if "x" in lines[0].lower() and table_header.find_header(lines[0], lambda found: bool(found.image and found.box)):
        return "csv"
    if is_image(re.split(r"[,;\t]", lines[0])[0]) and table_header.has_numbers(text):
        return "csv"
    return next((kind for kind, row in _TEXT_ROWS.items() if row.fullmatch(lines[0])), "other")


def _xml_kind(text: str) -> str:
    root = re.search(r"<([A-Za-z][\w.-]*)", re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL))
    if root and root[1].lower() == "annotation":
        return "voc"
    if root and root[1] == "annotations" and re.search(r"<(version|image|track)\b", text):
        return "cvat"
    if re.search(r"<(bndbox|xmin|box)\b", text):
        return "unknown"
    return "other"


def _table_kind(path: str, text: str) -> str:
    if "region_shape_attributes" in text:
        return "via"
    if re.search(r"submission|predictions", stem(path), re.IGNORECASE):
        return "results"
    if table_header.looks_complete(text):
        return "csv"
    if table_header.has_numbers(text):
        return "unknown table"
    return "other"


def _json_kind(text: str, suffix: str) -> str:
    def has(*keys: str) -> bool:
        return any(f'"{name}"' in text for name in keys)

    is_list = text.startswith("[")
    if suffix == ".jsonl" and has("file_name") and has("bbox", "bboxes", "boxes"):
        return "jsonl"
    if suffix == ".json":
        if not is_list and has("shapes") and has("imagePath", "shape_type", "imageData"):
            return "labelme"
        if has("original_width", "rectanglelabels", "polygonlabels") or (has("data") and has("result") and is_list):
            return "label-studio"
        if not is_list and has("images", "annotations") and has("file_name", "image_id", "coco_url"):
            return "coco"
        if not is_list and has("images") and has("annotations", "categories"):
            return "coco"
    if has("shape_attributes", "_via_settings"):
        return "via"
    if has("annotations", "annotation") and has("coordinates") and has("label"):
        return "createml"
    if has("classTitle"):
        return "supervisely"
    if has("score", "scores"):
        return "results"
    return "unknown" if _BOX_KEYS.search(text) or has("source-ref") else "other"


def refusal(shown: str, kind: str) -> str:
    """Why a file of a kind in `FOREIGN` is not read, and the way on."""
    title, way_on = FOREIGN[kind]
    if kind == "archive":
        return f"{shown} is a {os.path.splitext(shown)[1][1:].lower()} archive; {way_on}"
    if kind == "empty":
        return f"{shown} is empty, or was not downloaded; {way_on}"
    return f"{shown} holds {title}, which are not read; {way_on}"
