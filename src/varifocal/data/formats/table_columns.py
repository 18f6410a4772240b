"""Settling which columns of a table are read. One that is left over must not be able to change a box or a class."""

import re

from varifocal.data import table_header
from varifocal.data.account import Account, unsettled
from varifocal.data.attributes import names_a_class
from varifocal.data.images import is_image
from varifocal.data.layout import Columns, Part
from varifocal.data.names import listed, split_named
from varifocal.data.table_header import CLASS_NAMES, Header, is_number, plain
from varifocal.data.text import is_true
from varifocal.records import DataError

FEW_CLASSES = 1000
# Columns that tables often have, and that are never the class.
_HARMLESS = re.compile(
    r"|id|index|unnamed\d*|source|url|.*(conf|confidence|score|area|date|time|timestamp|path|url|size)|fold|kfold"
    r"|(is)?(occluded|truncated|depiction|inside|verified)|pose|depth|channels|notes?|comments?|annotator|author|user"
    r"|(annotation|ann|box|bbox|object|track|region|row|image|img|patient|video|frame|sequence)(id|idx|index|no)"
    r"|(image|img)?(width|height)|[xy](min|max|center|centre)?|[wh]|frame|video|folder|numboxes|license"
)
_ANGLE_NAMES = re.compile(
    r"(b?box|obb)?(angle|rotation|rot|theta|phi|orientation|yaw|heading)(angle)?(deg|degrees|rad|radians)?"
)
_SPLIT_FLAG = re.compile(r"is(valid|val|validation|test)")
_FOLDER_NAMES = re.compile(r"(image|img|sub)?(folder|dir|directory)|(video|sequence|seq|clip|camera|cam)(id|name)?")
_ROLES = {
    "image": "the image",
    "folder": "the image's folder",
    "label": "the class",
    "angle": "the box's angle",
    "image_width": "the image's size",
    "image_height": "the image's size",
    "split": "the split",
    "crowd": "marks a crowd",
    "difficult": "marks a difficult box",
}


def names_of(columns: Columns) -> dict[str, str]:
    """What each column that is read holds."""
    roles = {getattr(columns, role): meaning for role, meaning in _ROLES.items() if getattr(columns, role)}
    return roles | dict.fromkeys(columns.box, "the box")


def stated_header(path: str, text: str, columns: Columns) -> Header:
    if not columns.image or len(columns.box) in (0, 2, 3) or (len(columns.box) > 1 and len(columns.box) % 2):
        raise DataError(f"{path}: `columns` in the layout needs `image`, and `box` with one column or four")
    names = list(names_of(columns))
    if all(map(str.isdecimal, names)) and (row := table_header.first_data_row(text)):
        header = table_header.numbered(table_header.row_above(text, row) or row)
        header.skipped += table_header.row_above(text, row) is not None
        if all(header.place(name) >= 0 for name in names):
            return header
    if found := table_header.header_with(text, names):
        return found
    raise DataError(f"{path}: no header row has all of the layout's columns: {', '.join(names)}")


def guessed_header(path: str, text: str, part: Part, account: Account) -> Header:
    """Fills in `part.columns`, as far as can be told even if that is not enough."""
    if header := table_header.find_header(text, lambda columns: bool(columns.image and columns.box)):
        part.columns = header.guess()
        return header
    row = table_header.first_data_row(text)
    header = table_header.find_header(text, lambda columns: bool(columns.box))
    header = header or (row and table_header.row_above(text, row))
    if row and not header:
        return _without_header(path, row, part, account)

    part.columns = header.guess() if header else Columns()
    if header and row and not part.columns.image:
        part.columns.image = next((name for name, cell in zip(header.cells, row.cells) if is_image(cell)), None)
        if part.columns.image and part.columns.box:
            return header
    lacks = []
    if not part.columns.image:
        lacks.append("no column is known to name the image")
    if not part.columns.box:
        lacks.append("no box columns were found, such as xmin, ymin, xmax, ymax or x, y, width, height")
    found = f" (its columns are {listed(header.cells, 20)})" if header else ""
    raise unsettled(f"{path}: {', and '.join(lacks)}{found}", "the `columns`")


def _without_header(path: str, row: Header, part: Part, account: Account) -> Header:
    """Only the order of keras-retinanet and Roboflow is common enough to assume."""
    part.columns = Columns(image="1", label="6", box=["2", "3", "4", "5"])
    cells = row.cells
    is_usual = len(cells) == 6 and is_image(cells[0]) and all(map(is_number, cells[1:5])) and not is_number(cells[5])
    if not is_usual:
        message = f"{path}: no header row names the columns, and the first row is {', '.join(cells)[:120]}"
        raise unsettled(f"{message}; add a header", "the `columns` by number, and the form of `box`,")
    account.note(f"{account.shown(path)} has no header, so it is read as image, xmin, ymin, xmax, ymax, class")
    return table_header.numbered(row)


def find_other_columns(header: Header, rows: list[list[str]], columns: Columns) -> None:
    """The columns that are known by their values as much as by their names."""
    image = header.place(columns.image)
    used = {header.place(name) for name in names_of(columns)}
    for place, title in enumerate(header.cells):
        if place in used:
            continue
        name = plain(title)
        values = {row[place] for row in rows} - {""}
        if _FOLDER_NAMES.fullmatch(name):
            # Where one image name comes with several values, it stands for several images.
            if len({(row[image], row[place]) for row in rows}) > len({row[image] for row in rows}):
                columns.folder = columns.folder or title
        elif _ANGLE_NAMES.fullmatch(name):
            is_exif = name == "orientation" and values <= set("12345678")
            if all(map(is_number, values)) and not is_exif:
                columns.angle = columns.angle or title
        elif _SPLIT_FLAG.fullmatch(name):
            # fastai's mark of the validation rows. A column that means "is correct" is mostly true.
            if 0 < 2 * sum(is_true(row[place]) for row in rows) <= len(rows):
                columns.split = columns.split or title
        elif 1 < len(values) < 10 and all(split_named(value, alone=True) for value in values):
            columns.split = columns.split or title


def split_in(title: str, cell: str) -> str | None:
    """The split that a cell of the split column gives."""
    if flag := _SPLIT_FLAG.fullmatch(plain(title)):
        return split_named(flag[1]) if is_true(cell) else "train"
    return split_named(cell)


def check_class_column(path: str, header: Header, rows: list[list[str]], part: Part) -> None:
    """Stop if a column that we would ignore may hold the classes. `part.columns` then has it as the best guess."""
    assert part.columns
    used = {header.place(name) for name in names_of(part.columns)}
    others = {
        name: [row[place] for row in rows]
        for place, name in enumerate(header.cells)
        if place not in used and not _HARMLESS.fullmatch(plain(name))
    }
    suspects = [name for name, values in others.items() if _may_be_classes(values)]
    if part.columns.label is None:
        suspects.sort(key=lambda name: (not names_a_class(name), is_number(others[name][0])))
        if not suspects:
            return
        part.columns.label = suspects[0]
        if sum(names_a_class(name) for name in suspects) == 1:
            return
        message = f"{path}: no column is known to hold the class, and {listed(suspects)} would be unused"
        raise unsettled(message, "the `class` among the `columns`, or leave it out for a single class,")

    chosen = part.columns.label
    place = header.place(chosen)
    classes = [row[place] for row in rows]
    is_vague = not names_a_class(chosen)  # such as `name` or `type`
    for name in suspects:
        is_rival = names_a_class(name)
        is_rival_of_vague = plain(name) in CLASS_NAMES or (len(set(classes)) == 1 and not is_number(others[name][0]))
        tells_more = len(set(zip(classes, others[name]))) > len(set(classes))
        if tells_more and (is_rival or (is_vague and is_rival_of_vague)):
            raise unsettled(f"{path}: the class could be in {chosen} or in {name}", "the `class` among the `columns`")


def _may_be_classes(values: list[str]) -> bool:
    distinct = set(values) - {""}
    if not distinct or len(distinct) > FEW_CLASSES or (len(distinct) == len(values) > 20):
        return False
    are_measures = all(map(is_number, distinct)) and any(re.search(r"[.,]\d*[1-9]", value) for value in distinct)
    return not are_measures


def account_for(header: Header, columns: Columns, account: Account) -> None:
    meanings = {header.place(name): meaning for name, meaning in names_of(columns).items()}
    for place, name in enumerate(header.cells):
        if name or place in meanings:
            account.field(
                "column", name, meanings.get(place, "it is neither the box nor the class"), used=place in meanings
            )
    if columns.label is None:
        account.note("no column holds a class, so every box is an `object`")
