"""The header of a table, and what each of its columns is likely to hold."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from varifocal.data.images import is_image
from varifocal.data.layout import BoxForm, Columns

DELIMITERS = ",;\t|"
TITLE_ROWS = 50

# The usual names of each column, the likeliest first, without case or punctuation.
_NAMES = {
    "image": "filename imagepath filepath imagename imagefilename imagefile imgpath imgname "
             "image file path img imageid frame imageindex imgid imgfile fname",
    "class": "class classname label labelname category categoryname celltype objectclass "
             "classlabel labels classes categories findinglabel annotationtag "
             "name object type tag species classid categoryid labelid cls",
    "xmin": "xmin x1 left minx xtl x0 topleftx upperleftcornerx",
    "ymin": "ymin y1 top miny ytl y0 toplefty upperleftcornery",
    "xmax": "xmax x2 right maxx xbr bottomrightx lowerrightcornerx",
    "ymax": "ymax y2 bottom maxy ybr bottomrighty lowerrightcornery",
    "x": "x",
    "y": "y",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "w": "bboxwidth boxwidth bboxw boxw w",
    "h": "bboxheight boxheight bboxh boxh h",
    "width": "width",
    "height": "height",
    "image_width": "imagewidth imgwidth imagew imgw",
    "image_height": "imageheight imgheight imageh imgh",
    "bbox": "bbox box boundingbox bboxxyxy bboxxywh",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd crowd isgroupof ignore",
}  # fmt: skip
CLASS_NAMES = frozenset(_NAMES["class"].split())
_BOX_PREFIX = re.compile(r"^(bbox|box|bndbox|roi|rect|bb)(?=[xy]|left|top|right|bottom|c[xy]|cent)")
_BOXES: dict[tuple[str, ...], BoxForm] = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("xmin", "ymin", "w", "h"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("bbox",): "xywh",
}
# What the header of a single column for the box may say of its form, as in "bbox (xmin ymin xmax ymax)".
_HINTS: dict[str, BoxForm] = {
    r"xyxy|xminyminxmaxymax|x1y1x2y2|x0y0x1y1|lefttoprightbottom|ltrb": "xyxy",
    r"yxyx|yminxminymaxxmax|y1x1y2x2": "yxyx",
    r"cxcy|xcyc|cent(er|re)": "cxcywh",
    r"xywh|xywidthheight|xminyminw|ltwh": "xywh",
}
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def plain(cell: str) -> str:
    """A header without case, punctuation, or a remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", cell.lower())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


@dataclass
class Header:
    cells: list[str]  # the columns' numbers from 1, in a table that has no header
    delimiter: str
    skipped: int  # rows before the data

    def place(self, name: str | None) -> int:
        """Where the column of that name is, or -1."""
        if name in self.cells:
            return self.cells.index(name)
        names = list(map(plain, self.cells))
        return names.index(plain(name)) if name and plain(name) and plain(name) in names else -1

    @cached_property
    def _roles(self) -> dict[str, str]:
        """The header of each column that has a usual name."""
        names = [_BOX_PREFIX.sub("", name) if "xyxy" not in name else name for name in map(plain, self.cells)]
        names = ["bbox" if name == "xywh" else name for name in names]
        if "x0" in names and "x1" in names and "x2" not in names:
            names = [{"x1": "xmax", "y1": "ymax"}.get(name, name) for name in names]
        roles = {}
        for role, usual in _NAMES.items():
            if name := next((name for name in usual.split() if name in names), None):
                roles[role] = self.cells[names.index(name)]
        if "image" not in roles and "name" in names and plain(roles["class"]) != "name":
            roles["image"] = self.cells[names.index("name")]
        # Plain width and height are the box's only if nothing else gives its extent.
        is_extent_given = not roles.keys().isdisjoint({"xmax", "w", "bbox"})
        for side, of_box in ("width", "w"), ("height", "h"):
            if side in roles:
                roles.setdefault(f"image_{side}" if is_extent_given else of_box, roles[side])
        return roles

    def guess(self) -> Columns:
        roles = self._roles
        box = next(([roles[role] for role in each] for each in _BOXES if roles.keys() >= set(each)), [])
        return Columns(
            image=roles.get("image"),
            label=roles.get("class"),
            box=self._polygon() or box,
            **{role: roles.get(role) for role in ("image_width", "image_height", "split", "difficult")},
            crowd=roles.get("crowd"),
        )

    def _polygon(self) -> list[str]:
        """`x1, y1` to `x4, y4`, or further."""
        by_name = {plain(cell): cell for cell in self.cells}
        numbers = [number for number in range(len(self.cells)) if {f"x{number}", f"y{number}"} <= by_name.keys()]
        if len(numbers) < 3 or "xmin" in by_name:
            return []
        return [by_name[f"{axis}{number}"] for number in numbers for axis in "xy"]

    def form(self, box: list[str]) -> tuple[BoxForm | None, bool]:
        """The form of the box in these columns, and whether their names leave no doubt."""
        if len(box) > 4:
            return "polygon", True
        if len(box) == 1:
            words = re.sub(r"[\W_]", "", box[0].lower())
            hinted = next((form for hint, form in _HINTS.items() if re.search(hint, words)), None)
            return hinted or "xywh", hinted is not None
        for roles, form in _BOXES.items():
            if [self.place(self._roles.get(role)) for role in roles] == list(map(self.place, box)):
                return form, roles[0] == "cx" or roles[::2] == ("xmin", "w")
        return None, False


def _first_rows(text: str) -> Iterator[Header]:
    """Each row that could be the header, under each delimiter."""
    for delimiter in DELIMITERS:
        rows = csv.reader(io.StringIO(text[: 1 << 16], newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            for skipped, cells in enumerate(islice(rows, TITLE_ROWS), 1):
                yield Header([cell.strip() for cell in cells], delimiter, skipped)
        except csv.Error:
            continue


def find_header(text: str, fits: Callable[[Columns], bool]) -> Header | None:
    """The first row whose usual names give columns that fit."""
    return next((header for header in _first_rows(text) if fits(header.guess())), None)


def header_with(text: str, names: list[str]) -> Header | None:
    """The first row that has all these names."""
    return next((header for header in _first_rows(text) if all(header.place(name) >= 0 for name in names)), None)


def first_data_row(text: str) -> Header | None:
    """The first row with four numbers, in columns of their own or in one."""
    for row in _first_rows(text):
        has_list = any(len(re.findall(r"\d+(?:\.\d+)?", cell)) >= 4 and cell[0] in "[(" for cell in row.cells)
        if len(row.cells) > 1 and (has_list or sum(map(is_number, row.cells)) >= 4):
            return row
    return None


def numbered(row: Header) -> Header:
    """The header for a table that has none, and begins with this row."""
    return Header([str(number) for number in range(1, len(row.cells) + 1)], row.delimiter, row.skipped - 1)


def row_above(text: str, row: Header) -> Header | None:
    """The header of a table whose first box is in `row`, if it has one."""
    above = [each for each in _first_rows(text) if each.delimiter == row.delimiter and each.skipped < row.skipped]
    return next((each for each in above if sum(map(bool, each.cells)) > 1 and not is_image(each.cells[0])), None)


def has_numbers(text: str) -> bool:
    return first_data_row(text) is not None


def looks_complete(text: str) -> bool:
    """Whether a header names the image and the box, or the rows begin with an image and have a box."""
    if find_header(text, lambda columns: bool(columns.image and columns.box)):
        return True
    row = first_data_row(text)
    return bool(row and is_image(row.cells[0]) and not row_above(text, row))
