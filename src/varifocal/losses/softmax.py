"""Losses over a softmax on the last axis, with one value per location.

s is the probability of the true class c. Labels run from 0 to `num_classes - 1`, and -100 is ignored. A
background class, if there is one, has a channel like any other, so `positives` and `mean` agree.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from varifocal import kernels
from varifocal.kernels.pointwise_torch import IGNORE, nonzero, require
from varifocal.losses.arguments import class_labels, constant, non_negative, reduce, widened

PerClass = Tensor | Sequence[float]


def cross_entropy(inputs: Tensor, labels: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """Cross entropy: -ln s.

    >>> cross_entropy(torch.zeros(2, 4), torch.tensor([1, -100]))
    tensor([1.3863, 0.0000])
    """
    return softmax_focal_loss(inputs, labels, None, 0.0, reduction, weight=weight)


def balanced_cross_entropy(
    inputs: Tensor,
    labels: Tensor,
    frequencies: PerClass,
    reduction: str = "none",
    *,
    eps: float = 1e-6,
    weight: Tensor | None = None,
) -> Tensor:
    """Cross entropy over the class's frequency: -ln s / (f_c + eps), where the frequencies are fractions.

    >>> balanced_cross_entropy(torch.zeros(2, 2), torch.tensor([0, 1]), [0.9, 0.1])
    tensor([0.7702, 6.9314])
    """
    fractions = _per_class(frequencies, "frequencies", widened(inputs))
    require((fractions >= 0) & (fractions <= 1), "frequencies must be fractions in [0, 1], not counts")
    alpha = 1 / nonzero(fractions + non_negative("eps", eps))
    return softmax_focal_loss(inputs, labels, alpha, 0.0, reduction, weight=weight)


def softmax_focal_loss(
    inputs: Tensor,
    labels: Tensor,
    alpha: PerClass | float | None = None,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
) -> Tensor:
    """Focal Loss over a softmax: -alpha_c (1-s)^gamma ln s. `alpha` is one number, or one per class.

    >>> softmax_focal_loss(torch.zeros(1, 4), torch.tensor([1]))
    tensor([0.7798])
    """
    x = widened(inputs)
    labels = class_labels(labels, x)
    classes, kept = _checked(labels, x.shape[-1])
    if torch.compiler.is_compiling() or kernels.backend_for(x) != "numba" or not x.numel():
        log_s = _log_chances(x, labels)
    else:
        log_s = _LogChances.apply(x.reshape(-1, x.shape[-1]), labels.flatten()).view_as(labels)
    loss = 0 - log_s  # and not -0
    if non_negative("gamma", gamma):
        loss = loss * nonzero(-log_s.expm1()) ** gamma
    if isinstance(alpha, (int, float)):
        loss = loss * non_negative("alpha", alpha)
    elif alpha is not None:
        factors = _per_class(alpha, "alpha", x)
        require(factors >= 0, "alpha must be at least 0 for every class")
        loss = loss * factors.take(classes)
    return reduce(loss, reduction, weight, kept)


def distribution_focal_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None
) -> Tensor:
    """Distribution Focal Loss over bins 0..n: -(i+1-y) ln S_i - (y-i) ln S_(i+1), where i = floor(y).

    `inputs` is `[..., n+1]`, and `targets` holds y in [0, n], in bins.

    >>> distribution_focal_loss(torch.zeros(1, 17), torch.tensor([3.25]))
    tensor([2.8332])
    """
    x = widened(inputs)
    if x.ndim == 0 or x.shape[-1] < 2:
        raise ValueError(f"the last axis of inputs must hold at least two bins; got {tuple(x.shape)}")
    y = constant(targets, "targets", x.shape[:-1], x).to(x.dtype)[..., None]
    last = x.shape[-1] - 1
    require((y >= 0) & (y <= last), "targets must lie between the first bin and the last")
    below = y.long().clamp(max=last - 1)
    shares = torch.cat([below + 1 - y, y - below], -1)
    log_s = x.log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1)).masked_fill(shares == 0, 0)
    return reduce(-(shares * log_s).sum(-1), reduction, weight)


def class_frequencies(labels: Tensor, num_classes: int) -> Tensor:
    """Each class's share of the labels that are not ignored.

    >>> class_frequencies(torch.tensor([0, 0, 0, 2, -100]), 3)
    tensor([0.7500, 0.0000, 0.2500])
    """
    if labels.is_floating_point():
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    classes, kept = _checked(labels.long().flatten(), num_classes)
    return classes.new_zeros(num_classes).index_add_(0, classes, kept.long()) / kept.sum().clamp(min=1)


def _checked(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The labels with 0 in place of each that is ignored, and which are not."""
    kept = labels != IGNORE
    classes = labels * kept
    require(classes.clamp(0, count - 1) == classes, "labels must be 0..num_classes-1, or -100 (ignored)")
    return classes, kept


def _log_chances(x: Tensor, labels: Tensor) -> Tensor:
    """ln s, or 0 where ignored. Those rows are blanked first, as they may be wholly masked with -inf."""
    ignored = labels[..., None] == IGNORE
    log_s = x.masked_fill(ignored, 0).log_softmax(-1).gather(-1, labels[..., None].clamp(min=0))
    return log_s.masked_fill(ignored, 0)[..., 0]


class _LogChances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(x, labels)
        return kernels.load("softmax", "numba").forward(x, labels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # double backward
            return torch.autograd.grad(_log_chances(x, labels), x, grad, create_graph=True)[0], None
        return kernels.load("softmax", "numba").backward(grad, x, labels), None


def _per_class(values: PerClass, name: str, x: Tensor) -> Tensor:
    return constant(torch.as_tensor(values, dtype=x.dtype, device=x.device), name, x.shape[-1:], x)
