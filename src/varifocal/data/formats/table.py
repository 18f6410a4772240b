"""CSV and TSV: a row for each box, with columns found by their names."""

import csv
import io
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from varifocal.data.labels import Labels
from varifocal.data.names import split_named, stem
from varifocal.data.tree import Tree, read_text
from varifocal.records import CROWD, DIFFICULT, ORDINARY, DataError, Dataset

# The usual names of each column, the likeliest first, without case or punctuation.
COLUMNS = {
    "image": "filename imagepath filepath imagename imagefilename imagefile imgpath imgname "
             "image file path img imageid frame",
    "class": "class classname label labelname category categoryname celltype objectclass "
             "name object type tag species classid categoryid labelid cls",
    "xmin": "xmin x1 left minx bboxleft xtl x0",
    "ymin": "ymin y1 top miny bboxtop ytl y0",
    "xmax": "xmax x2 right maxx xbr",
    "ymax": "ymax y2 bottom maxy ybr",
    "x": "x bboxx boxx",
    "y": "y bboxy boxy",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "w": "bboxwidth boxwidth bboxw boxw w",
    "h": "bboxheight boxheight bboxh boxh h",
    "width": "width",
    "height": "height",
    "image_width": "imagewidth imgwidth imagew imgw",
    "image_height": "imageheight imgheight imageh imgh",
    "bbox": "bbox",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd",
}  # fmt: skip
_CORNERS = "xmin", "ymin", "xmax", "ymax"
_LAYOUTS = _CORNERS, ("x", "y", "w", "h"), ("xmin", "ymin", "w", "h"), ("cx", "cy", "w", "h"), ("bbox",)
_BLANK = "", "nan", "na", "n/a", "none", "null", "-"
_TITLE_ROWS = 50
_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # how a cell starts that a spreadsheet would run


class _Header:
    def __init__(self, cells: list[str]) -> None:
        names = [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", cell.lower()) for cell in cells]
        if "x0" in names and "x1" in names and "x2" not in names:
            names = [{"x1": "xmax", "y1": "ymax"}.get(name, name) for name in names]
        self.names = names
        self.columns: dict[str, int] = {}
        for column, aliases in COLUMNS.items():
            if alias := next((alias for alias in aliases.split() if alias in names), None):
                self.columns[column] = names.index(alias)
        at = self.columns
        if "image" not in at and "class" in at and "name" in names and names[at["class"]] != "name":
            at["image"] = names.index("name")
        # Plain width and height are the box's only if nothing else gives its extent.
        extent_given = "xmax" in at or "w" in at or "bbox" in at
        for plain, of_box in ("width", "w"), ("height", "h"):
            if plain in at:
                at.setdefault(f"image_{plain}" if extent_given else of_box, at[plain])
        self.layout: tuple[str, ...] = next(
            (layout for layout in _LAYOUTS if all(column in at for column in layout)), ()
        )
        self.complete = bool(self.layout) and "image" in at


def _table(text: str) -> tuple[_Header, str, int] | None:
    """The header, the delimiter, and how many rows precede the data."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text[: 1 << 16]), delimiter=delimiter, skipinitialspace=True)
        for skipped, cells in enumerate(islice(rows, _TITLE_ROWS), 1):
            if (header := _Header(cells)).complete:
                return header, delimiter, skipped
    return None


def sources(tree: Tree) -> list[str]:
    def has_header(path: str) -> bool:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return _table(file.read(1 << 16).replace("\0", "")) is not None

    files = tree.annotation_files(".csv", ".tsv")
    return files if tree.lone else list(filter(has_header, files))


def read(tree: Tree, files: list[str]) -> list[Labels]:
    splits = {path: split_named(stem(path)) or tree.split_of(os.path.dirname(path)) for path in files}
    return [labels for path, split in tree.to_read(splits).items() for labels in _read_file(tree, path, split)]


def _rows(path: str, text: str, header: _Header, delimiter: str, skipped: int) -> Iterator[tuple[str, dict[str, str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in islice(reader, skipped, None):
            cells = [cell.strip() for cell in cells]
            where = f"{path}, line {reader.line_num}"
            if any(cells[len(header.names) :]):
                raise DataError(f"{where}: more values than the header has columns; is a comma not in quotes?")
            row = {column: cells[index] if index < len(cells) else "" for column, index in header.columns.items()}
            is_header_again = row[header.layout[0]][:1].isalpha() and _Header(cells).complete
            if any(cells) and not is_header_again and not cells[0].startswith("# "):
                yield where, row
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from error


def _read_file(tree: Tree, path: str, file_split: str | None) -> list[Labels]:
    text = read_text(path)
    if not (table := _table(text)):
        raise DataError(
            f"{path}: no header row names the columns; expected filename, class, and either "
            "xmin, ymin, xmax, ymax or x, y, width, height"
        )
    header, rows = table[0], list(_rows(path, text, *table))
    numeric = [c for c in (*header.layout, "image_width", "image_height") if c in header.columns and c != "bbox"]
    number = partial(_number, _has_decimal_commas([row[c] for _, row in rows for c in numeric], table[1]))
    parts: dict[str | None, tuple[Labels, dict[str, int]]] = {}
    for where, row in rows:
        split = split_named(row["split"]) if row.get("split") else file_split
        if row.get("split") and split is None:
            raise DataError(f"{where}: the split should be train, val or test, not {row['split']!r}")
        if split not in parts:
            parts[split] = Labels(split), {}
        (labels, images), written = parts[split], _unescaped(row["image"])
        if not written:
            raise DataError(f"{where}: the image's name is missing")
        if written not in images:
            width, height = (number(where, c, row.get(c) or "0") for c in ("image_width", "image_height"))
            images[written] = labels.add_image(tree.find_image(written, path, split), written, path, (width, height))
        cells = [row[column] for column in header.layout]
        name = _unescaped(row.get("class", "object"))
        if all(cell.lower() in _BLANK for cell in cells) or (not name and not any(c.strip("0.,") for c in cells)):
            continue  # an image with no object
        if header.layout == ("bbox",):
            cells = re.split(r"[\s,]+", cells[0].strip("[]() "))
        if len(cells) != 4 or not name:
            raise DataError(f"{where}: {'bbox should hold x, y, width and height' if name else 'the class is missing'}")
        a, b, c, d = map(number, [where] * 4, header.layout * 4, cells, strict=False)
        if header.layout[0] == "cx":
            a, b = a - c / 2, b - d / 2
        crowd, difficult = (row.get(flag, "").lower() in ("1", "1.0", "true", "yes") for flag in ("crowd", "difficult"))
        box = (a, b, c, d) if header.layout == _CORNERS else (a, b, a + c, b + d)
        labels.add_box(
            images[written], labels.add_class(name), box, CROWD if crowd else DIFFICULT if difficult else ORDINARY
        )

    found = [labels for labels, _ in parts.values()]
    values = [value for labels in found for box in labels.boxes for value in box]
    for labels in found:
        labels.fractions = max(values, default=2) <= 1.01 and any(value % 1 for value in values)
        labels.sort_classes()
    return found


def _has_decimal_commas(values: list[str], delimiter: str) -> bool:
    if "," not in "".join(values):
        return False
    marks = {match[1] for value in values if not _grouped(value, ",.") and (match := re.search(r"([,.])\d+$", value))}
    return "," in marks or (delimiter == ";" and not marks)


def _number(decimal_commas: bool, where: str, column: str, value: str) -> float:
    if not decimal_commas and value.replace(".", "", 1).isdecimal():
        return float(value)
    value = re.sub(r"(?<=\d)[ \xa0\u202f](?=\d{3})", "", value)
    if "," in value and "." in value:  # the later one is the decimal mark
        value = value.replace("," if value.rindex(".") > value.rindex(",") else ".", "")
    elif ("," in value and not decimal_commas) or (decimal_commas and _grouped(value, ".")):
        raise DataError(f"{where}: {column} {value!r} may be a decimal or have a thousands separator; remove those")
    try:
        return float(value.replace(",", "."))
    except ValueError:
        raise DataError(f"{where}: {column} should be a number, not {value!r}") from None


def _grouped(value: str, mark: str) -> bool:
    return bool(re.fullmatch(rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}", value))


def escaped(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write(dataset: Dataset, images: dict[str, list[str]], out: Path) -> None:
    for name, split in dataset.splits.items():
        path = out / (f"{name}.csv" if dataset.has_splits else "annotations.csv")
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to see UTF-8
            # Text is always quoted, so that no spreadsheet splits a name at a semicolon.
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(["filename", "width", "height", "class", *_CORNERS, "difficult", "iscrowd"])
            for index, image in enumerate(images[name]):
                start, rows = [image, *split.sizes[index].tolist()], split.rows(index)
                for box, label, kind in zip(split.boxes[rows].round(4).tolist(), split.labels[rows], split.kinds[rows]):
                    flags = int(kind == DIFFICULT), int(kind == CROWD)
                    writer.writerow([*start, escaped(dataset.classes[label]), *box, *flags])
                if rows.start == rows.stop:
                    writer.writerow(start + [""] * 7)
