"""The report's pictures, as JPEG for `<img>`."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.images import Levels, Picture, read_image
from varifocal.drawing import Colour, Sketch
from varifocal.records import DataError, Split

WHITE = (255, 255, 255)
GREEN = (90, 230, 120)
ORANGE = (255, 160, 60)
PINK = (255, 110, 200)
WHOLE_SIDE = 640
CLOSE_UP_SIDE = 280
DECODED_SIDE = 2000
CONTEXT = 1.8  # a close-up's side, as a multiple of its box's


class Layer(NamedTuple):
    boxes: ndarray
    colour: Colour
    captions: Sequence[str] = ()


@dataclass(frozen=True)
class Pictures:
    split: Split
    levels: Levels | None

    def whole(self, image: int, layers: Sequence[Layer]) -> str:
        sketch = Sketch(self._read(image), (WHOLE_SIDE, WHOLE_SIDE))
        return _data_url(sketch, layers, origin=np.zeros(2))

    def close_up(self, image: int, layers: Sequence[Layer], dots: ndarray | None = None) -> str:
        """A square around the first layer's box."""
        pixels, size = self._read(image)
        box = layers[0].boxes.ravel()
        sides = np.minimum(max(CONTEXT * (box[2:] - box[:2]).max(), 32), size)
        corner = ((box[:2] + box[2:] - sides) / 2).clip(0, size - sides)

        reduction = pixels.shape[1] / size[0]  # at which the image was decoded
        left, top = (corner * reduction).astype(int)
        width, height = np.ceil(sides * reduction).astype(int)
        crop = Picture(pixels[top : top + height, left : left + width], (width / reduction, height / reduction))
        sketch = Sketch(crop, (CLOSE_UP_SIDE, CLOSE_UP_SIDE))
        return _data_url(sketch, layers, np.array([left, top]) / reduction, dots)

    def _read(self, image: int) -> Picture:
        try:
            return read_image(self.split.paths[image], self.levels, long_side=DECODED_SIDE)
        except DataError:  # a results file is scored with or without each picture, so draw on grey
            width, height = self.split.sizes[image].clip(32).tolist()
            return Picture(np.full((math.ceil(256 * height / width), 256, 3), 128, np.uint8), (width, height))


def _data_url(sketch: Sketch, layers: Sequence[Layer], origin: ndarray, dots: ndarray | None = None) -> str:
    for boxes, colour, captions in layers:
        moved = boxes.reshape(-1, 4) - np.tile(origin, 2)
        sketch.boxes(moved, [colour] * len(moved), captions, thin=colour == WHITE)
    if dots is not None:
        sketch.dots(dots - origin, ORANGE)
    contents = io.BytesIO()
    sketch.image.save(contents, "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(contents.getvalue()).decode()
