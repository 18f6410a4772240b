"""Losses over a softmax on the CPU: value and slope in one pass.

The true class's probability is the sigmoid of its log-odds against all other classes, so the sigmoid losses'
formulas serve here too.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels.float32_math import exp, log, nonzero, total_of
from varifocal.kernels.jit import cpu_inline, cpu_kernel
from varifocal.kernels.pointwise_numba import BLOCK, MIN_PER_THREAD, compiled, flat
from varifocal.kernels.pointwise_torch import IGNORE, LABELS_OUT_OF_RANGE, Formula
from varifocal.kernels.threads import map_ranges

TAME = np.float32(20)  # logits within this of 0 need no shift, which saves two short loops over each row
bound_formula: Any = None  # each compiled copy of `_loop` sees its own


@cpu_inline
def _ordered(bits: np.int32) -> np.int32:
    """A float's bits as an integer of the same rank, and back again. Only an integer maximum vectorises."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


def _loop(
    gamma: np.float32,
    classes: int,
    logits: ndarray,
    labels: ndarray,
    factors: ndarray,
    values: ndarray,
    slopes: ndarray,
    start: int,
    stop: int,
) -> int:
    """Evaluate rows start..stop and count the bad labels. Arrays are flat; `factors` and `slopes` may be empty."""
    block_rows, width = max(1, BLOCK // classes), np.uint64(classes)
    spare, per_row = np.empty(block_rows * classes, np.float32), np.zeros((4, block_rows), np.float32)
    tops, true, rest, pulls = per_row[0], per_row[1], per_row[2], per_row[3]
    zero, one, faults = np.float32(0), np.float32(1), 0
    for first in range(start, stop, block_rows):
        last = min(first + block_rows, stop)
        x, own, value = logits[first * classes : last * classes], labels[first:last], values[first:last]
        odds, wild = slopes[first * classes : last * classes] if slopes.size else spare[: x.size], False
        for i in range(x.size):
            wild |= not abs(x[i]) < TAME
        if wild:
            bits = x.view(np.int32)
            for row in range(own.size):
                at = np.uint64(row * classes)  # unsigned, to skip the test for a negative index
                best = _ordered(bits[at])
                for column in range(width):
                    best = max(best, _ordered(bits[at + column]))
                tops[row] = top = np.int32(_ordered(best)).view(np.float32)
                for column in range(width):
                    odds[at + column] = x[at + column] - top
            for i in range(x.size):  # across rows, so that few classes fill the vectors too
                odds[i] = exp(odds[i])
        else:
            for i in range(x.size):
                odds[i] = exp(x[i])
        for row in range(own.size):
            if 0 <= own[row] < classes:
                at = np.uint64(row * classes + own[row])
                true[row], odds[at] = x[at] - tops[row] if wild else x[at], zero
        for row in range(own.size):
            rest[row] = total_of(odds, np.uint64(row * classes), width)
        for row in range(own.size):
            log_odds = true[row] - (log(nonzero(rest[row])) + zero * rest[row])  # the product keeps a NaN
            log_odds = np.float32(np.inf) if (rest[row] == zero) & (true[row] == true[row]) else log_odds
            value[row], pulls[row] = bound_formula(log_odds, one, (gamma, one, one))
            rest[row] = -pulls[row] / nonzero(rest[row])
        for row in range(own.size):
            at, label = np.uint64(row * classes), own[row]
            if 0 <= label < classes:
                factor = factors[np.uint64(label)] if factors.size else one
                value[row] *= factor
                scale = factor * rest[row]
                for column in range(width):
                    odds[at + column] *= scale
                odds[at + np.uint64(label)] = factor * pulls[row]
            else:
                faults += label != IGNORE
                value[row] = zero
                for column in range(width):
                    odds[at + column] = zero
    return faults


def focal(
    formula: Formula, gamma: float, x: Tensor, needs_slope: bool, labels: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, classes = x.shape
    values, slopes = np.empty(rows, np.float32), np.empty((rows if needs_slope else 0, classes), np.float32)
    arrays = flat(x), flat(labels), flat(factors), values, slopes.ravel()
    loop = partial(compiled(_loop, formula, False), np.float32(gamma), classes, *arrays)
    if any(map_ranges(loop, rows, MIN_PER_THREAD // classes)):
        raise ValueError(LABELS_OUT_OF_RANGE)
    return torch.from_numpy(values), torch.from_numpy(slopes)


@cpu_kernel
def _share(logits: ndarray, targets: ndarray, nearest: ndarray, values: ndarray, slopes: ndarray) -> None:
    for row in range(targets.size):
        near = nearest[row]
        share, far = abs(targets[row] - np.float32(near)), near + (1 if targets[row] > near else -1)
        if share:
            if logits[row, near] != -np.inf:
                values[row] += share * (logits[row, near] - logits[row, far])
            if slopes.size:
                slopes[row, near] += share
                slopes[row, far] -= share


def between_bins(formula: Formula, x: Tensor, needs_slope: bool, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Cross entropy to each target's nearest bin, with a share then moved to the bin on its other side."""
    nearest = targets.round().long()
    values, slopes = focal(formula, 0.0, x, needs_slope, nearest, None)
    _share(flat(x).reshape(x.shape), flat(targets), flat(nearest), values.numpy(), slopes.numpy())
    return values, slopes
