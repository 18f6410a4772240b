"""A model's memory of the images that it was trained on, and of those that were held out."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import read_thumbnails, shrink
from varifocal.records import Split

GRID = 6
PIXEL_BYTES = GRID * GRID
MARK_BYTES = PIXEL_BYTES + 5
SAME = 2  # grey levels by which saving an image again may move a cell
SAME_ON_AVERAGE = 0.25  # and all cells, for the pixels to decide alone
CORNER_STEPS = 2048  # across an image; a mark keeps the lowest byte of each mean corner
LOOK_ALIKE = 12  # within this, pictures from a fixed camera differ only in their objects


@dataclass(frozen=True)
class ImageMemory:
    """A mark for each image: the brightness of a 6x6 grid, the number of its boxes, and their mean corners.

    Marks hold no file names, and survive moving, renaming, converting, resizing and saving again. Their order is that
    of the training split as it was loaded, which lets a resumed run take the same images.
    """

    marks: str = field(repr=False)  # Base64
    held_out: list[int] = field(default_factory=list)  # those used for validation
    left_out: list[int] = field(default_factory=list)  # those not trained on, as the validation split has them too
    leaked: list[int] = field(default_factory=list)  # the validation images, in their order, with a near-copy in train

    def __post_init__(self) -> None:
        count = len(self._array())
        if not all(0 <= image < count for image in (*self.held_out, *self.left_out)):
            raise ValueError("the memory of the training images is damaged")

    @classmethod
    def of(
        cls,
        split: Split,
        thumbnails: ndarray,
        *,
        held_out: Iterable[int] = (),
        left_out: Iterable[int] = (),
        leaked: Iterable[int] = (),
    ) -> ImageMemory:
        marks = _encode(marks_of(split, thumbnails))
        return cls(marks, list(map(int, held_out)), list(map(int, left_out)), list(map(int, leaked)))

    @property
    def trained_count(self) -> int:
        return len(self._trained())

    def including(self, earlier: ImageMemory | None) -> ImageMemory:
        """For a fine-tuned model, which has also learnt from what its starting point was trained on."""
        if earlier is None:
            return self
        own = set(map(bytes, self._array()[self._trained()]))
        inherited = [mark for mark in earlier._array()[earlier._trained()] if bytes(mark) not in own]
        return replace(self, marks=_encode(np.vstack([self._array(), *inherited])))

    def find_held_out(self, pool: Split) -> ndarray:
        """The indices of the images in `pool` that were held out."""
        # They are usually where they were, and then no other image need be decoded.
        if self.held_out and max(self.held_out) < len(pool):
            same_places = pool.subset(self.held_out)
            marks = marks_of(same_places, read_thumbnails(same_places.paths))
            if np.array_equal(marks, self._array()[self.held_out]):
                return np.array(self.held_out)
        _, held_out = self.recognise(pool, read_thumbnails(pool.paths))
        return np.flatnonzero(held_out)

    def recognise(self, split: Split, thumbnails: ndarray) -> tuple[ndarray, ndarray]:
        """For each image, whether it was trained on, and whether it was held out."""
        remembered = self._array().astype(np.int16)
        was_trained = np.zeros(len(remembered), bool)
        was_trained[self._trained()] = True
        was_held_out = np.zeros(len(remembered), bool)
        was_held_out[self.held_out] = True

        # Only marks of about the same brightness need be compared.
        brightness = remembered[:, :PIXEL_BYTES].mean(1)
        order = np.argsort(brightness)
        brightness = brightness[order]
        trained = np.zeros(len(split), bool)
        held_out = np.zeros(len(split), bool)
        rounding = 1 + 0.5 * CORNER_STEPS / _extents(split)  # a format may keep only whole pixels
        for image, mark in enumerate(marks_of(split, thumbnails).astype(np.int16)):
            start, stop = brightness.searchsorted(mark[:PIXEL_BYTES].mean() + np.array([-SAME, SAME]))
            nearby = order[start:stop]
            matches = nearby[_matching(mark, remembered[nearby], rounding[image])]
            trained[image] = was_trained[matches].any()
            held_out[image] = was_held_out[matches].any()
        return trained, held_out

    def _array(self) -> ndarray:
        return np.frombuffer(base64.b64decode(self.marks), np.uint8).reshape(-1, MARK_BYTES)

    def _trained(self) -> ndarray:
        return np.delete(np.arange(len(self._array())), self.held_out + self.left_out)


def marks_of(split: Split, thumbnails: ndarray) -> ndarray:
    """[n, MARK_BYTES], uint8."""
    counts = np.diff(split.starts)
    images = split.box_images()
    corners = split.boxes / _extents(split)[images]
    sums = np.zeros((len(split), 4))
    np.add.at(sums, images, corners)
    mean_corners = CORNER_STEPS * sums / np.maximum(counts, 1)[:, None]
    cells = shrink(thumbnails, GRID).reshape(len(split), PIXEL_BYTES)
    return (np.column_stack([cells, counts, mean_corners]).round() % 256).astype(np.uint8)


def _extents(split: Split) -> ndarray:
    """[n, 4]: each image's width and height, twice."""
    return np.tile(np.maximum(split.sizes, 1), 2)


def _matching(mark: ndarray, remembered: ndarray, corner_tolerances: ndarray) -> ndarray:
    """Which of the remembered marks are of this picture."""
    differences = np.abs(remembered - mark)
    cells = differences[:, :PIXEL_BYTES]
    corners = differences[:, PIXEL_BYTES + 1 :]
    corners = np.minimum(corners, 256 - corners)
    same_boxes = (differences[:, PIXEL_BYTES] == 0) & (corners <= corner_tolerances).all(1)
    distances = cells.max(1)
    is_plain = np.ptp(mark[:PIXEL_BYTES]) <= LOOK_ALIKE
    if is_plain or (distances <= LOOK_ALIKE).sum() > 1:
        return (distances <= SAME) & same_boxes
    # The grid tells this picture from all others, so its labels may have been corrected since.
    return (distances <= SAME) & (same_boxes | (cells.mean(1) <= SAME_ON_AVERAGE))


def _encode(marks: ndarray) -> str:
    return base64.b64encode(marks.tobytes()).decode()
