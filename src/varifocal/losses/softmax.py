"""Losses over a softmax on the last axis, with one value per location.

s is the probability of the true class c. Labels run from 0 to `num_classes - 1`, and -100 is ignored. A
background class, if there is one, has a channel like any other, so `positives` and `mean` agree.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from varifocal import kernels
from varifocal.kernels.pointwise_torch import IGNORE, LABELS_OUT_OF_RANGE, nonzero, require
from varifocal.losses import formulas
from varifocal.losses.arguments import class_labels, constant, non_negative, reduce, upcast
from varifocal.losses.rowwise import has_kernel, rowwise_loss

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
    x = upcast(inputs)
    fractions = _per_class(frequencies, "frequencies", x)
    require(fractions.clamp(0, 1) == fractions, "frequencies must be fractions in [0, 1], not counts")
    return _focal(x, labels, nonzero(fractions + non_negative("eps", eps)).reciprocal_(), 0.0, reduction, weight)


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
    x = upcast(inputs)
    factors = None
    if isinstance(alpha, (int, float)):
        factors = x.new_full(x.shape[-1:], non_negative("alpha", alpha))
    elif alpha is not None:
        factors = _per_class(alpha, "alpha", x)
        require(factors >= 0, "alpha must be at least 0 for every class")
    return _focal(x, labels, factors, non_negative("gamma", gamma), reduction, weight)


def distribution_focal_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None
) -> Tensor:
    """Distribution Focal Loss over bins 0..n: -(i+1-y) ln S_i - (y-i) ln S_(i+1), where i = floor(y).

    `inputs` is `[..., n+1]`, and `targets` holds y in [0, n], in bins.

    >>> distribution_focal_loss(torch.zeros(1, 17), torch.tensor([3.25]))
    tensor([2.8332])
    """
    x = upcast(inputs)
    if x.ndim == 0 or x.shape[-1] < 2:
        raise ValueError(f"the last axis of inputs must hold at least two bins; got {tuple(x.shape)}")
    y = constant(targets, "targets", x.shape[:-1], x).to(x.dtype)
    require(y.clamp(0, x.shape[-1] - 1) == y, "targets must lie between the first bin and the last")
    if not has_kernel(x):
        return reduce(_plain_distribution(x, y), reduction, weight)
    fast = partial(kernels.load("softmax", "numba").between_bins, formulas.focal)
    return reduce(rowwise_loss(_plain_distribution, fast, x, y), reduction, weight)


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
    require(classes.clamp(0, count - 1) == classes, LABELS_OUT_OF_RANGE)
    return classes, kept


def _focal(
    x: Tensor, labels: Tensor, factors: Tensor | None, gamma: float, reduction: str, weight: Tensor | None
) -> Tensor:
    labels = class_labels(labels, x)
    if has_kernel(x):
        fast = partial(kernels.load("softmax", "numba").focal, formulas.focal, gamma)
        loss = rowwise_loss(partial(_plain_focal, gamma=gamma), fast, x, labels, factors)
    else:
        loss = _plain_focal(x, labels, factors, gamma)
    return reduce(loss, reduction, weight, None if reduction in ("none", "sum") else labels != IGNORE)


def _plain_focal(x: Tensor, labels: Tensor, factors: Tensor | None, gamma: float) -> Tensor:
    classes, kept = _checked(labels, x.shape[-1])
    # Ignored rows are blanked first, as they may be wholly masked with -inf.
    log_s = x.where(kept[..., None], 0).log_softmax(-1).gather(-1, classes[..., None])[..., 0].where(kept, 0)
    loss = 0 - log_s  # and not -0
    if gamma:
        loss = loss * nonzero(-log_s.expm1()) ** gamma
    return loss if factors is None else loss * factors.take(classes)


def _plain_distribution(x: Tensor, y: Tensor) -> Tensor:
    below = y.long().clamp(max=x.shape[-1] - 2)
    shares = torch.stack([below + 1 - y, y - below], -1)
    log_s = x.log_softmax(-1).gather(-1, torch.stack([below, below + 1], -1)).masked_fill(shares == 0, 0)
    return -(shares * log_s).sum(-1)


def _per_class(values: PerClass, name: str, x: Tensor) -> Tensor:
    return constant(torch.as_tensor(values, dtype=x.dtype, device=x.device), name, x.shape[-1:], x)
