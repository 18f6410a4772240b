"""Losses over a softmax on the last axis, with one value per location.

s is the probability of the true class c. Labels run from 0 to `num_classes - 1`, and -100 is ignored. A
background class, if there is one, has a channel like any other, so `positives` and `mean` agree.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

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
    kept = labels != IGNORE
    labels = labels * kept
    require((labels >= 0) & (labels < x.shape[-1]), "labels must be 0..num_classes-1, or -100 (ignored)")
    # Ignored rows are blanked first, as they may be wholly masked with -inf.
    log_s = x.masked_fill(~kept[..., None], 0).log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    loss = (-log_s).masked_fill(~kept, 0)
    if non_negative("gamma", gamma):
        loss = loss * nonzero(-log_s.expm1()) ** gamma
    if isinstance(alpha, int | float):
        loss = loss * non_negative("alpha", alpha)
    elif alpha is not None:
        factors = _per_class(alpha, "alpha", x)
        require(factors >= 0, "alpha must be at least 0 for every class")
        loss = loss * factors[labels]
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
    labels = labels.long().flatten()
    kept = labels != IGNORE
    labels = labels * kept
    require((labels >= 0) & (labels < num_classes), "labels must be 0..num_classes-1, or -100 (ignored)")
    return labels.new_zeros(num_classes).index_add_(0, labels, kept.long()) / kept.sum().clamp(min=1)


def _per_class(values: PerClass, name: str, x: Tensor) -> Tensor:
    return constant(torch.as_tensor(values, dtype=x.dtype, device=x.device), name, x.shape[-1:], x)
