"""The one image loader, for training and for prediction."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from os.path import splitext
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from PIL import ExifTags, Image

from varifocal.records import DataError

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"})
MAX_PIXELS = 175_000_000  # just under what Pillow accepts
_FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"  # none of which starts another program
Levels = tuple[float, float]  # the values that stand for black and white in an image of more than 8 bits

# For each EXIF orientation: whether to mirror x, to mirror y, and then to swap the axes.
ORIENTATIONS = {
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}
_UPRIGHT = False, False, False


class Header(NamedTuple):
    size: tuple[int, int]  # width and height when upright
    orientation: int
    deep: bool  # more than 8 bits to a sample


class Picture(NamedTuple):
    pixels: ndarray  # [H, W, 3], uint8 RGB, upright; perhaps decoded at a fraction of `size`
    size: tuple[int, int]


def is_image(name: str) -> bool:
    return splitext(name)[1].lower() in SUFFIXES


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Image.Image]:
    too_large = f"{path}: the image has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(too_large)
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise DataError(f"{path}: not a JPEG, PNG, WebP, TIFF or BMP image, or a damaged one") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # as Pillow's decoders raise them
        raise DataError(f"{path}: cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def _header(image: Image.Image) -> Header:
    # To look for EXIF data that its header does not announce, Pillow would decode a whole PNG.
    has_exif = image.format == "TIFF" or "exif" in image.info
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    # Pillow turns TIFF images itself.
    swapped = ORIENTATIONS.get(orientation, _UPRIGHT)[2] and image.format != "TIFF"
    deep = image.mode[0] in "IF" or any(";16" in str(tile.args) for tile in getattr(image, "tile", [])[:1])
    return Header(image.size[::-1] if swapped else image.size, orientation, deep and image.format != "BMP")


def read_header(path: str | PathLike[str]) -> Header:
    with _opened(path) as image:
        return _header(image)


def read_image(path: str | PathLike[str], levels: Levels | None = None, *, long_side: float | None = None) -> Picture:
    """Decode a file. With `long_side`, a JPEG may come out smaller than it is, but not smaller than that."""
    with _opened(path) as image:
        header = _header(image)
        if long_side:
            scale = long_side / max(image.size)
            image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        return _picture(image, header, levels)


def from_pillow(image: Image.Image, levels: Levels | None = None) -> Picture:
    image.load()
    return _picture(image, _header(image), levels)


def value_range(path: str) -> Levels:
    with _opened(path) as image:
        values = _deep_values(image)[..., :3]
        return float(values.min()), float(values.max())


def _picture(image: Image.Image, header: Header, levels: Levels | None) -> Picture:
    if header.deep:
        pixels = from_array(_deep_values(image), levels)
    elif image.has_transparency_data:
        pixels = from_array(np.asarray(image.convert("RGBA")))
    else:
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if image.format != "TIFF" and header.orientation in ORIENTATIONS:
        mirror_x, mirror_y, swap = ORIENTATIONS[header.orientation]
        pixels = pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1) if swap else pixels)
    return Picture(pixels, header.size)


def _deep_values(image: Any) -> ndarray:
    if image.mode[0] in "IF":
        return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)[..., None]
    import cv2  # Pillow keeps only the high byte of 16-bit colour

    image.fp.seek(0)
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its data is damaged")
    return values[..., None] if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def from_array(values: ndarray, levels: Levels | None = None) -> ndarray:
    """[H, W], or [H, W, C] with 1, 3 or 4 channels, as uint8 RGB. What is transparent becomes white."""
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or not values.size:
        raise ValueError(f"an image array must be [H, W] or [H, W, C] with 1, 3 or 4 channels, not {values.shape}")
    pixels = values[..., :3]
    if values.dtype != np.uint8:
        if not np.isfinite(values).all():
            raise ValueError("the image holds NaN or infinite values")
        black, white = levels or _usual_levels(pixels)
        pixels = ((pixels.astype(np.float32) - black) * (255 / (white - black)) + 0.5).clip(0, 255).astype(np.uint8)
    if values.shape[2] == 4:
        opacity = values[..., 3:] / np.float32(_usual_levels(values[..., 3:])[1])
        pixels = (pixels * opacity + 255 * (1 - opacity) + 0.5).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def _usual_levels(values: ndarray) -> Levels:
    """0 to 1 for fractions; otherwise the range of the fewest bits, at least 8, that hold every value."""
    low, high = min(0.0, float(values.min())), float(values.max())
    if values.dtype.kind in "fb" and high <= 1.001:
        return low, 1.0
    return low, 2.0 ** max(8, int(high).bit_length()) - 1
