"""Losses over a softmax on the CPU: value and gradient in one pass, a tile at a time.

A tile holds every class of some locations, as rows or as planes (see `layout`). Only the helpers that go along the
class axis know which. Arrays are flat, and an empty one stands for one that is not given or not wanted.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels import layout
from varifocal.kernels.contract import LABEL_RANGE, SHARE_RANGE, SLACK, Evaluated, Operands, Options, Params
from varifocal.kernels.float32_math import (
    ONE,
    ZERO,
    clamped,
    compile_loop,
    exp,
    log,
    logistic,
    nonzero,
    total_of,
    use_widest_vectors,
)
from varifocal.kernels.jit import cpu_inline, cpu_kernel
from varifocal.kernels.threads import map_ranges

TILE = 4096  # logits
MIN_STRETCH = 256  # locations of a plane that are read at once; fewer would defeat the CPU's prefetching
MIN_PER_THREAD = 30_000
TAME = np.float32(20)  # logits within this of 0 need no shift, which saves two passes along the class axis
INFINITY = np.float32(np.inf)
bound_formula: Any = None  # each compiled copy of a loop sees its own


class Tile(NamedTuple):
    first: int  # its first location
    count: int  # of locations
    classes: int
    inner: int
    offset: int  # of its first logit


@cpu_inline
def _locate(index: int, step: int, locations: int, classes: int, inner: int) -> Tile:
    if inner == 1:
        first = index * step
        return Tile(first, min(step, locations - first), classes, inner, first * classes)
    image, stretch = divmod(index, -(-inner // step))
    skip = stretch * step
    return Tile(image * inner + skip, min(step, inner - skip), classes, inner, image * classes * inner + skip)


@cpu_inline
def _cell(tile: Tile, location: int, column: int) -> np.uint64:
    """An index into a tile's values. It is unsigned, to skip the test for a negative one."""
    if tile.inner == 1:
        return np.uint64(location * tile.classes + column)
    return np.uint64(column * tile.count + location)


@cpu_inline
def _window(tile: Tile, source: ndarray, spare: ndarray) -> ndarray:
    """Room for a tile's values: their own if they lie together, and otherwise `spare`."""
    size = tile.count * tile.classes
    if tile.inner == 1 and source.size:
        return source[tile.offset : tile.offset + size]
    return spare[:size]


@cpu_inline
def _load(tile: Tile, source: ndarray, spare: ndarray) -> ndarray:
    for column in range(tile.classes if tile.inner > 1 else 0):
        plane = np.uint64(tile.offset + column * tile.inner)
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            spare[line + i] = source[plane + i]
    return _window(tile, source, spare)


@cpu_inline
def _store(tile: Tile, window: ndarray, target: ndarray) -> None:
    for column in range(tile.classes if tile.inner > 1 else 0):
        plane = np.uint64(tile.offset + column * tile.inner)
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            target[plane + i] = window[line + i]


@cpu_inline
def _sum_over_classes(tile: Tile, values: ndarray, out: ndarray) -> None:
    if tile.inner == 1:
        for row in range(tile.count):
            out[row] = total_of(values, np.uint64(row * tile.classes), np.uint64(tile.classes))
        return
    for i in range(tile.count):
        out[i] = ZERO
    for column in range(tile.classes):
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            out[i] += values[line + i]


@cpu_inline
def _scale_and_add(tile: Tile, values: ndarray, factors: ndarray, terms: ndarray) -> None:
    """In place, with a factor and a term for each location."""
    if tile.inner == 1:
        for row in range(tile.count):
            line = np.uint64(row * tile.classes)
            factor = factors[row]
            term = terms[row]
            for i in range(np.uint64(tile.classes)):
                values[line + i] = values[line + i] * factor + term
        return
    for column in range(tile.classes):
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            values[line + i] = values[line + i] * factors[i] + terms[i]


@cpu_inline
def _ordered(bits: np.int32) -> np.int32:
    """A float's bits as an integer of the same rank, and back again. Only an integer maximum vectorises."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@cpu_inline
def _shifted(tile: Tile, x: ndarray, spare: ndarray, tops: ndarray) -> ndarray:
    """Logits with the same softmax that `exp` can take: less each location's largest, if need be."""
    wild = False
    for i in range(x.size):
        wild |= not abs(x[i]) < TAME
    if not wild:
        return x
    if tile.inner == 1:
        bits = x.view(np.int32)
        for row in range(tile.count):
            line = np.uint64(row * tile.classes)
            best = _ordered(bits[line])
            for i in range(np.uint64(tile.classes)):
                best = max(best, _ordered(bits[line + i]))
            top = np.int32(_ordered(best)).view(np.float32)
            for i in range(np.uint64(tile.classes)):
                spare[line + i] = x[line + i] - top
        return spare[: x.size]
    for i in range(tile.count):
        tops[i] = x[i]
    for column in range(tile.classes):
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            tops[i] = x[line + i] if x[line + i] > tops[i] else tops[i]
    for column in range(tile.classes):  # in place, as planes are loaded into a copy
        line = np.uint64(column * tile.count)
        for i in range(np.uint64(tile.count)):
            x[line + i] -= tops[i]
    return x


def _hard_loop(
    params: Params,
    sizes: tuple[int, int, int, int],
    scale: float,
    logits: ndarray,
    labels: ndarray,
    weight: ndarray,
    class_factors: ndarray,
    values: ndarray,
    grads: ndarray,
    start: int,
    stop: int,
) -> float:
    """Evaluate tiles start..stop for checked labels, and return their total.

    The true class's probability is taken as the sigmoid of its log-odds against the others, so that 1 - s is
    accurate too.
    """
    use_widest_vectors()  # type: ignore[call-arg]
    classes, inner, step, ignore_index = sizes
    spare = np.empty((2, step * classes), np.float32)
    per_location = np.zeros((6, step), np.float32)
    true, rest, factors, pulls, zeros = (
        per_location[0],
        per_location[1],
        per_location[2],
        per_location[3],
        per_location[4],
    )
    total = 0.0
    for index in range(start, stop):
        tile = _locate(index, step, labels.size, classes, inner)
        span = slice(tile.first, tile.first + tile.count)
        own = labels[span]
        value = values[span] if values.size else per_location[5, : tile.count]
        x = _shifted(tile, _load(tile, logits, spare[0]), spare[0], rest)
        odds = _window(tile, grads, spare[1])
        for i in range(x.size):
            odds[i] = exp(x[i])
        for i in range(own.size):
            column = 0 if own[i] == ignore_index else own[i]
            true[i] = x[_cell(tile, i, column)]
            odds[_cell(tile, i, column)] = ZERO
            factors[i] = class_factors[np.uint64(column)] if class_factors.size else ONE
        for i in range(own.size if weight.size else 0):
            factors[i] *= weight[np.uint64(tile.first + i)]
        _sum_over_classes(tile, odds, rest)

        troubled = False
        for i in range(own.size):
            log_odds = true[i] - (log(nonzero(rest[i])) + ZERO * rest[i])  # the product keeps a NaN
            log_odds = INFINITY if (rest[i] == ZERO) & (true[i] == true[i]) else log_odds
            hit, miss, entropy, _ = logistic(log_odds)
            term, pull = bound_formula(hit, miss, entropy, params)
            kept = own[i] != ignore_index
            troubled |= (not kept) & (rest[i] != rest[i])
            value[i] = term * factors[i] if kept else ZERO
            pulls[i] = pull * miss * factors[i] * np.float32(scale) if kept else ZERO
            rest[i] = pulls[i] / nonzero(rest[i])
        total += total_of(value, np.uint64(0), np.uint64(value.size))

        if grads.size:
            _scale_and_add(tile, odds, rest, zeros)
            for i in range(own.size):
                odds[_cell(tile, i, 0 if own[i] == ignore_index else own[i])] = ZERO - pulls[i]
            if troubled:
                _blank_ignored(tile, odds, own, ignore_index)
            _store(tile, odds, grads)
    return total


@cpu_inline
def _blank_ignored(tile: Tile, values: ndarray, labels: ndarray, ignore_index: int) -> None:
    for i in range(labels.size):
        for column in range(tile.classes if labels[i] == ignore_index else 0):
            values[_cell(tile, i, column)] = ZERO


@cpu_inline
def _fill_shares(
    tile: Tile, dense: ndarray, labels: ndarray, positions: ndarray, smoothing: np.float32, shares: ndarray
) -> int:
    """Write each class's share of the target, from whichever kind is given. Returns the number out of range."""
    floor = smoothing / np.float32(tile.classes)
    faults = 0
    if dense.size:
        given = _load(tile, dense, shares)
        for i in range(shares.size):
            faults += not (given[i] >= -SLACK) & (given[i] <= 1 + SLACK)
            shares[i] = floor + (ONE - smoothing) * clamped(given[i], ONE)
        return faults
    for i in range(shares.size):
        shares[i] = floor
    for i in range(labels.size):
        if 0 <= labels[i] < tile.classes:
            shares[_cell(tile, i, labels[i])] += ONE - smoothing
    last = np.float32(tile.classes - 1)
    for i in range(positions.size):
        if not -SLACK <= positions[i] <= last + SLACK:
            faults += 1
            continue
        position = clamped(positions[i], last)
        below = min(int(position), tile.classes - 2)
        shares[_cell(tile, i, below)] = np.float32(below + 1) - position
        shares[_cell(tile, i, below + 1)] = position - np.float32(below)
    return faults


def _soft_loop(
    params: Params,
    sizes: tuple[int, int, int, int],
    scale: float,
    logits: ndarray,
    dense: ndarray,
    positions: ndarray,
    labels: ndarray,
    weight: ndarray,
    class_factors: ndarray,
    values: ndarray,
    grads: ndarray,
    start: int,
    stop: int,
) -> tuple[float, int]:
    """As `_hard_loop`, for targets that are shared among classes. Also returns the number out of range."""
    use_widest_vectors()  # type: ignore[call-arg]
    classes, inner, step, ignore_index = sizes
    spare = np.empty((4, step * classes), np.float32)
    per_location = np.zeros((5, step), np.float32)
    sums, factors, zeros, ones = per_location[0], per_location[1], per_location[2], per_location[3]
    ones += ONE
    total = 0.0
    faults = 0
    for index in range(start, stop):
        tile = _locate(index, step, logits.size // classes, classes, inner)
        span = slice(tile.first, tile.first + tile.count)
        own = labels[span]
        value = values[span] if values.size else per_location[4, : tile.count]
        x = _shifted(tile, _load(tile, logits, spare[0]), spare[0], sums)
        hits = _window(tile, grads, spare[1])
        terms = spare[2, : x.size]
        shares = spare[3, : x.size]
        faults += _fill_shares(tile, dense, own, positions[span], params[2], shares)
        for column in range(class_factors.size):
            for i in range(tile.count):
                shares[_cell(tile, i, column)] *= class_factors[column]

        for i in range(x.size):
            hits[i] = exp(x[i])
            terms[i] = ZERO - x[i]
        _sum_over_classes(tile, hits, sums)
        for i in range(tile.count):
            factors[i] = ONE / sums[i]
            sums[i] = log(sums[i]) + ZERO * sums[i]  # the product keeps a NaN
        _scale_and_add(tile, hits, factors, zeros)
        _scale_and_add(tile, terms, ones, sums)
        for i in range(x.size):
            entropy = ZERO if terms[i] < ZERO else terms[i]
            # Near s = 1, 1 - s comes from the entropy's series, so that their ratio is not rounding noise.
            miss = entropy * (ONE - entropy * np.float32(0.5)) if entropy < np.float32(3e-3) else ONE - hits[i]
            term, pull = bound_formula(hits[i], miss, entropy, params)
            terms[i] = ZERO if shares[i] == ZERO else shares[i] * term  # a masked class has an infinite term
            shares[i] *= pull

        _sum_over_classes(tile, terms, value)
        for i in range(tile.count):
            factor = weight[np.uint64(tile.first + i)] if weight.size else ONE
            value[i] *= factor
            factors[i] = factor * np.float32(scale)
        for i in range(own.size):
            value[i] = ZERO if own[i] == ignore_index else value[i]
        total += total_of(value, np.uint64(0), np.uint64(value.size))

        if grads.size:
            _sum_over_classes(tile, shares, sums)
            _scale_and_add(tile, hits, sums, zeros)
            for i in range(x.size):
                hits[i] -= shares[i]
            if weight.size or scale != 1:
                _scale_and_add(tile, hits, factors, zeros)
            _blank_ignored(tile, hits, own, ignore_index)
            _store(tile, hits, grads)
    return total, faults


@cpu_kernel
def _count_labels(labels: ndarray, classes: int, ignore_index: int, class_weight: ndarray) -> float:
    """The number of labels that are not ignored, or their weight if one is given; -1 if any is out of range."""
    kept = faults = 0
    for i in range(labels.size):
        kept += labels[i] != ignore_index
        faults += (labels[i] != ignore_index) & ((labels[i] < 0) | (labels[i] >= classes))
    if faults:
        return -1.0
    if not class_weight.size:
        return float(kept)
    total = 0.0
    for label in labels:
        if label != ignore_index:
            total += class_weight[label]
    return total


def evaluate(x: Tensor, operands: Operands, options: Options, needs_grad: bool) -> Evaluated:
    x, classes, inner = layout.arranged(x, options.dim)
    logits = x.numpy(force=True)
    locations = logits.size // classes
    class_factors = class_weight = layout.flat(operands.class_weight)
    if operands.alpha is not None:
        class_factors = layout.flat(operands.alpha) * (class_weight if class_weight.size else ONE)

    # The divisor comes first, so that the gradient needs no second pass.
    divisor: float = locations
    dense = positions = layout.NO_FLOATS
    labels = layout.NO_LABELS
    if operands.targets.ndim == x.ndim:
        dense = layout.memory(layout.strided_like(operands.targets, x).numpy(force=True))
    elif operands.targets.is_floating_point():
        positions = layout.flat(operands.targets)
    else:
        labels = layout.flat(operands.targets)
        counted = class_weight if options.reduction == "mean" else layout.NO_FLOATS
        divisor = _count_labels(labels, classes, options.ignore_index, counted)
        if divisor < 0:
            raise ValueError(LABEL_RANGE)
    scale = 1 / divisor if divisor and options.reduction in ("mean", "positives") else 1.0

    values = None
    if options.reduction == "none":
        values = np.empty([size for axis, size in enumerate(logits.shape) if axis != options.dim], np.float32)
    grad = np.empty_like(logits) if needs_grad else None
    if inner == 1:
        step = max(1, min(TILE // classes, locations))
        tiles = -(-locations // step)
    else:
        step = min(max(MIN_STRETCH, TILE // classes // 64 * 64), inner)
        tiles = locations // inner * -(-inner // step)

    gamma, _, smoothing = options.params
    params = tuple(map(np.float32, options.params))
    inputs = params, (classes, inner, step, options.ignore_index), scale, layout.memory(logits)
    rest = labels, layout.flat(operands.weight), class_factors, layout.memory(values), layout.memory(grad)
    grain = MIN_PER_THREAD // (step * classes)
    if labels.size and not smoothing:
        kernel = compile_loop(_hard_loop, options.formula, gamma)
        total = sum(map_ranges(partial(kernel, *inputs, *rest), tiles, grain))
    else:
        kernel = compile_loop(_soft_loop, options.formula, gamma)
        total, faults = map(sum, zip(*map_ranges(partial(kernel, *inputs, dense, positions, *rest), tiles, grain)))
        if faults:
            raise ValueError(SHARE_RANGE)
    loss = layout.scalar(total * scale) if values is None else torch.from_numpy(values)
    return Evaluated(loss, layout.as_tensor(grad))
