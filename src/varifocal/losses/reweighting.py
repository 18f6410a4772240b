"""Weights that favour well-placed positives. Every tensor has one value per positive."""

import torch
from torch import Tensor
from torch.nn import functional

from varifocal.kernels.torch_math import reduce
from varifocal.losses.arguments import Scalar, check_reduction, check_tensor, constant, number, upcast


def iou_balanced_weights(ious: Tensor, losses: Tensor, eta: Scalar = 1.5) -> Tensor:
    """Weights for the true-class `losses`: IoU^eta, rescaled so that their total stays the same.

    >>> iou_balanced_weights(torch.tensor([0.25, 1.0]), torch.ones(2))
    tensor([0.2222, 1.7778])
    """
    return _keeping_total(upcast(ious, "ious").detach() ** number("eta", eta), losses)


def iou_balanced_box_weights(ious: Tensor, delta: Scalar = 1.5, scale: Scalar = 3.049) -> Tensor:
    """Weights for a smooth L1 box loss: scale IoU^delta. The defaults are the authors', for RetinaNet.

    >>> iou_balanced_box_weights(torch.tensor([0.25, 1.0]))
    tensor([0.3811, 3.0490])
    """
    return number("scale", scale) * upcast(ious, "ious").detach() ** number("delta", delta)


def pisa_weights(
    ious: Tensor, objects: Tensor, labels: Tensor, losses: Tensor, k: Scalar = 2.0, bias: Scalar = 0.0
) -> Tensor:
    """PISA's sample weights (ISR-P): (bias + (1-bias)(n-r)/n)^k, rescaled to keep the total of `losses`.

    Positives are ranked by IoU within their object; r is then the place within the class by that rank and
    falling IoU, and n is the size of the largest class. `objects` must be distinct across a batch's images.

    >>> pisa_weights(torch.tensor([0.9, 0.8, 0.6]), torch.tensor([0, 0, 1]), torch.zeros(3), torch.ones(3))
    tensor([1.9286, 0.2143, 0.8571])
    """
    ious = upcast(ious, "ious").detach()
    if ious.ndim != 1:
        raise ValueError(f"ious must have one axis, not shape {tuple(ious.shape)}")
    check_tensor(objects, "objects", ious.shape, ious)
    check_tensor(labels, "labels", ious.shape, ious)
    by_iou = ious.argsort(descending=True, stable=True)
    by_rank = by_iou[_rank_within(objects, by_iou)[by_iou].argsort(stable=True)]
    rank = _rank_within(labels, by_rank).to(ious.dtype)
    largest_class = functional.pad(rank + 1, (0, 1)).amax()  # padded, since there may be no positives
    return _keeping_total(_eased(1 - rank / largest_class, k, bias), losses)


def pisa_regression_loss(
    inputs: Tensor, box_losses: Tensor, k: Scalar = 1.0, bias: Scalar = 0.2, reduction: str = "none"
) -> Tensor:
    """PISA's classification-aware regression loss (CARL): c times each positive's box loss.

    c is (bias + (1-bias) p)^k rescaled to mean 1, and p = sigmoid(inputs) is the true class's score. The
    gradient reaches both arguments, so a badly placed box lowers its own score.

    >>> pisa_regression_loss(torch.tensor([0.0, 20.0]), torch.ones(2))
    tensor([0.7500, 1.2500])
    """
    x = upcast(inputs)
    check_tensor(box_losses, "box_losses", x.shape, x)
    c = _eased(x.sigmoid(), k, bias)
    return reduce(c * (c.numel() / c.sum().clamp(min=1e-12)) * box_losses, check_reduction(reduction))


def _eased(importance: Tensor, k: Scalar, bias: Scalar) -> Tensor:
    bias = number("bias", bias, 1)
    return (bias + (1 - bias) * importance) ** number("k", k)


def _keeping_total(weights: Tensor, losses: Tensor) -> Tensor:
    losses = constant(losses, "losses", weights.shape, weights)
    return weights * losses.sum() / ((weights * losses).sum() + 1e-6)


def _rank_within(groups: Tensor, order: Tensor) -> Tensor:
    """Each item's place among those of its group, when all are listed in `order`."""
    sorted_groups, regrouped = groups[order].sort(stable=True)
    group_starts = torch.searchsorted(sorted_groups, sorted_groups)
    ranks = torch.arange(order.shape[0], device=order.device) - group_starts
    return ranks.scatter(0, order[regrouped], ranks)
