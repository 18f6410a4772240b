"""Losses with one sigmoid per class and no background channel.

`inputs` are logits with classes on the last axis, p = sigmoid(inputs), and BCE(q) = -q ln p - (1-q) ln(1-p).
`targets` is either dense, of the shape of `inputs` with values in [0, 1], or integer labels of shape
`inputs.shape[:-1]`, where `num_classes` is background and -100 is ignored. With labels, `quality` is the target
at each positive's true class (1 if absent). `weight` has one value per location, shape `inputs.shape[:-1]`.
"""

import math

from torch import Tensor

from varifocal.losses import formulas
from varifocal.losses.arguments import non_negative
from varifocal.losses.pointwise import pointwise_loss


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    background: int | None = None,
) -> Tensor:
    """Focal Loss: -alpha (1-p)^gamma ln p on positives, -(1-alpha) p^gamma ln(1-p) on negatives.

    `alpha=-1` turns the class weighting off. Soft targets are treated as in torchvision.

    >>> sigmoid_focal_loss(torch.zeros(2, 3), torch.tensor([0, 3]), reduction="positives")
    tensor(0.6931)
    """
    if alpha != -1 and not 0 <= alpha <= 1:
        raise ValueError(f"alpha must lie in [0, 1], or be -1 for no weighting, not {alpha}")
    alphas = (1.0, 1.0) if alpha == -1 else (float(alpha), 1.0 - alpha)
    params = non_negative("gamma", gamma), *alphas
    formula = formulas.focal if gamma else formulas.cross_entropy  # the same, without the cost of a power
    return pointwise_loss(formula, params, inputs, targets, reduction, None, weight, background)


def sigmoid_cross_entropy(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = -1,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    background: int | None = None,
) -> Tensor:
    """BCE; or, given `alpha`, its balanced form: alpha on positives and 1-alpha on negatives.

    >>> sigmoid_cross_entropy(torch.zeros(1, 2), torch.tensor([0]), alpha=0.75)
    tensor([[0.5199, 0.1733]])
    """
    return sigmoid_focal_loss(inputs, targets, alpha, 0.0, reduction, weight=weight, background=background)


def varifocal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.75,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    iou_weighted: bool = True,
    detach_weight: bool = False,
    weight: Tensor | None = None,
    background: int | None = None,
) -> Tensor:
    """Varifocal Loss: q BCE(q) where the target q > 0, and -alpha p^gamma ln(1-p) elsewhere.

    `iou_weighted=False` drops the positives' factor q. `detach_weight=True` treats alpha p^gamma as a
    constant, as RT-DETR does: the same value, but about 1+gamma times less gradient on easy negatives.

    >>> varifocal_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.5545, 0.1300]])
    """
    params = (
        non_negative("gamma", gamma),
        non_negative("alpha", alpha),
        1.0 if iou_weighted else 0.0,
        0.0 if detach_weight else 1.0,
    )
    return pointwise_loss(formulas.varifocal, params, inputs, targets, reduction, quality, weight, background)


def quality_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    beta: float = 2.0,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    weight: Tensor | None = None,
    background: int | None = None,
) -> Tensor:
    """Quality Focal Loss: |q-p|^beta BCE(q).

    >>> quality_focal_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.0624, 0.1733]])
    """
    params = (non_negative("beta", beta),)
    return pointwise_loss(formulas.quality_focal, params, inputs, targets, reduction, quality, weight, background)


def matchability_aware_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 1.0,
    gamma: float = 1.5,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    weight: Tensor | None = None,
    background: int | None = None,
) -> Tensor:
    """DEIM's loss: BCE(q^gamma) where q > 0, and -alpha p^gamma ln(1-p) elsewhere, with p^gamma detached.

    >>> matchability_aware_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.6931, 0.2451]])
    """
    params = non_negative("gamma", gamma), non_negative("alpha", alpha)
    return pointwise_loss(formulas.matchability, params, inputs, targets, reduction, quality, weight, background)


def gaussian_focal_loss(
    inputs: Tensor,
    heatmap: Tensor,
    alpha: float = 2.0,
    beta: float = 4.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
) -> Tensor:
    """CornerNet's loss: -(1-p)^alpha ln p where the heatmap y is 1, else -(1-y)^beta p^alpha ln(1-p).

    `heatmap` has the shape of `inputs`, and its positives are the places where it is exactly 1.

    >>> gaussian_focal_loss(torch.zeros(3), torch.tensor([1.0, 0.5, 0.0]))
    tensor([0.1733, 0.0108, 0.1733])
    """
    if isinstance(heatmap, Tensor) and heatmap.shape != inputs.shape:
        raise ValueError(f"heatmap must have shape {tuple(inputs.shape)}, not {tuple(heatmap.shape)}")
    params = non_negative("alpha", alpha), non_negative("beta", beta)
    if reduction != "positives":
        return pointwise_loss(formulas.gaussian_focal, params, inputs, heatmap, reduction, None, weight)
    total = pointwise_loss(formulas.gaussian_focal, params, inputs, heatmap, "sum", None, weight)
    return total / (heatmap == 1).count_nonzero().clamp(min=1)


def prior_bias(probability: float = 0.01) -> float:
    """The bias -ln((1-probability)/probability), at which every class starts out that unlikely.

    >>> round(prior_bias(), 3)
    -4.595
    """
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie strictly between 0 and 1, not {probability}")
    return -math.log((1 - probability) / probability)
