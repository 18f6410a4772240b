"""Finding a font for any script, and setting text in it."""

import re
import unicodedata
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, features

# The scripts of South and South-East Asia, whose letters join and change places.
_JOINING = re.compile("[\u0900-\u0dff\u0f00-\u109f\u1780-\u17ff]")


def can_write(text: str) -> bool:
    if _needs_shaping(text) and not features.check("raqm"):
        return False
    return all(path is not None for _, path in _runs(text))


@lru_cache(4096)
def rendered(text: str, size: int) -> Image.Image:
    """A mask of one line of text. Its height depends on `size` alone."""
    ascent, descent = _font(_default_path(), size).getmetrics()
    runs = [(run, _font(path or _default_path(), size)) for run, path in _runs(text)]
    widths = [font.getlength(run) for run, font in runs]
    mask = Image.new("L", (round(sum(widths)) + 1, ascent + descent))
    pen = ImageDraw.Draw(mask)
    left = 0.0
    for (run, font), width in zip(runs, widths):
        pen.text((left, ascent), run, 255, font, anchor="ls")
        left += width
    return mask


def _needs_shaping(text: str) -> bool:
    return _is_right_to_left(text) or bool(_JOINING.search(text))


def _is_right_to_left(text: str) -> bool:
    return any(unicodedata.bidirectional(character) in ("R", "AL") for character in text)


def _runs(text: str) -> list[tuple[str, str | None]]:
    """Parts of `text`, and a font file for each. Right-to-left text stays whole, which keeps its words in order."""
    path = _path_for(text)
    if path or _is_right_to_left(text):
        return [(text, path)]
    return [(run, _path_for(run)) for run in re.findall(r"[ -~]+|[^ -~]+", text)]


@lru_cache(4096)
def _path_for(text: str) -> str | None:
    if text.isascii() or _covers(_default_path(), text):
        return _default_path()
    return next((path for path in _system_paths() if _covers(path, text)), None)


def _covers(path: str, text: str) -> bool:
    from matplotlib.ft2font import FT2Font

    visible = [character for character in text if unicodedata.category(character) != "Cf"]
    try:
        font = FT2Font(path)
    except OSError, RuntimeError:  # a damaged or unsupported file
        return False
    return font.scalable and all(font.get_char_index(ord(character)) for character in visible)


@cache
def _default_path() -> str:
    # Pillow's own font has no accents. Matplotlib ships one that does, and need not be imported for it.
    package: Any = find_spec("matplotlib")
    return str(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _system_paths() -> list[str]:
    """Plain sans-serif fonts first."""
    from matplotlib.font_manager import findSystemFonts

    def rank(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return bool(re.search("bold|italic|oblique|light|thin|black", name)), "sans" not in name, path

    # A font of last resort claims every character, and shows a box for each.
    return sorted((path for path in findSystemFonts() if "lastresort" not in path.lower()), key=rank)


@lru_cache(256)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
