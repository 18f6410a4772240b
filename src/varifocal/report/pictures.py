"""The report's pictures, as JPEG for `<img>`."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from varifocal.data.images import Levels, Picture, read_image
from varifocal.drawing import Colour, Sketch
from varifocal.records import DataError, Split

TRUTH, RIGHT, WRONG, MISSED = (255, 255, 255), (90, 230, 120), (255, 160, 60), (255, 110, 200)
WHOLE_SIDE, CLOSE_UP_SIDE, DECODED_SIDE = 640, 280, 2000
Layer = tuple[ndarray, Colour, Sequence[str]]  # boxes, their colour and their captions


class Pictures:
    def __init__(self, split: Split, levels: Levels | None) -> None:
        self.split, self.levels = split, levels

    def _read(self, image: int) -> Picture:
        try:
            return read_image(self.split.paths[image], self.levels, long_side=DECODED_SIDE)
        except DataError:  # a results file is scored with or without each picture, so draw on grey
            width, height = self.split.sizes[image].clip(32).tolist()
            return Picture(np.full((math.ceil(256 * height / width), 256, 3), 128, np.uint8), (width, height))

    def whole(self, image: int, layers: Sequence[Layer]) -> str:
        return _address(Sketch(self._read(image), (WHOLE_SIDE, WHOLE_SIDE)), layers, np.zeros(2))

    def close_up(self, image: int, layers: Sequence[Layer], dots: ndarray | None = None) -> str:
        """A square around the first layer's box."""
        pixels, size = self._read(image)
        box, reduction = layers[0][0].ravel(), pixels.shape[1] / size[0]
        side = np.minimum(max(1.8 * (box[2:] - box[:2]).max(), 32), size)
        corner = ((box[:2] + box[2:] - side) / 2).clip(0, size - side)
        (left, top), (width, height) = (corner * reduction).astype(int), np.ceil(side * reduction).astype(int)
        crop = Picture(pixels[top : top + height, left : left + width], (width / reduction, height / reduction))
        sketch, origin = Sketch(crop, (CLOSE_UP_SIDE, CLOSE_UP_SIDE)), np.array([left, top]) / reduction
        return _address(sketch, layers, origin, dots)


def _address(sketch: Sketch, layers: Sequence[Layer], origin: ndarray, dots: ndarray | None = None) -> str:
    for boxes, colour, captions in layers:
        moved = boxes.reshape(-1, 4) - np.tile(origin, 2)
        sketch.boxes(moved, [colour] * len(moved), captions, thin=colour == TRUTH)
    if dots is not None:
        sketch.dots(dots - origin, WRONG)
    contents = io.BytesIO()
    sketch.image.save(contents, "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(contents.getvalue()).decode()
