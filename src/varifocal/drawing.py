"""Boxes and their captions on a picture."""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy import ndarray
from PIL import Image, ImageDraw, ImageFont

from varifocal.data.images import Picture

Colour = tuple[int, int, int]


@cache
def colour_of(label: int) -> Colour:
    """Light enough for black text, and far in hue from the labels next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.13 + label * 0.381966) % 1, 0.62, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents. Matplotlib ships one that does, and need not be imported for it.
    package: Any = find_spec("matplotlib")
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


@lru_cache(4096)
def _word(text: str, size: int) -> Image.Image:
    """Pasting kept words is ten times as fast as setting each caption."""
    font = _font(size)
    mask = Image.new("L", (round(font.getlength(text + " ")), sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask


class Sketch:
    """A picture whose long side is brought within `sides`. Boxes are given in the original's pixels."""

    def __init__(self, picture: Picture, sides: tuple[int, int]) -> None:
        self.scale = float(np.clip(max(picture.size), *sides)) / max(picture.size)
        width, height = (max(1, round(side * self.scale)) for side in picture.size)
        method = cv2.INTER_AREA if 2 * width < picture.pixels.shape[1] else cv2.INTER_LINEAR
        self.image = Image.fromarray(cv2.resize(picture.pixels, (width, height), interpolation=method))
        self.pen = ImageDraw.Draw(self.image)

    def boxes(
        self, boxes: ndarray, colours: Sequence[Colour], captions: Sequence[str] = (), *, thin: bool = False
    ) -> None:
        """Earlier boxes end up on top."""
        scaled = np.sort((boxes * self.scale).reshape(-1, 2, 2), 1).reshape(-1, 4).round().astype(int).tolist()
        typical = float(np.median([right - left for left, _, right, _ in scaled])) if scaled else 0
        size = round(max(11, min(max(self.image.size) / 45, typical / 5)))
        for box, colour in reversed(list(zip(scaled, colours))):
            self.pen.rectangle(box, outline=colour, width=1 if thin else max(2, size // 8))
        for (left, top, _, _), colour, caption in reversed(list(zip(scaled, colours, captions))):
            if words := [_word(word, size) for word in caption[:60].split()]:
                width, height = sum(word.width for word in words), words[0].height
                x, y = max(0, min(left, self.image.width - width)), max(0, top - height)
                self.pen.rectangle((x, y, x + width, y + height), fill=colour)
                for word in words:
                    self.image.paste(0, (x + 2, y), word)
                    x += word.width

    def dots(self, points: ndarray, colour: Colour) -> None:
        for x, y in (points * self.scale).tolist():
            self.pen.circle((x, y), 5, fill=colour, outline="black")
