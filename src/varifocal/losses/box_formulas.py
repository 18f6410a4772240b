"""The box losses, each written once, as PyTorch code that is also traced into a CPU kernel.

So this module may use only the methods of `kernels.tracing.Row`, and shares no helper with `varifocal.boxes`.
"""

import math
from typing import NamedTuple

from torch import Tensor


class _Pair(NamedTuple):
    """Two boxes. Sizes and offsets are (x, y) on the last axis."""

    size_a: Tensor
    size_b: Tensor
    overlap: Tensor  # negative along an axis where the boxes are apart
    union: Tensor
    iou: Tensor


def iou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return 1 - _measure(a, b, eps).iou


def log_iou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return 0 - _measure(a, b, eps).iou.clamp_min(eps).log()  # and not -0


def giou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    pair = _measure(a, b, eps)
    enclosing = _area(_enclosing_size(pair)).clamp_min(eps)
    return 1 - pair.iou + (enclosing - pair.union) / enclosing


def diou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    pair = _measure(a, b, eps)
    return 1 - pair.iou + _centre_penalty(a, b, pair, eps)


def ciou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    pair = _measure(a, b, eps)
    v = (2 / math.pi * (_aspect_angle(pair.size_b, eps) - _aspect_angle(pair.size_a, eps))).square()
    trade_off = (pair.iou > 0.5) * v / (1 - pair.iou + v).clamp_min(eps)
    return 1 - pair.iou + _centre_penalty(a, b, pair, eps) + trade_off.detach() * v


def _measure(a: Tensor, b: Tensor, eps: float) -> _Pair:
    # One `split` takes fewer operators to differentiate than two slices.
    low_a, high_a = a.split(2, -1)
    low_b, high_b = b.split(2, -1)
    size_a = high_a - low_a
    size_b = high_b - low_b
    overlap = high_a.minimum(high_b) - low_a.maximum(low_b)
    intersection = _area(overlap.relu())
    union = (_area(size_a) + _area(size_b) - intersection).clamp_min(eps)
    return _Pair(size_a, size_b, overlap, union, intersection / union)


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return width * height


def _enclosing_size(pair: _Pair) -> Tensor:
    return pair.size_a + pair.size_b - pair.overlap


def _centre_penalty(a: Tensor, b: Tensor, pair: _Pair, eps: float) -> Tensor:
    low_offset, high_offset = (a - b).split(2, -1)
    squared_distance = (low_offset + high_offset).square().sum(-1) * 0.25
    return squared_distance / (_enclosing_size(pair).square().sum(-1) + eps)


def _aspect_angle(size: Tensor, eps: float) -> Tensor:
    width, height = size.unbind(-1)
    return (width / height.clamp_min(eps)).atan()
