"""Losses over a softmax on the CPU: value and gradient in one pass, a tile at a time.

Arrays are flat, and an empty one stands for one that is not given or not wanted.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels import layout
from varifocal.kernels import tiles_numba as tiles
from varifocal.kernels.contract import LABEL_RANGE, SHARE_RANGE, Evaluated, Operands, Options, Params
from varifocal.kernels.float32_math import (
    ONE,
    ZERO,
    clamped,
    compile_loop,
    exp,
    in_range,
    log,
    logistic,
    nonzero,
    total_of,
    use_widest_vectors,
)
from varifocal.kernels.jit import cpu_inline, cpu_kernel
from varifocal.kernels.threads import map_ranges
from varifocal.kernels.tiles_numba import Tile

MIN_PER_THREAD = 50_000  # logits
INFINITY = np.float32(np.inf)
bound_formula: Any = None  # each compiled copy of a loop sees its own


@cpu_inline
def _blank_ignored(tile: Tile, labels: ndarray, ignore_index: int, values: ndarray, grads: ndarray) -> None:
    for i in range(labels.size):
        if labels[i] == ignore_index:
            values[i] = ZERO
            for column in range(tile.classes):
                grads[tiles.cell(tile, i, column)] = ZERO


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
    """Evaluate tiles start..stop for checked labels, and return their total. Only the gradient takes `scale`.

    The true class's probability is taken as the sigmoid of its log-odds against the others, so that 1 - s is
    accurate too.
    """
    use_widest_vectors()  # type: ignore[call-arg]
    classes, inner, step, ignore_index = sizes
    spare_x = np.empty(step * classes, np.float32)
    spare_odds = np.empty(step * classes, np.float32)
    spare_values = np.empty(step, np.float32)
    true = np.empty(step, np.float32)
    rest = np.empty(step, np.float32)
    factors = np.empty(step, np.float32)
    hits = np.empty(step, np.float32)
    misses = np.empty(step, np.float32)
    entropies = np.empty(step, np.float32)
    columns = np.empty(step, np.int32)
    total = 0.0
    for index in range(start, stop):
        tile = tiles.locate(index, step, labels.size, classes, inner)
        span = slice(tile.first, tile.first + tile.width)
        own = labels[span]
        value = values[span] if values.size else spare_values[: tile.width]
        for i in range(own.size):
            columns[i] = 0 if own[i] == ignore_index else own[i]
            factors[i] = own[i] != ignore_index
        if class_factors.size:
            for i in range(own.size):
                factors[i] *= class_factors[np.uint64(columns[i])]
        if weight.size:
            for i in range(own.size):
                factors[i] *= weight[np.uint64(tile.first + i)]

        odds = tiles.window(tile, grads, spare_odds)
        tiles.split_odds(
            tile, tiles.load_shifted(tile, logits, spare_x, rest), columns, odds, true, rest, logits, grads
        )
        # Three short loops run faster than one, whose steps would each wait for the step before.
        for i in range(own.size):
            log_odds = true[i] - (log(nonzero(rest[i])) + ZERO * rest[i])  # the product keeps a NaN
            true[i] = INFINITY if (rest[i] == ZERO) & (true[i] == true[i]) else log_odds
        for i in range(own.size):
            hits[i], misses[i], entropies[i], _ = logistic(true[i])
        for i in range(own.size):
            term, term_grad = bound_formula(hits[i], misses[i], entropies[i], params)
            value[i] = term * factors[i]
            # From here on, `true` is the true class's gradient, and `rest` the others' over their odds.
            true[i] = ZERO - term_grad * misses[i] * factors[i] * np.float32(scale)
            rest[i] = (ZERO - true[i]) / nonzero(rest[i])

        subtotal = total_of(value, np.uint64(0), np.uint64(value.size))
        if subtotal != subtotal:  # a factor of 0 does not remove a NaN at an ignored location
            _blank_ignored(tile, own, ignore_index, value, odds)
            for i in range(own.size):
                if own[i] == ignore_index:
                    true[i] = rest[i] = ZERO
            subtotal = total_of(value, np.uint64(0), np.uint64(value.size))
        total += subtotal
        if grads.size:
            tiles.store_scaled(tile, odds, rest, columns, true, grads)
    return total


@cpu_inline
def _fill_shares(
    tile: Tile,
    dense: ndarray,
    labels: ndarray,
    positions: ndarray,
    smoothing: np.float32,
    shares: ndarray,
    spare: ndarray,
) -> bool:
    """Write each class's share of the target, from whichever kind is given. Returns whether all are in range."""
    floor = smoothing / np.float32(tile.classes)
    sound = True
    if dense.size:
        given = tiles.load(tile, dense, spare)
        for i in range(shares.size):
            sound &= in_range(given[i], ONE)
            shares[i] = floor + (ONE - smoothing) * clamped(given[i], ONE)
        return sound
    for i in range(shares.size):
        shares[i] = floor
    for i in range(labels.size):
        if 0 <= labels[i] < tile.classes:
            shares[tiles.cell(tile, i, labels[i])] = floor + (ONE - smoothing)
    last = np.float32(tile.classes - 1)
    for i in range(positions.size):
        if not in_range(positions[i], last):
            return False
        position = clamped(positions[i], last)
        below = min(int(position), tile.classes - 2)
        shares[tiles.cell(tile, i, below)] = np.float32(below + 1) - position
        shares[tiles.cell(tile, i, below + 1)] = position - np.float32(below)
    return True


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
    """As `_hard_loop`, for targets that are shared among classes. Also counts the tiles with one out of range."""
    use_widest_vectors()  # type: ignore[call-arg]
    classes, inner, step, ignore_index = sizes
    spare_x = np.empty(step * classes, np.float32)
    spare_odds = np.empty(step * classes, np.float32)
    shares = np.empty(step * classes, np.float32)
    repeated = np.empty(step * classes, np.float32)
    class_tile = np.empty(step * classes, np.float32)
    spare_values = np.empty(step, np.float32)
    odds_sums = np.empty(step, np.float32)
    sums = np.empty(step, np.float32)
    no_columns = np.full(step, -1, np.int32)
    total = 0.0
    faults = filled_width = 0
    for index in range(start, stop):
        tile = tiles.locate(index, step, logits.size // classes, classes, inner)
        span = slice(tile.first, tile.first + tile.width)
        value = values[span] if values.size else spare_values[: tile.width]
        x = tiles.load_shifted(tile, logits, spare_x, sums)
        faults += not _fill_shares(tile, dense, labels[span], positions[span], params[2], shares[: x.size], repeated)
        if class_factors.size:
            if filled_width != tile.width:
                filled_width = tile.width
                for column in range(classes):
                    for i in range(tile.width):
                        class_tile[tiles.cell(tile, i, column)] = class_factors[column]
            for i in range(x.size):
                shares[i] *= class_tile[i]

        odds = tiles.window(tile, grads, spare_odds)
        for i in range(x.size):
            odds[i] = exp(x[i])
        tiles.sum_over_classes(tile, odds, odds_sums)
        for i in range(tile.width):
            sums[i] = log(odds_sums[i]) + ZERO * odds_sums[i]  # the product keeps a NaN
        tiles.spread(tile, sums, repeated)
        for i in range(x.size):
            entropy = clamped(repeated[i] - x[i], INFINITY)
            hit = exp(-entropy)
            # Near s = 1, 1 - s comes from the entropy's series, so that their ratio is not rounding noise.
            miss = entropy * (ONE - entropy * np.float32(0.5)) if entropy < np.float32(3e-3) else ONE - hit
            term, term_grad = bound_formula(hit, miss, entropy, params)
            repeated[i] = ZERO if shares[i] == ZERO else shares[i] * term  # a masked class has an infinite term
            shares[i] *= term_grad
        tiles.sum_over_classes(tile, repeated, value)

        if grads.size:
            tiles.sum_over_classes(tile, shares, sums)
            for i in range(tile.width):
                sums[i] /= odds_sums[i]
            tiles.spread(tile, sums, repeated)
            for i in range(x.size):
                odds[i] = odds[i] * repeated[i] - shares[i]
        for i in range(tile.width):
            factor = weight[np.uint64(tile.first + i)] if weight.size else ONE
            value[i] *= factor
            sums[i] = factor * np.float32(scale)
        _blank_ignored(tile, labels[span], ignore_index, value, odds)
        if grads.size:
            tiles.store_scaled(tile, odds, sums, no_columns, sums, grads)
        total += total_of(value, np.uint64(0), np.uint64(value.size))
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
    step, count = tiles.plan(locations, classes, inner)
    gamma, _, smoothing = options.params
    params = tuple(map(np.float32, options.params))
    inputs = params, (classes, inner, step, options.ignore_index), scale, layout.memory(logits)
    rest = labels, layout.flat(operands.weight), class_factors, layout.memory(values), layout.memory(grad)
    grain = MIN_PER_THREAD // (step * classes)
    if labels.size and not smoothing:
        kernel = compile_loop(_hard_loop, options.formula, gamma, tiles)
        total = sum(map_ranges(partial(kernel, *inputs, *rest), count, grain))
    else:
        kernel = compile_loop(_soft_loop, options.formula, gamma, tiles)
        total, faults = map(sum, zip(*map_ranges(partial(kernel, *inputs, dense, positions, *rest), count, grain)))
        if faults:
            raise ValueError(SHARE_RANGE)
    loss = layout.scalar(total * scale) if values is None else torch.from_numpy(values)
    return Evaluated(loss, layout.as_tensor(grad))
