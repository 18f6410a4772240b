"""The rows of YOLO label files. Only the count and the values of a row's numbers tell what they are."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from varifocal.data import shapes
from varifocal.data.account import unsettled
from varifocal.data.text import read_text
from varifocal.records import DataError

FILES_SAMPLED = 200
SLACK = 0.02  # of the image, by which a keypoint may lie outside its box, or a box outside the image

type Row = tuple[int, float, list[float]]  # the line's number, the class, and the other values


def rows_of(path: str) -> Iterator[Row]:
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0]
        fields = line.split()
        if "," in line or ";" in line:
            fields = _fields_with_commas(line.strip())
        if not any(fields):
            continue
        try:
            number, *values = map(float, fields)
        except ValueError:
            raise DataError(f"{path}, line {line_number}: expected numbers, but found {line.strip()[:80]!r}") from None
        if len(values) < 4:
            raise DataError(f"{path}, line {line_number}: expected a class and 4 numbers, not {len(fields)} values")
        yield line_number, number, values


def _fields_with_commas(line: str) -> list[str]:
    """Commas are decimal marks if something else separates enough values."""
    spaced = [field.strip(",;") for field in re.split(r"[\s;]+", line)]
    if len(spaced) >= 5:
        return [field.replace(",", ".") for field in spaced]
    return re.split(r"[\s,;]+", line.strip(",;"))


def boxes_with_extras(files: Sequence[str]) -> dict[int, str]:
    """The count of values in rows that are a box and something more, with what that is. A sample of files tells.

    Polygons vary in length, and their points are not bound to a box or to whole numbers.
    """
    sample = files[:: max(1, math.ceil(len(files) / FILES_SAMPLED))]
    long_rows = [(path, *row) for path in sample for row in rows_of(path) if len(row[2]) > 5]
    if len({len(values) for *_, values in long_rows}) != 1:
        return {}
    values = np.array([values for *_, values in long_rows])
    count = values.shape[1]
    if count == 6 and (values[:, 5] % 1 == 0).all() and (values[:, 4] <= 1).all():
        return {count: "a score and a track's id"}
    if count % 3 == 1 and (count % 2 or np.isin(values[:, 6::3], (0, 1, 2)).all() or _are_keypoints(values, 3)):
        return {count: "keypoints"}
    if count % 2 == 0 and _are_keypoints(values, 2):
        path, line_number = long_rows[0][:2]
        message = f"{path}, line {line_number}: the rows look like a box with keypoints, but could be polygons"
        raise unsettled(message, "`kpt_shape` in data.yaml, or `box: cxcywh` or `box: polygon`")
    return {}


def _are_keypoints(values: np.ndarray, step: int) -> bool:
    """Whether the first four values make a box in the image, and the points after them lie in it."""
    if values.shape[1] == 8 and np.allclose(values[:, :2] + values[:, 4:6], values[:, 2:4] + values[:, 6:], atol=SLACK):
        return False  # the corners of rotated boxes
    centres = values[:, None, :2]
    halves = values[:, None, 2:4] / 2
    points = np.stack([values[:, 4::step], values[:, 5::step]], axis=2)
    is_in_image = (abs(centres - 0.5) + halves <= 0.5 + SLACK).all((1, 2))
    is_inside = (abs(points - centres) <= halves + SLACK).all(2)
    is_unseen = (points <= 0).all(2)
    return bool(is_in_image.mean() >= 0.9 and (is_inside | is_unseen).mean() >= 0.9)


def polygon_box(values: list[float], where: str, *, is_stated: bool) -> shapes.Box:
    """A last odd value is a score, if the layout states that these are polygons."""
    if len(values) % 2 and not is_stated:
        message = f"{where}: expected a class and 4 numbers, or a polygon's points, not {len(values) + 1} values"
        setting = "`box: cxcywh` (with `angles` if the fifth number is one) or `box: polygon` to ignore the rest,"
        raise unsettled(message, setting)
    return shapes.around_points(values[: len(values) // 2 * 2])
