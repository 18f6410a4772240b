"""The upright box that encloses a shape."""

import math
from collections.abc import Sequence

from numpy import ndarray

type Box = tuple[float, float, float, float]

ENCLOSED = "{}, read as the upright box around it"
ROTATED = ENCLOSED.format("rotated box")
POLYGON = ENCLOSED.format("polygon")


def around_points(values: Sequence[float]) -> Box:
    """`values` is x, y, x, y and so on."""
    xs = values[0::2]
    ys = values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_rotated(box: Sequence[float], radians: float, pivot: tuple[float, float] | None = None) -> Box:
    """`box` is turned clockwise, as seen in the image, about `pivot` or else about its centre."""
    if not math.isfinite(radians):
        return math.nan, math.nan, math.nan, math.nan
    left, top, right, bottom = box
    x, y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos = math.cos(radians)
    sin = math.sin(radians)
    points = []
    for dx in left - x, right - x:
        for dy in top - y, bottom - y:
            points += [round(x + dx * cos - dy * sin, 9), round(y + dx * sin + dy * cos, 9)]
    return around_points(points)


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, radians: float = 0) -> Box:
    cos = math.cos(radians)
    sin = math.sin(radians)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return around_centre(x, y, width, height)


def to_corners(values: ndarray, form: str) -> None:
    """Turn [n, 4] values, in place, from a layout's form of box to `xyxy`."""
    if form == "yxyx":
        values[:] = values[:, [1, 0, 3, 2]]
    for axis in 0, 1:  # by column, which is faster than by pairs of them
        if form == "cxcywh":
            values[:, axis] -= values[:, axis + 2] / 2
        if form in ("xywh", "cxcywh"):
            values[:, axis + 2] += values[:, axis]
