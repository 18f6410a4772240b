"""Elementwise losses on the CPU: value and slope in one pass, a cache-sized block at a time."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from varifocal.kernels import float32_math
from varifocal.kernels.jit import cpu_variant
from varifocal.kernels.pointwise_torch import IGNORE, OUT_OF_RANGE, Evaluated, Formula, Params, Targets
from varifocal.kernels.threads import map_ranges

BLOCK = 4096  # logits
LANES = 16
MIN_PER_THREAD = 60_000
_NO_FLOATS, _NO_LABELS = np.empty(0, np.float32), np.empty(0, np.int64)
bound_formula: Any = None  # each compiled copy of `_loop` sees its own


def _loop(
    params: Params,
    classes: int,
    logits: ndarray,
    dense: ndarray,
    labels: ndarray,
    quality: ndarray,
    weight: ndarray,
    values: ndarray,
    slopes: ndarray,
    start: int,
    stop: int,
) -> tuple[float, int, int, int]:
    """Evaluate rows start..stop. Arrays are flat, and an empty one stands for one not given or not wanted."""
    float32_math.use_widest_vectors()  # type: ignore[call-arg]
    block_rows = max(1, BLOCK // classes)
    spare_values = np.empty(block_rows * classes, np.float32)
    spare_slopes = np.empty(block_rows * classes, np.float32)
    places = np.empty(block_rows, np.int32)
    picked = np.zeros((4, block_rows + LANES), np.float32)
    picked_x, picked_q, picked_value, picked_slope = picked[0], picked[1], picked[2], picked[3]
    zero, one = np.float32(0), np.float32(1)
    total, positives, ignored, faults = 0.0, 0, 0, 0
    for first in range(start, stop, block_rows):
        last = min(first + block_rows, stop)
        low, high = first * classes, last * classes
        x = logits[low:high]
        value = values[low:high] if values.size else spare_values[: x.size]
        slope = slopes[low:high] if slopes.size else spare_slopes[: x.size]
        if dense.size:
            q = dense[low:high]
            for i in range(x.size):
                value[i], slope[i] = bound_formula(x[i], q[i], params)
            for i in range(x.size):
                positives += q[i] > zero
                faults += not (q[i] >= zero) & (q[i] <= one)
        else:
            # Nearly every logit is a negative, so treat all as such and then mend the rest.
            for i in range(x.size):
                value[i], slope[i] = bound_formula(x[i], zero, params)
            block_labels, count = labels[first:last], np.uint64(0)
            for row in range(block_labels.size):  # without a branch, as it could not be predicted
                places[count] = row
                count += np.uint64(block_labels[row] != classes)
            found = 0
            for row in places[:count]:
                label, target = block_labels[row], quality[first + row] if quality.size else one
                if 0 <= label < classes and zero <= target <= one:
                    places[found] = row * classes + label
                    picked_x[found], picked_q[found] = x[places[found]], target
                    found += 1
                elif label == IGNORE:
                    ignored += classes
                    for i in range(row * classes, (row + 1) * classes):
                        value[i] = slope[i] = zero
                else:
                    faults += 1
            for i in range(found if found < 3 else found + -found % LANES):  # whole vectors are faster
                picked_value[i], picked_slope[i] = bound_formula(picked_x[i], picked_q[i], params)
            for i in range(found):
                value[places[i]], slope[places[i]] = picked_value[i], picked_slope[i]
            positives += found
        if weight.size:
            for row in range(last - first):
                factor, offset = weight[first + row], np.uint64(row * classes)
                for column in range(np.uint64(classes)):  # unsigned, to skip the test for a negative index
                    value[offset + column] *= factor
                    slope[offset + column] *= factor
        total += float32_math.total_of(value, np.uint64(0), np.uint64(value.size))
    return total, positives, ignored, faults


@cache
def compiled(loop: Callable[..., Any], formula: Formula, squared: bool) -> Any:
    primitives = {name: getattr(float32_math, name) for name in ("where", "exp", "log", "logistic", "nonzero")}
    bound = float32_math.single(formula, power=float32_math.square if squared else float32_math.power, **primitives)
    return cpu_variant(loop, f"{formula.__name__}_{squared}", (formula, float32_math), bound_formula=bound)


def flat(tensor: torch.Tensor | None, absent: ndarray = _NO_FLOATS) -> ndarray:
    return absent if tensor is None else tensor.numpy().ravel()


def evaluate(
    formula: Formula, params: Params, x: torch.Tensor, targets: Targets, summed: bool, needs_slope: bool
) -> Evaluated:
    rows, classes = x.shape
    dense, labels, quality, weight = targets
    if labels is None and weight is None:
        rows, classes = rows * classes, 1  # rows mean nothing here, and very long ones would not fit a block
    # NumPy asks for huge pages, which makes the first write to a large buffer several times cheaper.
    values = np.empty(0 if summed else x.numel(), np.float32)
    slopes = np.empty(x.numel() if needs_slope else 0, np.float32)
    arrays = flat(x), flat(dense), flat(labels, _NO_LABELS), flat(quality), flat(weight), values, slopes
    loop = partial(compiled(_loop, formula, params[0] == 2), tuple(map(np.float32, params)), classes, *arrays)
    total, positives, ignored, faults = map(sum, zip(*map_ranges(loop, rows, MIN_PER_THREAD // classes)))
    if faults:
        raise ValueError(OUT_OF_RANGE)
    return Evaluated(
        torch.from_numpy(np.array(total, np.float32) if summed else values.reshape(x.shape)),
        torch.from_numpy(slopes.reshape(x.shape) if needs_slope else slopes),
        torch.from_numpy(np.array([positives, x.numel() - ignored])),
    )
