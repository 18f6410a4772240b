"""Testing one pair of images: lay one over the other, and compare their detail and their objects."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import SIDE
from varifocal.overlaps import areas, intersections, ious

MARGIN = 6  # pixels of the thumbnail that alignment leaves out, as a rotation fills the corners with black
CELL = 6  # pixels on a side of the cells in which detail is compared
MIN_FIT = 0.75  # correlation, once aligned
MIN_CELL_CORRELATION = 0.7
NOISE = 0.5  # variance, in grey levels, that keeps two blank cells from agreeing
IMAGE_NOISE = 0.01  # the same for whole images, whose detail may be faint and in one place
SAME_OBJECT_IOU = 0.4
SAME_PIXELS = 3  # grey levels
UNMOVED = 0.12  # the most that any entry of the transform differs from the identity's

# From coordinates of -1 to 1, to the thumbnail's pixels.
_TO_PIXELS = np.array([[SIDE / 2, 0, (SIDE - 1) / 2], [0, SIDE / 2, (SIDE - 1) / 2], [0, 0, 1]])
_FROM_PIXELS = np.linalg.inv(_TO_PIXELS)
_FROM_CROP = np.array([[1.0, 0, MARGIN], [0, 1, MARGIN], [0, 0, 1]])
_TO_CROP = np.linalg.inv(_FROM_CROP)
_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 2e-3)
_NO_MASK: Any = None  # which OpenCV takes, though its type stubs do not


class Sample(NamedTuple):
    thumbnail: ndarray
    boxes: ndarray  # from -1 to 1
    labels: ndarray


class Overlay:
    """The first image, warped to lie over the second."""

    def __init__(self, first: Sample, second: Sample, transform: ndarray) -> None:
        self.first = first
        self.second = second
        self.transform = transform  # from the second's coordinates to the first's
        self.warped = cv2.warpAffine(
            first.thumbnail.astype(np.float32),
            (_TO_PIXELS @ transform @ _FROM_PIXELS)[:2],
            (SIDE, SIDE),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def is_unmoved(self) -> bool:
        return bool(np.abs(self.transform - np.eye(3)).max() <= UNMOVED)

    def compare_detail(self) -> tuple[float, float]:
        """Where both images reach: the correlation of their fine detail, and the share of cells in which it agrees."""
        one = _detail(self.warped)
        other = _detail(self.second.thumbnail.astype(np.float32))
        cells = SIDE // CELL
        products = cv2.resize(
            cv2.merge([one * other, one * one, other * other]), (cells, cells), None, 0, 0, cv2.INTER_AREA
        )
        covered = np.abs(_CELL_CENTRES @ self.transform[:2].T).max(1) < 1 - 0.5 / cells
        if covered.mean() < 0.4:
            return 0.0, 0.0
        shared, one_energy, other_energy = products.reshape(-1, 3)[covered].T
        by_cell = shared / np.sqrt((one_energy + NOISE) * (other_energy + NOISE))
        overall = shared.mean() / np.sqrt((one_energy.mean() + IMAGE_NOISE) * (other_energy.mean() + IMAGE_NOISE))
        return float(overall), float((by_cell >= MIN_CELL_CORRELATION).mean())

    def compare_objects(self) -> tuple[int, int]:
        """How many boxes of the two images have a counterpart in the other, and how many mark a real change."""
        moved = _move_boxes(self.first.boxes, np.linalg.inv(self.transform))
        same_class = self.first.labels[:, None] == self.second.labels
        pairs = same_class & (ious(moved, self.second.boxes) >= SAME_OBJECT_IOU)
        matched = np.concatenate([pairs.any(1), pairs.any(0)])
        alone = np.concatenate([moved, self.second.boxes])[~matched]
        frame = np.array([[-1.0, -1, 1, 1]])
        common = _move_boxes(frame, np.linalg.inv(self.transform)).clip(-1, 1)
        alone = alone[intersections(alone, common) > 0.7 * areas(alone)]  # a crop may have cut the others off
        # Where only the labels differ, nothing has changed.
        difference = np.abs(self.warped - self.second.thumbnail)
        corners = ((alone.clip(-1, 0.999) + 1) * SIDE / 2).astype(int)
        changed = sum(difference[y1 : y2 + 1, x1 : x2 + 1].max() > SAME_PIXELS for x1, y1, x2, y2 in corners.tolist())
        return int(matched.sum()), int(changed)


def align(first: Sample, second: Sample, guess: ndarray) -> Overlay | None:
    """Refine the guess by maximising the enhanced correlation coefficient. `None` if the images do not fit."""
    template = second.thumbnail[MARGIN:-MARGIN, MARGIN:-MARGIN]
    warp = (_TO_PIXELS @ guess @ _FROM_PIXELS @ _FROM_CROP)[:2].astype(np.float32)
    try:
        fit, warp = cv2.findTransformECC(template, first.thumbnail, warp, cv2.MOTION_AFFINE, _CRITERIA, _NO_MASK, 3)
    except cv2.error:  # it did not converge
        return None
    transform = _FROM_PIXELS @ np.vstack([warp, [0, 0, 1]]) @ _TO_CROP @ _TO_PIXELS
    if not (fit >= MIN_FIT and 0.35 < abs(np.linalg.det(transform)) < 3):
        return None
    return Overlay(first, second, transform)


def _detail(pixels: ndarray) -> ndarray:
    return cv2.GaussianBlur(pixels, (3, 3), 0.6) - cv2.GaussianBlur(pixels, (9, 9), 2)


def _move_boxes(boxes: ndarray, transform: ndarray) -> ndarray:
    """The upright boxes around the transformed ones."""
    linear = transform[:2, :2]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ linear.T + transform[:2, 2]
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(linear).T
    return np.hstack([centres - halves, centres + halves])


_STEPS = (2 * np.arange(SIDE // CELL) + 1) * CELL / SIDE - 1
_CELL_CENTRES = np.array([(x, y, 1) for y in _STEPS for x in _STEPS])
