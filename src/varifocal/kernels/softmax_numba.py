"""The log-probability of each row's true class on the CPU, and its gradient, with no dense softmax kept between."""

from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels.float32_math import exp, total_of
from varifocal.kernels.jit import cpu_inline, cpu_kernel
from varifocal.kernels.pointwise_numba import BLOCK, MIN_PER_THREAD
from varifocal.kernels.pointwise_torch import IGNORE
from varifocal.kernels.threads import map_ranges


@cpu_inline
def _ordered(bits: np.int32) -> np.int32:
    """A float's bits as an integer of the same rank, and back again. Only an integer maximum vectorises."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@cpu_kernel
def _loop(logits: ndarray, labels: ndarray, per_row: ndarray, slopes: ndarray, start: int, stop: int) -> None:
    """If `slopes` is empty, write ln s to `per_row`. If not, fill it with the gradient of sum(`per_row` ln s)."""

    classes, bits = logits.shape[1], logits.view(np.int32)
    block_rows = max(1, BLOCK // classes)
    odds = np.empty((block_rows, classes), np.float32)
    flat, tops = odds.ravel(), np.empty(block_rows, np.float32)
    for first in range(start, stop, block_rows):
        count = min(block_rows, stop - first)
        for row in range(count):
            best = _ordered(bits[first + row, 0])
            for column in range(classes):
                best = max(best, _ordered(bits[first + row, column]))
            tops[row] = top = np.int32(_ordered(best)).view(np.float32)
            for column in range(classes):
                odds[row, column] = logits[first + row, column] - top
        for i in range(count * classes):  # across rows, so that few classes fill the vectors too
            flat[i] = exp(flat[i])
        for row in range(count):
            at, label, total = first + row, labels[first + row], total_of(odds[row])
            if not slopes.size:
                per_row[at] = 0 if label == IGNORE else logits[at, label] - tops[row] - np.log(total)
            elif label == IGNORE:
                for column in range(classes):
                    slopes[at, column] = 0
            else:
                factor = -per_row[at] / total
                for column in range(classes):
                    slopes[at, column] = factor * odds[row, column]
                slopes[at, label] = factor * (odds[row, label] - total)


def _run(x: Tensor, labels: Tensor, per_row: ndarray, slopes: ndarray) -> None:
    arrays = (tensor.detach().contiguous().numpy() for tensor in (x, labels))
    map_ranges(partial(_loop, *arrays, per_row, slopes), len(x), MIN_PER_THREAD // x.shape[1])


def forward(x: Tensor, labels: Tensor) -> Tensor:
    _run(x, labels, log_s := np.empty(len(x), np.float32), np.empty((0, 0), np.float32))
    return torch.from_numpy(log_s)


def backward(grad: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    _run(x, labels, grad.contiguous().numpy(), slopes := np.empty(x.shape, np.float32))
    return torch.from_numpy(slopes)
