"""Elementwise losses on the CPU: value and gradient in one pass, a cache-sized block at a time.

A block is some whole rows, or a stretch of one class's plane (see `layout`). Arrays are flat, and an empty one stands
for one that is not given or not wanted.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels import layout
from varifocal.kernels.contract import SIGMOID_RANGE, Evaluated, Operands, Options, Params
from varifocal.kernels.float32_math import ONE, ZERO, clamped, compile_loop, in_range, total_of, use_widest_vectors
from varifocal.kernels.jit import cpu_inline
from varifocal.kernels.threads import map_ranges

BLOCK = 4096  # logits
LANES = 16
MIN_BLOCKS_PER_THREAD = 14
SKIPPED = np.float32(-1)  # in place of an ignored target
bound_formula: Any = None  # each compiled copy of a loop sees its own


@cpu_inline
def _column(label: int, background: int) -> int:
    """The labels above the background's move down to close the gap."""
    return label - ((background >= 0) & (label > background))


@cpu_inline
def _read_dense(dense: ndarray, ignore_index: int, spare: ndarray) -> tuple[ndarray, int, int, int]:
    """Targets fit for a formula, and how many are positive, ignored and out of range."""
    ignore = np.float32(ignore_index)
    positives = unusual = np.int32(0)
    for i in range(dense.size):
        positives = np.int32(positives + (dense[i] > ZERO))
        unusual = np.int32(unusual + (not (dense[i] >= ZERO) & (dense[i] <= ONE) & (dense[i] != ignore)))
    if not unusual:
        return dense, int(positives), 0, 0
    ignored = faults = 0
    for i in range(dense.size):
        skip = dense[i] == ignore
        ignored += skip
        faults += not (skip | in_range(dense[i], ONE))
        spare[i] = SKIPPED if skip else clamped(dense[i], ONE)
    return spare[: dense.size], int(positives) - ignored * (ignore_index > 0), ignored, faults


@cpu_inline
def _read_labels(
    labels: ndarray, quality: ndarray, column: int, classes: int, ignore_index: int, background: int, spare: ndarray
) -> tuple[ndarray, int, int, int]:
    """As `_read_dense`, for the plane of one class."""
    positives = ignored = faults = 0
    for i in range(labels.size):
        skip = labels[i] == ignore_index
        named = not (skip | (labels[i] == background))
        own = _column(labels[i], background)
        positive = named & (own == column)
        target = quality[i] if quality.size else ONE
        positives += positive
        ignored += skip
        faults += (named & ((own < 0) | (own >= classes))) | (positive & (not in_range(target, ONE)))
        spare[i] = SKIPPED if skip else clamped(target, ONE) if positive else ZERO
    return spare[: labels.size], positives, ignored, faults


@cpu_inline
def _weigh_rows(block: ndarray, classes: int, weight: ndarray, class_weight: ndarray) -> None:
    width = np.uint64(classes)  # unsigned indices skip the test for a negative one
    for row in range(weight.size):
        for column in range(width):
            block[np.uint64(row * classes) + column] *= weight[row]
    for row in range(block.size // classes if class_weight.size else 0):
        for column in range(width):
            block[np.uint64(row * classes) + column] *= class_weight[column]


@cpu_inline
def _weigh_plane(block: ndarray, column: int, weight: ndarray, class_weight: ndarray) -> None:
    for i in range(weight.size):
        block[i] *= weight[i]
    if class_weight.size:
        block *= class_weight[column]


@cpu_inline
def _rescale(block: ndarray, scale: float) -> None:
    if scale != 1:
        for i in range(block.size):
            block[i] *= np.float32(scale)


def _dense_loop(
    params: Params,
    sizes: tuple[int, int, int, int, int],
    scale: float,
    logits: ndarray,
    dense: ndarray,
    labels: ndarray,
    quality: ndarray,
    weight: ndarray,
    class_weight: ndarray,
    values: ndarray,
    grads: ndarray,
    start: int,
    stop: int,
) -> tuple[float, int, int, int]:
    """Evaluate blocks start..stop, with a target for every logit: it is given, or made from a plane's labels.

    Only the gradient takes `scale`.
    """
    use_widest_vectors()  # type: ignore[call-arg]
    classes, inner, step, ignore_index, background = sizes
    spare = np.empty((3, max(BLOCK, classes)), np.float32)
    total = 0.0
    positives = ignored = faults = 0
    for block in range(start, stop):
        if inner == 1:
            column = 0
            first = block * step
            last = min(first + step, logits.size // classes)
            span = slice(first * classes, last * classes)
        else:
            plane, stretch = divmod(block, -(-inner // step))
            image, column = divmod(plane, classes)
            length = min(step, inner - stretch * step)
            first = image * inner + stretch * step
            last = first + length
            span = slice(plane * inner + stretch * step, plane * inner + stretch * step + length)
        x = logits[span]
        value = values[span] if values.size else spare[0, : x.size]
        grad = grads[span] if grads.size else spare[1, : x.size]
        if dense.size:
            q, found, skipped, bad = _read_dense(dense[span], ignore_index, spare[2])
        else:
            q, found, skipped, bad = _read_labels(
                labels[first:last], quality[first:last], column, classes, ignore_index, background, spare[2]
            )
        for i in range(x.size):
            value[i], grad[i] = bound_formula(x[i], q[i], params)
        for output in value, grad:
            if inner == 1:
                _weigh_rows(output, classes, weight[first:last], class_weight)
            else:
                _weigh_plane(output, column, weight[first:last], class_weight)
            for i in range(x.size if skipped else 0):
                output[i] = ZERO if q[i] == SKIPPED else output[i]
        _rescale(grad, scale)
        total += total_of(value, np.uint64(0), np.uint64(value.size))
        positives += found
        ignored += skipped
        faults += bad
    return total, positives, ignored, faults


def _sparse_loop(
    params: Params,
    sizes: tuple[int, int, int, int, int],
    scale: float,
    logits: ndarray,
    dense: ndarray,
    labels: ndarray,
    quality: ndarray,
    weight: ndarray,
    class_weight: ndarray,
    values: ndarray,
    grads: ndarray,
    start: int,
    stop: int,
) -> tuple[float, int, int, int]:
    """As `_dense_loop`, for labelled rows. Nearly every logit is a negative, so all are taken for one, then mended."""
    use_widest_vectors()  # type: ignore[call-arg]
    classes, _, step, ignore_index, background = sizes
    spare = np.empty((2, step * classes), np.float32)
    indices = np.empty((3, step), np.int32)
    foreground, cells, skipped_rows = indices[0], indices[1], indices[2]
    picked = np.empty((4, step + LANES), np.float32)
    picked_x, picked_q, picked_value, picked_grad = picked[0], picked[1], picked[2], picked[3]
    total = 0.0
    positives = ignored = faults = 0
    for block in range(start, stop):
        first = block * step
        last = min(first + step, labels.size)
        span = slice(first * classes, last * classes)
        x = logits[span]
        value = values[span] if values.size else spare[0, : x.size]
        grad = grads[span] if grads.size else spare[1, : x.size]
        for i in range(x.size):
            value[i], grad[i] = bound_formula(x[i], ZERO, params)

        own = labels[first:last]
        count = np.uint64(0)
        for row in range(own.size):  # without a branch, as it could not be predicted
            foreground[count] = row
            count += np.uint64((own[row] != background) | (background == ignore_index))
        found = skipped = 0
        for row in foreground[:count]:
            column = _column(own[row], background)
            target = quality[first + row] if quality.size else ONE
            if own[row] == ignore_index:
                skipped_rows[skipped] = row
                skipped += 1
            elif 0 <= column < classes and in_range(target, ONE):
                cells[found] = row * classes + column
                picked_x[found] = x[cells[found]]
                picked_q[found] = clamped(target, ONE)
                found += 1
            else:
                faults += 1
        padded = found if found < 3 else found + -found % LANES  # whole vectors are faster
        for i in range(found, padded):
            picked_x[i] = picked_q[i] = ZERO
        for i in range(padded):
            picked_value[i], picked_grad[i] = bound_formula(picked_x[i], picked_q[i], params)
        for i in range(found):
            value[cells[i]] = picked_value[i]
            grad[cells[i]] = picked_grad[i]

        if weight.size or class_weight.size:
            for output in value, grad:
                _weigh_rows(output, classes, weight[first:last], class_weight)
        for row in skipped_rows[:skipped]:
            for i in range(row * classes, (row + 1) * classes):
                value[i] = grad[i] = ZERO
        _rescale(grad, scale)
        total += total_of(value, np.uint64(0), np.uint64(value.size))
        positives += found
        ignored += skipped * classes
    return total, positives, ignored, faults


def evaluate(x: Tensor, operands: Operands, options: Options, needs_grad: bool) -> Evaluated:
    x, classes, inner = layout.arranged(x, options.dim)
    logits = x.numpy(force=True)
    dense = layout.NO_FLOATS
    labels = layout.NO_LABELS
    if operands.targets.ndim == x.ndim:
        dense = layout.memory(layout.strided_like(operands.targets, x).numpy(force=True))
    else:
        labels = layout.flat(operands.targets)
    # NumPy asks for huge pages, which makes the first write to a large buffer several times cheaper.
    values = np.empty_like(logits) if options.reduction == "none" else None
    grad = np.empty_like(logits) if needs_grad else None

    if inner == 1:
        step = max(1, BLOCK // classes)
        blocks = -(-logits.size // (step * classes))
    else:
        step = BLOCK
        blocks = logits.size // inner * -(-inner // step)
    loop = _sparse_loop if inner == 1 and labels.size else _dense_loop
    # A mean's divisor is known beforehand unless targets are ignored, so its gradient seldom needs a second pass.
    early_divisor = max(logits.size, 1) if options.reduction == "mean" else 1
    task = partial(
        compile_loop(loop, options.formula, options.params[0]),
        tuple(map(np.float32, options.params)),
        (classes, inner, step, options.ignore_index, options.background),
        1 / early_divisor,
        layout.memory(logits),
        dense,
        labels,
        layout.flat(operands.quality),
        layout.flat(operands.weight),
        layout.flat(operands.class_weight),
        layout.memory(values),
        layout.memory(grad),
    )
    grain = MIN_BLOCKS_PER_THREAD * BLOCK * blocks // max(logits.size, 1)
    total, positives, ignored, faults = map(sum, zip(*map_ranges(task, blocks, grain)))
    if faults:
        raise ValueError(SIGMOID_RANGE)
    if values is not None:
        return Evaluated(torch.from_numpy(values), layout.as_tensor(grad))
    counts = {"sum": 1, "mean": logits.size - ignored, "positives": positives}
    divisor = max(counts[options.reduction], 1)
    return Evaluated(layout.scalar(total / divisor), layout.as_tensor(grad), divisor / early_divisor)
