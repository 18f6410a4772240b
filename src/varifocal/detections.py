"""What a detector found in one image."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from PIL import Image

from varifocal.data.images import Picture, Source, as_picture

if TYPE_CHECKING:
    from varifocal.drawing import Sketch

ROWS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """What was found in one image, by falling score. Index it as you would an array: `found[found.scores > 0.5]`."""

    boxes: ndarray  # [n, 4], xyxy in pixels of the upright image
    scores: ndarray  # [n]
    labels: ndarray  # [n], indices into the detector's classes
    names: list[str]  # [n]
    probabilities: ndarray  # [n], the chance that each is right; NaN if the model is not calibrated
    image_size: tuple[int, int]  # width and height
    capped: bool = False  # whether the limit on detections was reached, so that there may be more
    frame: int | None = None  # the image's number in its video, from 0

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | list[int] | list[bool] | ndarray) -> Detections:
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            names=[self.names[row] for row in rows.tolist()],
            probabilities=self.probabilities[rows],
        )

    def __repr__(self) -> str:
        width, height = self.image_size
        counts = ", ".join(f"{count} {name}" for name, count in self.counts().items())
        lines = [f"Detections in {width}x{height} pixels: {counts or 'none'}"]
        shown = self[:ROWS_SHOWN]
        name_width = max(map(len, shown.names), default=0)
        for name, score, box in zip(shown.names, shown.scores, shown.boxes):
            corners = ", ".join(f"{value:.0f}" for value in box)
            lines.append(f"  {name:<{name_width}}  {score:.2f}  [{corners}]")
        if len(self) > ROWS_SHOWN:
            lines.append(f"  and {len(self) - ROWS_SHOWN} more")
        return "\n".join(lines)

    def counts(self) -> dict[str, int]:
        """The number of each class that was found, most frequent first."""
        return dict(Counter(self.names).most_common())

    def to_dicts(self) -> list[dict[str, Any]]:
        """`{"label", "score", "probability", "box"}` for each detection, in plain values that JSON takes."""
        boxes = _rounded(self.boxes, 3)
        scores = _rounded(self.scores, 6)
        probabilities = [None if math.isnan(value) else value for value in _rounded(self.probabilities, 6)]
        return [
            {"label": name, "score": score, "probability": probability, "box": box}
            for name, score, probability, box in zip(self.names, scores, probabilities, boxes)
        ]

    def draw(self, image: Source, *, bgr: bool = False) -> Any:
        """A copy of `image` with the boxes on it: a uint8 array for an array, and a PIL image for anything else.

        With `bgr`, both arrays are in OpenCV's order.
        """
        drawn = self.sketch(self._picture(image, bgr)).image
        if not isinstance(image, ndarray):
            return drawn
        pixels = np.asarray(drawn)
        if bgr:
            pixels = pixels[..., ::-1]
        return pixels.copy()

    def sketch(self, picture: Picture, sides: tuple[int, int] | None = None) -> "Sketch":
        """The drawing behind `draw`. Its long side is brought within `sides`."""
        from varifocal.drawing import Sketch, colour_of, legible

        labels = self.labels.tolist()
        captions = [
            f"{legible(name, label)} {score:.2f}" for name, label, score in zip(self.names, labels, self.scores)
        ]
        sketch = Sketch(picture, sides)
        sketch.boxes(self.boxes, [colour_of(label) for label in labels], captions)
        return sketch

    def crops(self, image: Source) -> list[Any]:
        """Each box's part of `image`: for an array, arrays with its own values; for anything else, PIL images."""
        if isinstance(image, ndarray):
            self._check_size(image.shape[1::-1])
            return [image[window].copy() for window in self._windows()]
        pixels = self._picture(image, bgr=False).pixels
        return [Image.fromarray(pixels[window]) for window in self._windows()]

    def _windows(self) -> list[tuple[slice, slice]]:
        """The rows and the columns that each box touches, and at least one of each."""
        size = np.array(self.image_size)
        starts = np.floor(self.boxes[:, :2]).clip(0, size - 1).astype(int)
        stops = np.ceil(self.boxes[:, 2:]).clip(starts + 1, size).astype(int)
        return [(slice(top, bottom), slice(left, right)) for (left, top), (right, bottom) in zip(starts, stops)]

    def _picture(self, image: Source, bgr: bool) -> Picture:
        picture = as_picture(image, bgr=bgr)
        self._check_size(picture.size)
        return picture

    def _check_size(self, size: tuple[int, ...]) -> None:
        if size != tuple(self.image_size):
            raise ValueError(f"the image's width and height are {size}, but these boxes are for {self.image_size}")


def _rounded(values: ndarray, decimals: int) -> list[Any]:
    return values.astype(np.float64).round(decimals).tolist()
