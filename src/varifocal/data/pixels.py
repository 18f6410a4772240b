"""From an array of any type and any number of bands to upright 8-bit RGB."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.levels import NEAR_ONE, OVERSHOOT, Levels, guess_levels, to_uint8, value_range, within

MAX_PIXELS = 175_000_000  # just under what Pillow accepts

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


class Header(NamedTuple):
    size: tuple[int, int]  # width and height when upright
    orientation: int
    deep: bool  # more than 8 bits to a sample
    pages: int = 1  # of a TIFF, or the frames of an animation
    bands: int = 3  # without alpha; only the first three are used


class Samples(NamedTuple):
    """An image's values as they are stored."""

    bands: ndarray  # [H, W, C], with 1 to 3 bands; NaN where data is missing
    alpha: ndarray | None = None  # [H, W, 1]
    orientation: int = 1
    inverted: bool = False  # whether the lowest value is white

    @classmethod
    def of(cls, values: ndarray, orientation: int = 1) -> Samples:
        """From grey [H, W], or [H, W, C] of grey, RGB or RGBA."""
        values = np.atleast_3d(values)
        if values.shape[2] == 4:
            return cls(values[..., :3], values[..., 3:], orientation)
        return cls(values, None, orientation)


def to_rgb(samples: Samples, levels: Levels | None) -> ndarray:
    """[H, W, 3] of uint8, upright. What is transparent becomes white."""
    pixels = samples.bands
    if pixels.dtype != np.uint8:
        pixels = to_uint8(pixels, levels or guess_levels(pixels))
    if samples.inverted:
        pixels = 255 - pixels
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    elif pixels.shape[2] == 2:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])
    if samples.alpha is not None:
        opacity = to_uint8(samples.alpha, guess_levels(samples.alpha)) / np.float32(255)
        pixels = (pixels * opacity + 255 * (1 - opacity) + 0.5).astype(np.uint8)
    return np.ascontiguousarray(_upright(pixels, samples.orientation))


def _upright(pixels: ndarray, orientation: int) -> ndarray:
    mirror_x, mirror_y, swap = ORIENTATIONS.get(orientation, (False, False, False))
    if mirror_x:
        pixels = pixels[:, ::-1]
    if mirror_y:
        pixels = pixels[::-1]
    if swap:
        pixels = pixels.swapaxes(0, 1)
    return pixels


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    if orientation in ORIENTATIONS and ORIENTATIONS[orientation][2]:
        return size[1], size[0]
    return size


def from_array(values: ndarray, levels: Levels | None = None, *, bgr: bool = False) -> ndarray:
    """A caller's [H, W], or [H, W, C] with 1, 3 or 4 channels, as uint8 RGB. It may share the caller's memory."""
    has_channels = values.ndim == 3 and values.shape[2] in (1, 3, 4)
    if not (values.ndim == 2 or has_channels) or not values.size:
        raise ValueError(f"an image array must be [H, W] or [H, W, C] with 1, 3 or 4 channels, not {values.shape}")
    if values.dtype.kind not in "buif":
        raise TypeError(f"an image array must hold integers or floats, not {values.dtype}")
    samples = Samples.of(values)
    if values.dtype != np.uint8:
        levels = _array_levels(samples.bands, levels)
    pixels = to_rgb(samples, levels)
    if bgr:
        import cv2  # many times as fast as NumPy at this

        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return pixels


def _array_levels(values: ndarray, trained: Levels | None) -> Levels:
    """Unlike a file, an array may be an 8-bit picture in a wider type. `trained` are the model's levels, if any."""
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("the image holds NaN or infinite values")
    if trained is None:
        levels = guess_levels(values)
        if levels != (0, 1) and max(-low, high) <= NEAR_ONE and (values % 1).any():
            raise ValueError(
                f"the image runs from {low:.3g} to {high:.3g}, as if normalised; give values from 0 to 1, or 0 to 255"
            )
        return levels
    if values.dtype in (np.uint16, np.int16) or trained[1] <= 1 + OVERSHOOT:
        return trained
    low, high = value_range(values) or (low, high)
    if values.dtype.kind in "fb" and within(low, high, 1):
        return 0.0, 1.0
    if within(low, high, 255) and trained[1] > 255 * (1 + OVERSHOOT):
        raise ValueError(
            f"this {values.dtype} image goes up to {high:g}, and the model was trained on values up to {trained[1]:g}. "
            "Give it as uint8 if it is an 8-bit image, or as uint16 if it is a dark one on the model's scale"
        )
    return trained
