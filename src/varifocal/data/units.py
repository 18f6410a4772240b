"""What the four numbers of a box mean, where a format leaves that open or people often break its rule."""

import math
from collections.abc import Mapping

import numpy as np
from numpy import ndarray

from varifocal.data import shapes
from varifocal.data.account import Account, unsettled
from varifocal.data.images import read_header
from varifocal.data.labels import Labels
from varifocal.data.layout import BoxForm, Part, Units
from varifocal.overlaps import areas
from varifocal.records import DataError

LARGEST_FRACTION = 1.5  # boxes overshoot their image, but not by half of it
MIXED_SHARE = 0.1  # from this share of boxes within the first pixel, they are no accident
BOXES_TRIED = 200
OVERSHOOT = 0.05  # of the image's side; less is a careless hand


def interpret(labels: Labels, part: Part, form: BoxForm, *, is_sure: bool = True, is_usual: bool = True) -> None:
    """Turn packed labels' values into corners, in pixels or fractions, and record in `part` how they were read.

    `form` holds unless the part states one. If it `is_sure`, the file says so. If it `is_usual`, the format does.
    """
    if not len(labels.boxes):
        return
    source = labels.sources[labels.images[0]]
    part.units = part.units or _units(labels.boxes, source)
    if part.units == "percent":
        labels.boxes /= 100
    labels.fractions = part.units != "pixels"
    if labels.fractions:
        labels.areas = None
    if part.box is None:
        _check_form(labels, form, source, is_sure, is_usual)
        part.box = form
    shapes.to_corners(labels.boxes, part.box)


def _units(values: ndarray, source: str) -> Units:
    small = values[(values[:, 2] <= LARGEST_FRACTION) & (values[:, 3] <= LARGEST_FRACTION)]
    small = small[(small[:, :2] <= LARGEST_FRACTION).all(1)]
    fractional = int((small % 1 > 0).any(1).sum())
    if not fractional:
        return "pixels"
    if not (values > LARGEST_FRACTION).any():
        return "fractions"
    if fractional >= MIXED_SHARE * len(values):
        message = f"{source}: {fractional} of {len(values)} boxes look like fractions of the image, and others pixels"
        raise unsettled(message, "`units: pixels` or `units: fractions`, or mend the rows,")
    return "pixels"


def _check_form(labels: Labels, form: BoxForm, source: str, is_sure: bool, is_usual: bool) -> None:
    """Stop if the boxes make better sense in another form. A sample shows that."""
    rows = np.arange(0, len(labels.boxes), math.ceil(len(labels.boxes) / BOXES_TRIED))
    values = labels.boxes[rows]
    in_order = (values[:, 2:] > values[:, :2]).all(1)
    if form == "xyxy":
        # Sizes under the names of corners are smaller than the first corner about half of the time.
        inverted = (values[:, 2:] < values[:, :2]).any(1)
        are_many = inverted.sum() >= 5 and inverted.mean() > 0.3
        if not is_sure and (are_many or (inverted.any() and not is_usual)):
            message = f"{source}: boxes end before they begin, so the last two numbers may be sizes"
            raise unsettled(message, "`box: xywh` or `box: xyxy`")
    if form != "xywh" or is_sure:
        return
    if in_order.all() and labels.areas is not None:
        areas_as_corners = areas(values)
        if np.allclose(labels.areas[rows], areas_as_corners, rtol=1e-3) and values[:, :2].any():
            message = f"{source}: by their areas, the boxes hold two corners and not a corner and a size"
            raise unsettled(message, "`box: xyxy` or `box: xywh`")
    if len(values) < 2:
        return
    may_be_centres = (values[:, :2] - values[:, 2:] / 2 >= -(0.01 if labels.fractions else 1)).all()
    if not in_order.all() and not may_be_centres:
        return

    limits = _image_sizes(labels, labels.images[rows])

    def overshooting(ends: ndarray) -> int:
        return int((ends > limits * (1 + OVERSHOOT)).any(1).sum())

    as_given = overshooting(values[:, :2] + values[:, 2:])
    if in_order.all() and not overshooting(values[:, 2:]) and (as_given or not is_usual):
        message = f"{source}: the boxes may hold two corners, or a corner and a size"
        raise unsettled(message, "`box: xyxy` or `box: xywh`")
    is_telling = as_given >= (1 if labels.fractions else 3) and as_given >= 0.02 * len(values)
    if may_be_centres and is_telling and not overshooting(values[:, :2] + values[:, 2:] / 2):
        message = f"{source}: the boxes fit their images only if x and y are the centre, not the top left corner"
        raise unsettled(message, "`box: cxcywh` or `box: xywh`")


def check_centres(boxes: ndarray, source: str) -> None:
    """Stop if boxes in fractions, which were read from centres and sizes, fit their images only in another form."""
    is_outside = ((boxes < -OVERSHOOT) | (boxes > 1 + OVERSHOOT)).any(1)
    if is_outside.sum() < 3 or is_outside.mean() < 0.2:
        return
    firsts = (boxes[:, :2] + boxes[:, 2:]) / 2
    lasts = boxes[:, 2:] - boxes[:, :2]
    if (lasts > firsts).all() or (firsts + lasts <= 1.01).all():
        message = f"{source}: many boxes reach out of their images, but would fit if they began with a corner"
        raise unsettled(message, "`box: xyxy`, `xywh` or `cxcywh`")


def _image_sizes(labels: Labels, images: ndarray) -> ndarray:
    """In the labels' units, and infinite where unknown."""
    if labels.fractions:
        return np.ones((len(images), 2))
    return np.array([pixel_size(labels, image) or (np.inf, np.inf) for image in images.tolist()])


def pixel_size(labels: Labels, image: int) -> tuple[float, float] | None:
    """As the labels declare it, or else as the image has it."""
    if min(labels.sizes[image]) > 0:
        return labels.sizes[image]
    try:
        return read_header(labels.paths[image]).size if labels.found[image] else None
    except DataError:  # it is reported with the other images
        return None


def rotate(labels: Labels, part: Part, angles: Mapping[int, float], name: str, account: Account) -> None:
    """Enclose the boxes that are turned about their centres. `angles` is by row, and `name` says where they stand."""
    angles = {row: angle for row, angle in angles.items() if angle and math.isfinite(angle)}
    if not angles or part.angles == "ignore":
        return
    source = labels.sources[labels.images[next(iter(angles))]]
    if part.angles is None:
        message = f"{source}: {name} turns the boxes, but its unit is not known"
        raise unsettled(message, "`angles: degrees`, `radians` (both about the centre) or `ignore`")
    for row, angle in angles.items():
        # An angle holds in pixels, whatever the image's shape.
        scale = np.ones(4)
        if labels.fractions:
            scale = np.tile(pixel_size(labels, labels.images[row]) or (1, 1), 2)
        radians = math.radians(angle) if part.angles == "degrees" else angle
        labels.boxes[row] = shapes.around_rotated((labels.boxes[row] * scale).tolist(), radians) / scale
    account.count("shape", source, shapes.ROTATED, len(angles), used=True)
