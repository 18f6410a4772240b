"""Elementwise losses in plain PyTorch."""

import torch
from torch import Tensor

from varifocal.kernels.contract import SIGMOID_RANGE, SLACK, Evaluated, Operands, Options
from varifocal.kernels.modes import require, require_within
from varifocal.kernels.torch_math import along


def loss(x: Tensor, operands: Operands, options: Options) -> Tensor:
    return evaluate(x, operands, options, needs_grad=False).loss


def evaluate(x: Tensor, operands: Operands, options: Options, needs_grad: bool) -> Evaluated:
    dim = options.dim or 0
    if operands.targets.ndim == x.ndim:
        ignored = operands.targets == options.ignore_index
        q = _clamped(operands.targets.masked_fill(ignored, 0))
        positive = q
    else:
        labels = operands.targets.unsqueeze(dim)
        ignored = labels == options.ignore_index
        q, positive = _expand_labels(x, labels, ignored, operands.quality, options)

    kept = ~ignored
    factor = kept
    if operands.weight is not None:
        factor = operands.weight.unsqueeze(dim).masked_fill(ignored, 0)
    if operands.class_weight is not None:
        factor = factor * along(operands.class_weight, dim, x.ndim)

    # Ignored logits are blanked, since a NaN would survive a factor of 0.
    value, grad = options.formula(x.masked_fill(ignored, 0), q, options.params)
    value = value * factor
    grad = grad * factor if needs_grad else None
    if options.reduction == "none":
        return Evaluated(value, grad)
    if options.reduction == "sum":
        return Evaluated(value.sum(), grad)
    counted = positive if options.reduction == "positives" else kept.expand_as(x)
    divisor = counted.count_nonzero().clamp(min=1)
    return Evaluated(value.sum() / divisor, grad, divisor)


def _expand_labels(
    x: Tensor, labels: Tensor, ignored: Tensor, quality: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Dense targets, and which locations are positive."""
    dim = options.dim or 0
    class_labels = torch.arange(x.shape[dim], device=x.device)
    if options.background >= 0:
        class_labels = class_labels + (class_labels >= options.background)
    labels = labels.masked_fill(ignored, options.background)
    true_class = labels == along(class_labels, dim, x.ndim)
    positive = true_class.any(dim, keepdim=True)
    require(positive | (labels == options.background), SIGMOID_RANGE)
    if quality is None:
        return true_class.to(x.dtype), positive
    return true_class * _clamped(quality.unsqueeze(dim).where(positive, 0)), positive


def _clamped(targets: Tensor) -> Tensor:
    require_within(targets, -SLACK, 1 + SLACK, SIGMOID_RANGE)
    return targets.clamp(0, 1)
