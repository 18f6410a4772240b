"""Boxes and their captions on a picture."""

import colorsys
import re
import warnings
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy import ndarray
from PIL import Image, ImageDraw

from varifocal import fonts
from varifocal.data.images import Picture

Colour = tuple[int, int, int]
LONGEST_NAME = 60  # characters


@cache
def colour_of(label: int) -> Colour:
    """Light enough for black text, and far in hue from the labels next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.13 + label * 0.381966) % 1, 0.62, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def legible(name: str, label: int) -> str:
    """A class's name for a caption, or its number if this system cannot draw the name."""
    if fonts.can_write(" ".join(name.split())):
        return name
    warnings.warn(
        f"class {name} is drawn as #{label}. To draw its name, install a font for its script, and FriBiDi "
        "(on Debian: fonts-noto-core, fonts-noto-cjk and libfribidi0)",
        stacklevel=1,
    )
    return f"#{label}"


class Sketch:
    """A picture whose long side is brought within `sides`. Boxes are given in the original's pixels."""

    def __init__(self, picture: Picture, sides: tuple[int, int] | None = None) -> None:
        self.scale = 1.0
        if sides:
            self.scale = float(np.clip(max(picture.size), *sides)) / max(picture.size)
        width, height = (max(1, round(side * self.scale)) for side in picture.size)
        method = cv2.INTER_AREA if 2 * width < picture.pixels.shape[1] else cv2.INTER_LINEAR
        self.image = Image.fromarray(cv2.resize(picture.pixels, (width, height), interpolation=method))
        self.pen = ImageDraw.Draw(self.image)

    def boxes(
        self, boxes: ndarray, colours: Sequence[Colour], captions: Sequence[str] = (), *, thin: bool = False
    ) -> None:
        """Earlier boxes end up on top."""
        if not len(boxes):
            return
        corners = np.sort((boxes * self.scale).reshape(-1, 2, 2), axis=1)
        scaled = corners.reshape(-1, 4).round().astype(int).tolist()
        typical_width = float(np.median([right - left for left, _, right, _ in scaled]))
        font_size = round(max(11, min(max(self.image.size) / 45, typical_width / 5)))
        line_width = 1 if thin else max(2, font_size // 8)
        for box, colour in reversed(list(zip(scaled, colours))):
            self.pen.rectangle(box, outline=colour, width=line_width)
        for box, colour, caption in reversed(list(zip(scaled, colours, captions))):
            if caption.strip():
                self._caption(caption, box[0], box[1], colour, font_size)

    def dots(self, points: ndarray, colour: Colour) -> None:
        for x, y in (points * self.scale).tolist():
            self.pen.circle((x, y), 5, fill=colour, outline="black")

    def _caption(self, text: str, left: int, bottom: int, colour: Colour, font_size: int) -> None:
        # Names and scores are set apart, as pasting remembered ones is ten times as fast as setting each caption.
        parts = re.split(r" (?=\d\.\d+$)", " ".join(text.split()))
        masks = [fonts.rendered(part[:LONGEST_NAME], font_size) for part in parts]
        gap = font_size // 3
        width = sum(mask.width + gap for mask in masks)
        height = masks[0].height
        x = max(0, min(left, self.image.width - width))
        y = max(0, bottom - height)
        self.pen.rectangle((x, y, x + width, y + height), fill=colour)
        for mask in masks:
            self.image.paste(0, (x + 2, y), mask)
            x += mask.width + gap
