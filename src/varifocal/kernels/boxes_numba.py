"""Losses between pairs of boxes on the CPU: value and slope in one pass."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal import boxes
from varifocal.kernels import float32_math, tracing
from varifocal.kernels.jit import cpu_variant
from varifocal.kernels.pointwise_numba import flat
from varifocal.kernels.threads import map_ranges

MIN_PER_THREAD = 10_000
bound_formula: Any = None  # each compiled copy of `_loop` sees its own


def _loop(predicted: ndarray, targets: ndarray, values: ndarray, slopes: ndarray, start: int, stop: int) -> None:
    float32_math.use_widest_vectors()  # type: ignore[call-arg]
    a, b, slope = predicted[4 * start : 4 * stop], targets[4 * start : 4 * stop], slopes[4 * start : 4 * stop]
    value = values[start:stop]
    for row in range(value.size):
        left, top, right, bottom = (
            np.uint64(4 * row),
            np.uint64(4 * row + 1),
            np.uint64(4 * row + 2),
            np.uint64(4 * row + 3),
        )
        value[row], slope[left], slope[top], slope[right], slope[bottom] = bound_formula(
            a[left], a[top], a[right], a[bottom], b[left], b[top], b[right], b[bottom]
        )


@cache
def _compile(formula: Callable[[Tensor, Tensor], Tensor]) -> Any:
    primitives = {name: getattr(float32_math, name) for name in ("where", "log", "atan")}
    bound = float32_math.single(tracing.with_gradient(formula, 4), **primitives)
    return cpu_variant(_loop, formula.__name__, (formula, boxes, tracing, float32_math), bound_formula=bound)


def evaluate(
    formula: Callable[[Tensor, Tensor], Tensor], x: Tensor, needs_slope: bool, targets: Tensor
) -> tuple[Tensor, Tensor]:
    values, slopes = np.empty(len(x), np.float32), np.empty(x.shape, np.float32)
    map_ranges(partial(_compile(formula), flat(x), flat(targets), values, slopes.ravel()), len(x), MIN_PER_THREAD)
    return torch.from_numpy(values), torch.from_numpy(slopes)
