"""Black and white levels: how pixel values of more than 8 bits become 0 to 255."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

Levels = tuple[float, float]  # the values that stand for black and for white

OVERSHOOT = 0.3  # how far resampling and sharpening may take values past their range, as a share of it
NEAR_ONE = 8  # floats up to this are more likely fractions gone astray than a dark image of 0 to 255
NO_DATA_VALUES = (-99999, -32768, -32767, -9999, -999, 0, 32767, 65535)  # customary, and often not declared
NO_DATA_MAGNITUDE = 1e30  # float32's extremes serve too
OUTLIER_GAP = 4  # a value is far out if its distance from the others is this many times their range


def to_uint8(values: ndarray, levels: Levels) -> ndarray:
    """NaN, which marks missing data, becomes black."""
    black, white = levels
    scaled = values.astype(np.float32).clip(black, white)
    scaled -= black
    scaled *= 255 / (white - black)
    scaled += 0.5
    return np.fmax(scaled, 0, out=scaled).astype(np.uint8)


def within(low: float, high: float, white: float) -> bool:
    """Whether values from `low` to `high` run from 0 to `white`, but for some overshoot."""
    return low >= -OVERSHOOT * white and high <= (1 + OVERSHOOT) * white


def guess_levels(values: ndarray) -> Levels:
    """For one image [H, W, C] alone: 0 to 1 for fractions, or else the fewest bits, at least 8, that hold it."""
    is_float = values.dtype.kind in "fb"
    if is_float and within(values.min(), values.max(), 1):
        return 0.0, 1.0
    low, high = value_range(values) or (0.0, 0.0)
    if is_float and (high <= 1 + OVERSHOOT or _fractions_with_highlights(values, high)):
        white = 1.0
    elif is_float and high <= 255 * (1 + OVERSHOOT):
        white = 255.0
    else:
        white = 2.0 ** max(8, int(max(high, 0)).bit_length()) - 1
    if within(low, high, white):
        return 0.0, white
    return low, white


def value_range(values: ndarray) -> Levels | None:
    """The darkest and brightest of [H, W, C], without missing data and hot or dead pixels. None if nothing is left."""
    values = values.astype(np.float32)
    values[~(abs(values) < NO_DATA_MAGNITUDE)] = np.nan
    _drop_no_data(values)
    low, high = _extremes(values)
    if np.isnan(low):
        return None
    # An object fills a block of 2 x 2 pixels somewhere. A faulty pixel, row or column does not.
    blocks = values[:-1, :-1], values[:-1, 1:], values[1:, :-1], values[1:, 1:]
    solid_low, _ = _extremes(_combined(np.maximum, blocks))
    _, solid_high = _extremes(_combined(np.minimum, blocks))
    spread = solid_high - solid_low
    if not spread > 0:  # a flat or a tiny image
        return low, high
    # Keep what is only a little further out, such as the peak of a highlight.
    return _extremes(values[(values >= solid_low - spread) & (values <= solid_high + spread)])


def shared_levels(ranges: Sequence[Levels]) -> Levels | None:
    """One pair for a data set, from each image's range. A few images that are far out do not decide it."""
    if not ranges:
        return None
    lows, highs = np.array(ranges).T
    usual_low = np.quantile(lows, 0.1, method="lower")
    usual_high = np.quantile(highs, 0.9, method="nearest")
    reach = OUTLIER_GAP * (usual_high - usual_low)
    if reach > 0:
        lows = lows[lows >= usual_low - reach]
        highs = highs[highs <= usual_high + reach]
    if highs.max() <= lows.min():
        return None
    return float(lows.min()), float(highs.max())


def _fractions_with_highlights(values: ndarray, high: float) -> bool:
    return high <= NEAR_ONE and bool(np.mean(values > 1 + OVERSHOOT) < 0.01)


def _drop_no_data(values: ndarray) -> None:
    """Set to NaN each customary no-data value that is far out."""
    suspects = [value for value in _extremes(values) if value in NO_DATA_VALUES]
    if not suspects:
        return
    low, high = _extremes(values[~np.isin(values, suspects)])
    for value in suspects:
        if high > low and max(low - value, value - high) > OUTLIER_GAP * (high - low):
            values[values == value] = np.nan


def _combined(function: np.ufunc, arrays: Sequence[ndarray]) -> ndarray:
    result = arrays[0].copy()
    for array in arrays[1:]:
        function(result, array, out=result)
    return result


def _extremes(values: ndarray) -> Levels:
    """The least and the greatest that are not NaN, or NaN if there are none."""
    low = np.fmin.reduce(values, axis=None, initial=np.nan)
    high = np.fmax.reduce(values, axis=None, initial=np.nan)
    return float(low), float(high)
