"""Elementwise losses in plain PyTorch, and the primitives that formulas are written in.

A formula is `formula(x, q, params) -> (value, slope)` for one logit `x` and one target `q`. It may use
arithmetic, comparisons, float literals and the primitives below, which other backends swap for their own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

IGNORE = -100
OUT_OF_RANGE = (
    "targets out of range: labels must be 0..num_classes (num_classes is background) or -100 (ignored), "
    "and dense targets and quality must lie in [0, 1]"
)

LABELS_OUT_OF_RANGE = "labels must be 0..num_classes-1, or -100 (ignored)"  # of a softmax

Params = tuple[float, ...]
Formula = Callable[[Tensor, Tensor, Params], tuple[Tensor, Tensor]]


class Targets(NamedTuple):
    """What `[rows, classes]` logits are compared with: either `dense` or `labels` is set."""

    dense: Tensor | None  # [rows, classes]
    labels: Tensor | None  # [rows], int64
    quality: Tensor | None  # [rows]
    weight: Tensor | None  # [rows]


class Evaluated(NamedTuple):
    loss: Tensor  # [rows, classes], or their sum
    slope: Tensor  # [rows, classes]; may be empty if no gradient was asked for
    counts: Tensor  # positives, and elements that are not ignored


where, exp, log = torch.where, torch.exp, torch.log


def logistic(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """p, 1 - p, -ln p and -ln(1 - p), each accurate in both tails and finite unless x is NaN."""
    largest = torch.finfo(x.dtype).max
    x = x.clamp(-largest, largest)
    return x.sigmoid(), (-x).sigmoid(), -logsigmoid(x), -logsigmoid(-x)


def nonzero(x: Tensor) -> Tensor:
    """A non-negative x, raised just enough to divide by it or take its logarithm."""
    return x.clamp(min=torch.finfo(x.dtype).tiny)


def power(base: Tensor, log_base: Tensor, exponent: float) -> Tensor:
    """base ** exponent. The exponent must be `params[0]`, on which kernels specialise."""
    return base * base if exponent == 2 else torch.exp(exponent * log_base)


def require(condition: Tensor, message: str) -> None:
    """Raise `ValueError` on the CPU; elsewhere assert on the device, so that the host never waits."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def check_and_count(targets: Targets, classes: int) -> Tensor:
    dense, labels, quality, _ = targets
    if dense is not None:
        require((dense >= 0) & (dense <= 1), OUT_OF_RANGE)
        positives = dense.count_nonzero()
        return torch.stack([positives, torch.full_like(positives, dense.numel())])
    assert labels is not None
    positive, kept = (labels >= 0) & (labels < classes), labels != IGNORE
    sound = positive if quality is None else positive & (quality >= 0) & (quality <= 1)
    require(sound | (labels == classes) | ~kept, OUT_OF_RANGE)
    return torch.stack([positive.sum(), kept.sum() * classes])


def evaluate(
    formula: Formula, params: Params, x: Tensor, targets: Targets, summed: bool, needs_slope: bool
) -> Evaluated:
    counts = check_and_count(targets, x.shape[1])
    q, labels, quality, weight = targets
    if labels is not None:
        true_class = labels[:, None] == torch.arange(x.shape[1], device=x.device)
        q = true_class.to(x.dtype) if quality is None else where(true_class, quality[:, None], 0.0)
    assert q is not None
    value, slope = formula(x, q, params)
    if weight is not None:
        value, slope = value * weight[:, None], slope * weight[:, None]
    if labels is not None:
        ignored = labels[:, None] == IGNORE
        value, slope = value.masked_fill(ignored, 0), slope.masked_fill(ignored, 0)
    return Evaluated(value.sum() if summed else value, slope, counts)
