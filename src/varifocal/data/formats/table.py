"""CSV and TSV: a row for each box, with columns found by their names."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from varifocal.data import shapes, units
from varifocal.data.account import unsettled
from varifocal.data.formats import table_columns
from varifocal.data.labels import Labels, box_kind
from varifocal.data.layout import Part
from varifocal.data.names import stem
from varifocal.data.reading import Reading
from varifocal.data.table_header import Header, is_number, plain
from varifocal.data.text import is_true, read_text
from varifocal.records import CROWD, DIFFICULT, DataError, Dataset

_BLANK = frozenset({"", "nan", "na", "n/a", "none", "null", "-", "[]"})
_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # how a cell starts that a spreadsheet would run


def read(reading: Reading) -> list[Labels]:
    return reading.each_part(_read_file)


def _read_file(reading: Reading, part: Part) -> list[Labels]:
    path = reading.file_of(part)
    account = reading.account
    text = read_text(path)
    is_stated = part.columns is not None
    if part.columns:
        header = table_columns.stated_header(path, text, part.columns)
    else:
        header = table_columns.guessed_header(path, text, part, account)
    assert part.columns
    rows = _rows(path, text, header)
    if not rows:
        account.note(f"{account.shown(path)} has a header, but no rows")
    elif not is_stated:
        table_columns.find_other_columns(header, list(rows.values()), part.columns)
        table_columns.check_class_column(path, header, list(rows.values()), part)
    table_columns.account_for(header, part.columns, account)

    form, is_sure = header.form(part.columns.box)
    if form is None and not is_stated:  # a table with no header
        form = "xyxy"
    if not (form := part.box or form):
        raise unsettled(f"{path}: the names of the box's columns do not tell its form", "`box: xyxy` or another")
    if any(re.search("%|percent", name.lower()) for name in part.columns.box):
        part.units = part.units or "percent"
    if part.columns.angle and (unit := re.search("deg|°|rad", part.columns.angle.lower())):
        part.angles = part.angles or ("radians" if unit[0] == "rad" else "degrees")

    labels, splits, angles = _read_rows(path, header, rows, part, is_polygon=form == "polygon")
    reading.find_images(labels, part, splits)
    if form == "polygon":
        account.count("shape", path, shapes.POLYGON, len(labels.boxes), used=True)
        part.box = "polygon"
    is_named_by_header = len(part.columns.box) > 1 and header.skipped > 0 and not header.cells[0].isdecimal()
    units.interpret(labels, part, form, is_sure=is_sure, is_usual=is_named_by_header)
    units.rotate(labels, part, angles, f"the column {part.columns.angle}", account)
    part.classes = part.classes or _descriptions(reading, labels)
    return labels.divide(splits)


def _rows(path: str, text: str, header: Header) -> dict[int, list[str]]:
    """The rows of data by their line's number, each as long as the header and with one blank cell more."""
    reader = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True)
    width = len(header.cells)
    names = list(map(plain, header.cells))
    rows = {}
    try:
        for cells in islice(reader, header.skipped, None):
            cells = [cell.strip() for cell in cells]
            if any(cells[width:]):
                message = "more values than the header has columns; is a comma not in quotes?"
                raise DataError(f"{path}, line {reader.line_num}: {message}")
            cells = cells[:width] + [""] * (1 + max(0, width - len(cells)))
            is_header_again = cells[0].lower() == header.cells[0].lower() and list(map(plain, cells[:width])) == names
            if any(cells) and not is_header_again and not cells[0].startswith("# "):
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from error
    return rows


def _read_rows(
    path: str, header: Header, rows: dict[int, list[str]], part: Part, *, is_polygon: bool
) -> tuple[Labels, list[str | None], dict[int, float]]:
    """The labels with their values as written, each image's split, and each box's angle."""
    columns = part.columns
    assert columns
    # A column that is absent has the place -1, where each row is blank.
    image_at, class_at, split_at = map(header.place, (columns.image, columns.label, columns.split))
    crowd_at, difficult_at, angle_at = map(header.place, (columns.crowd, columns.difficult, columns.angle))
    folder_at = header.place(columns.folder)
    box_at = list(map(header.place, columns.box))
    size_at = list(map(header.place, (columns.image_width, columns.image_height)))
    numeric = [*size_at, angle_at, *(box_at if len(box_at) > 1 else ())]
    has_decimal_commas = _has_decimal_commas([row[at] for row in rows.values() for at in numeric], header.delimiter)

    split_in = cache(partial(table_columns.split_in, header.cells[split_at]))
    labels = Labels(part.split)
    images: dict[tuple[str | None, str], int] = {}
    angles = {}
    for line, row in rows.items():
        where = f"{path}, line {line}"
        number = partial(_number, has_decimal_commas, where)
        split: str | None = part.split
        if row[split_at] and not (split := split_in(row[split_at])):
            raise DataError(f"{where}: the split should be train, val or test, not {row[split_at]!r}")
        written = _unescaped(row[image_at])
        if not written:
            raise DataError(f"{where}: the image's name is missing")
        if row[folder_at]:
            written = f"{row[folder_at]}/{written}"
        if (split, written) not in images:
            width, height = (number(header.cells[at], row[at] or "0") for at in size_at)
            images[split, written] = labels.add_image(None, written, path, (width, height))

        cells = [row[at] for at in box_at]
        name = _unescaped(row[class_at]) if columns.label else "object"
        if all(cell.lower() in _BLANK for cell in cells) or (not name and not any(c.strip("0.,") for c in cells)):
            continue  # an image with no object
        if not name:
            raise DataError(f"{where}: the class is missing")
        box = _box(cells, columns.box, number, where, is_polygon=is_polygon)
        if row[angle_at]:
            angles[len(labels.boxes)] = number(header.cells[angle_at], row[angle_at])
        kind = box_kind(crowd=is_true(row[crowd_at]), difficult=is_true(row[difficult_at]))
        labels.add_box(images[split, written], labels.add_class(name), box, kind)
    return labels.pack(), [split for split, _ in images], angles


def _box(
    cells: list[str], columns: list[str], number: Callable[[str, str], float], where: str, *, is_polygon: bool
) -> Sequence[float]:
    """From a cell for each value, or from one cell that holds them all. `number` parses a column's text."""
    if len(cells) == 1:
        values = [number(columns[0], text) for text in re.findall(r"[^\s,;\[\]()]+", cells[0])]
    else:
        values = [number(column, cell) for column, cell in zip(columns, cells) if cell or not is_polygon]
    if is_polygon and len(values) >= 4:
        return shapes.around_points(values)
    if len(values) != 4:
        raise DataError(f"{where}: {columns[0]} should hold the four numbers of one box")
    return values


def _descriptions(reading: Reading, labels: Labels) -> dict[str, str] | None:
    """The names of the classes, from a table of their codes and names such as Open Images has."""
    for path, kind in reading.kinds.items():
        if kind != "other" or not path.lower().endswith(".csv") or not re.search("class|categor", stem(path).lower()):
            continue
        names = {row[0].strip(): row[1].strip() for row in csv.reader(io.StringIO(read_text(path))) if len(row) == 2}
        if labels.classes and all(code in names and not is_number(names[code]) for code in labels.classes):
            reading.account.use_files([path], "the names of the classes")
            return {code: names[code] for code in labels.classes}
    return None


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
    header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "difficult", "iscrowd"]
    for name, split in dataset.splits.items():
        path = out / (f"{name}.csv" if dataset.has_splits else "annotations.csv")
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to see UTF-8
            # Text is always quoted, so that no spreadsheet splits a name at a semicolon.
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(header)
            for index, image in enumerate(images[name]):
                start = [image, *split.sizes[index].tolist()]
                rows = [
                    [*start, escaped(dataset.classes[label]), *box, int(kind == DIFFICULT), int(kind == CROWD)]
                    for box, label, kind in split.objects(index)
                ]
                writer.writerows(rows or [start + [""] * (len(header) - len(start))])
