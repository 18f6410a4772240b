"""Passes along the class axis of a tile, which holds every class of some locations.

Only these helpers know whether the classes lie in rows or in planes (see `layout`). Rows are read and written where
they lie. Planes are far apart, so a tile of them is gathered into a buffer that fits the cache.

Indices are unsigned, which spares Numba the test for a negative one and lets the loops vectorise.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.kernels.float32_math import ZERO, exp, prefetch, total_of
from varifocal.kernels.jit import cpu_inline

TILE = 4096  # logits
MIN_STRETCH = 128  # locations of a plane that are read at once
CACHE_LINE = 16  # floats
TAME = np.float32(20)  # rows within this of 0 need no shift, which saves two short loops over each


class Tile(NamedTuple):
    first: int  # its first location
    width: int  # its number of locations
    classes: int
    inner: int
    offset: int  # of its first logit


def plan(locations: int, classes: int, inner: int) -> tuple[int, int]:
    """The locations in a full tile, and the number of tiles."""
    if inner == 1:
        step = max(1, min(TILE // classes, locations))
        return step, -(-locations // step)
    step = min(max(MIN_STRETCH, TILE // classes // 64 * 64), inner)
    return step, locations // inner * -(-inner // step)


@cpu_inline
def locate(index: int, step: int, locations: int, classes: int, inner: int) -> Tile:
    if inner == 1:
        first = index * step
        return Tile(first, min(step, locations - first), classes, inner, first * classes)
    image, stretch = divmod(index, -(-inner // step))
    skip = stretch * step
    return Tile(image * inner + skip, min(step, inner - skip), classes, inner, image * classes * inner + skip)


@cpu_inline
def cell(tile: Tile, location: int, column: int) -> np.uint64:
    """An index into a tile's values."""
    if tile.inner == 1:
        return np.uint64(location * tile.classes + column)
    return np.uint64(column * tile.width + location)


@cpu_inline
def window(tile: Tile, source: ndarray, spare: ndarray) -> ndarray:
    """Room for a tile's values: their own if they lie together, and otherwise `spare`."""
    size = tile.width * tile.classes
    if tile.inner == 1 and source.size:
        return source[tile.offset : tile.offset + size]
    return spare[:size]


@cpu_inline
def load(tile: Tile, source: ndarray, spare: ndarray) -> ndarray:
    if tile.inner > 1:
        for column in range(tile.classes):
            plane = np.uint64(tile.offset + column * tile.inner)
            line = np.uint64(column * tile.width)
            for i in range(np.uint64(tile.width)):
                spare[line + i] = source[plane + i]
    return window(tile, source, spare)


@cpu_inline
def _ordered(bits: np.int32) -> np.int32:
    """A float's bits as an integer of the same rank, and back again. Only an integer maximum vectorises."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@cpu_inline
def load_shifted(tile: Tile, logits: ndarray, spare: ndarray, tops: ndarray) -> ndarray:
    """Logits that `exp` can take, with the same softmax: less each location's largest, if need be."""
    width = np.uint64(tile.width)
    if tile.inner > 1:
        for i in range(width):
            tops[i] = -np.inf
        for column in range(tile.classes):
            plane = np.uint64(tile.offset + column * tile.inner)
            line = np.uint64(column * tile.width)
            for i in range(width):
                logit = logits[plane + i]
                spare[line + i] = logit
                tops[i] = max(tops[i], logit) + ZERO  # or it compiles to a masked store, which is slow on AMD
        for column in range(tile.classes):
            line = np.uint64(column * tile.width)
            for i in range(width):
                spare[line + i] -= tops[i]
        return spare[: tile.width * tile.classes]

    x = window(tile, logits, spare)
    wild = False
    for i in range(x.size):
        wild |= not abs(x[i]) < TAME
    if not wild:
        return x
    for row in range(tile.width):
        line = np.uint64(row * tile.classes)
        best = np.int32(-(2**31))
        for i in range(np.uint64(tile.classes)):
            best = max(best, _ordered(np.float32(x[line + i]).view(np.int32)))
        top = np.int32(_ordered(best)).view(np.float32)
        for i in range(np.uint64(tile.classes)):
            spare[line + i] = x[line + i] - top
    return spare[: x.size]


@cpu_inline
def sum_over_classes(tile: Tile, values: ndarray, sums: ndarray) -> None:
    if tile.inner == 1:
        for row in range(tile.width):
            sums[row] = total_of(values, np.uint64(row * tile.classes), np.uint64(tile.classes))
        return
    for i in range(tile.width):
        sums[i] = ZERO
    for column in range(tile.classes):
        line = np.uint64(column * tile.width)
        for i in range(np.uint64(tile.width)):
            sums[i] += values[line + i]


@cpu_inline
def spread(tile: Tile, per_location: ndarray, values: ndarray) -> None:
    """Repeat each location's value for every class."""
    if tile.inner == 1:
        for row in range(tile.width):
            line = np.uint64(row * tile.classes)
            repeated = per_location[row]
            for i in range(np.uint64(tile.classes)):
                values[line + i] = repeated
        return
    for column in range(tile.classes):
        line = np.uint64(column * tile.width)
        for i in range(np.uint64(tile.width)):
            values[line + i] = per_location[i]


@cpu_inline
def split_odds(
    tile: Tile,
    x: ndarray,
    columns: ndarray,
    odds: ndarray,
    true: ndarray,
    rest: ndarray,
    logits: ndarray,
    grads: ndarray,
) -> None:
    """Write exp(x) to `odds`, each location's logit in its column to `true`, and its other odds' sum to `rest`.

    Meanwhile the next tile's `logits` and this tile's `grads` are fetched: the CPU cannot follow so many planes itself.
    """
    if tile.inner == 1:
        for i in range(x.size):  # across rows, so that few classes fill the vectors too
            odds[i] = exp(x[i])
        for row in range(tile.width):
            true[row] = x[np.uint64(row * tile.classes + columns[row])]
            odds[np.uint64(row * tile.classes + columns[row])] = ZERO
        for row in range(tile.width):
            rest[row] = total_of(odds, np.uint64(row * tile.classes), np.uint64(tile.classes))
        return
    for i in range(tile.width):
        true[i] = x[np.uint64(columns[i] * tile.width + i)]
        rest[i] = ZERO
    for column in range(tile.classes):
        line = np.uint64(column * tile.width)
        plane = tile.offset + column * tile.inner
        for i in range(plane, plane + tile.width, CACHE_LINE):
            prefetch(logits, i + tile.width)  # type: ignore[call-arg]
            prefetch(grads, i)
        for i in range(np.uint64(tile.width)):
            other = exp(x[line + i])
            odds[line + i] = other
            rest[i] += ZERO if columns[i] == np.int32(column) else other


@cpu_inline
def store_scaled(
    tile: Tile, values: ndarray, factors: ndarray, columns: ndarray, own: ndarray, target: ndarray
) -> None:
    """Write `values` times each location's factor to `target`, but its `own` value in its column, unless that is -1."""
    if tile.inner == 1:  # `values` is the window onto `target`
        for row in range(tile.width):
            line = np.uint64(row * tile.classes)
            factor = factors[row]
            for i in range(np.uint64(tile.classes)):
                values[line + i] *= factor
            if columns[row] >= 0:
                values[line + np.uint64(columns[row])] = own[row]
        return
    for column in range(tile.classes):
        plane = np.uint64(tile.offset + column * tile.inner)
        line = np.uint64(column * tile.width)
        for i in range(np.uint64(tile.width)):
            scaled = values[line + i] * factors[i]
            special = own[i]
            target[plane + i] = special if columns[i] == np.int32(column) else scaled
