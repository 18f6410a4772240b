"""Losses between pairs of boxes on the CPU: value and gradient in one pass."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels import float32_math, layout, tracing
from varifocal.kernels.contract import Evaluated, Operands, Options
from varifocal.kernels.jit import cpu_variant
from varifocal.kernels.threads import map_ranges

MIN_PER_THREAD = 10_000
bound_formula: Any = None  # each compiled copy of `_loop` sees its own


def _loop(
    eps: np.float32,
    predicted: ndarray,
    targets: ndarray,
    weight: ndarray,
    values: ndarray,
    grads: ndarray,
    start: int,
    stop: int,
) -> None:
    """Evaluate pairs start..stop. Arrays are flat, and `weight` may be empty."""
    float32_math.use_widest_vectors()  # type: ignore[call-arg]
    a = predicted[4 * start : 4 * stop]
    b = targets[4 * start : 4 * stop]
    grad = grads[4 * start : 4 * stop]
    value = values[start:stop]
    for row in range(value.size):
        left = np.uint64(4 * row)  # unsigned indices skip the test for a negative one
        top = np.uint64(4 * row + 1)
        right = np.uint64(4 * row + 2)
        bottom = np.uint64(4 * row + 3)
        value[row], grad[left], grad[top], grad[right], grad[bottom] = bound_formula(
            a[left], a[top], a[right], a[bottom], b[left], b[top], b[right], b[bottom], eps
        )
    for row, factor in enumerate(weight[start:stop]):
        value[row] *= factor
        for side in range(4):
            grad[np.uint64(4 * row + side)] *= factor


@cache
def _compile(formula: Callable[..., Tensor]) -> Any:
    primitives = {name: getattr(float32_math, name) for name in ("where", "log", "atan")}
    bound = float32_math.single(tracing.with_gradient(formula, 4), **primitives)
    return cpu_variant(_loop, formula.__name__, (formula, tracing, float32_math), bound_formula=bound)


def evaluate(x: Tensor, operands: Operands, options: Options, needs_grad: bool) -> Evaluated:
    values = np.empty(x.shape[:-1], np.float32)
    grad = np.empty(x.shape, np.float32)
    arrays = layout.flat(x), layout.flat(operands.targets), layout.flat(operands.weight), values.ravel(), grad.ravel()
    map_ranges(partial(_compile(options.formula), np.float32(options.params[0]), *arrays), values.size, MIN_PER_THREAD)
    if options.reduction == "none":
        return Evaluated(torch.from_numpy(values), torch.from_numpy(grad))
    divisor = 1 if options.reduction == "sum" else max(values.size, 1)
    return Evaluated(layout.scalar(float(values.sum()) / divisor), torch.from_numpy(grad), divisor)
