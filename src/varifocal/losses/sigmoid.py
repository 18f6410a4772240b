"""Losses with one sigmoid for each class and no background channel.

`inputs` are logits, p = sigmoid(inputs), and BCE(q) = -q ln p - (1-q) ln(1-p). `dim` is the class axis, by default
the last; a location is an index into the other axes.

`targets` is either dense, of the shape of `inputs` with values in [0, 1], or an integer label for each location.
The label `background` means no class. It is `num_classes` by default, and must be given if there is only one class.
With labels, `quality` is the target at each positive's true class (1 if absent). A label or dense target equal to
`ignore_index` has no loss. `weight` has one value for each location, and `class_weight` one for each class.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from varifocal.kernels.contract import IGNORE, Operands, Options, Params
from varifocal.kernels.torch_math import is_exactly
from varifocal.losses import formulas, fused
from varifocal.losses.arguments import (
    PerClass,
    Scalar,
    ambiguous_axis,
    check_reduction,
    check_tensor,
    class_axis,
    class_labels,
    constant,
    is_readable,
    location_weight,
    number,
    per_class,
    same_sizes,
    upcast,
    whole_number,
    without,
)


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: Scalar | None = 0.25,
    gamma: Scalar = 2.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    background: int | None = None,
    ignore_index: int = IGNORE,
    label_smoothing: Scalar = 0.0,
) -> Tensor:
    """Focal Loss: -alpha (1-p)^gamma ln p on positives, -(1-alpha) p^gamma ln(1-p) on negatives.

    `alpha=-1` or `None` turns that weighting off. Soft targets are treated as in torchvision. `label_smoothing`
    mixes each target with 1/2, as cross entropy over two classes does.

    >>> sigmoid_focal_loss(torch.zeros(2, 3), torch.tensor([0, 3]), reduction="positives")
    tensor(0.6931)
    """
    gamma = number("gamma", gamma)
    params: Params = (gamma, *_balance(alpha))
    smoothing = number("label_smoothing", label_smoothing, 1)
    if not is_exactly(smoothing, 0):
        formula = formulas.smoothed_focal
        params += (smoothing,)
    elif is_exactly(gamma, 0):
        formula = formulas.cross_entropy  # the same, without the cost of a power
    else:
        formula = formulas.focal
    return _loss(formula, params, inputs, targets, reduction, None, weight, class_weight, dim, background, ignore_index)


def sigmoid_cross_entropy(
    inputs: Tensor,
    targets: Tensor,
    alpha: Scalar | None = -1,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    background: int | None = None,
    ignore_index: int = IGNORE,
    label_smoothing: Scalar = 0.0,
) -> Tensor:
    """BCE; or, given `alpha`, its balanced form: alpha on positives and 1-alpha on negatives.

    >>> sigmoid_cross_entropy(torch.zeros(1, 2), torch.tensor([0]), alpha=0.75)
    tensor([[0.5199, 0.1733]])
    """
    return sigmoid_focal_loss(
        inputs,
        targets,
        alpha,
        0.0,
        reduction,
        weight=weight,
        class_weight=class_weight,
        dim=dim,
        background=background,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )


def varifocal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: Scalar = 0.75,
    gamma: Scalar = 2.0,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    iou_weighted: bool = True,
    detach_weight: bool = False,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    background: int | None = None,
    ignore_index: int = IGNORE,
) -> Tensor:
    """Varifocal Loss: q BCE(q) where the target q > 0, and -alpha p^gamma ln(1-p) elsewhere.

    `iou_weighted=False` drops the positives' factor q. `detach_weight=True` treats the p of p^gamma as a
    constant, as RT-DETR does: the same value, but about 1+gamma times less gradient on easy negatives.

    >>> varifocal_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.5545, 0.1300]])
    """
    params = number("gamma", gamma), number("alpha", alpha), float(bool(iou_weighted)), float(not detach_weight)
    common = quality, weight, class_weight, dim, background, ignore_index
    return _loss(formulas.varifocal, params, inputs, targets, reduction, *common)


def quality_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    beta: Scalar = 2.0,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    background: int | None = None,
    ignore_index: int = IGNORE,
) -> Tensor:
    """Quality Focal Loss: |q-p|^beta BCE(q).

    >>> quality_focal_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.0624, 0.1733]])
    """
    common = quality, weight, class_weight, dim, background, ignore_index
    return _loss(formulas.quality_focal, (number("beta", beta),), inputs, targets, reduction, *common)


def matchability_aware_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: Scalar = 1.0,
    gamma: Scalar = 1.5,
    reduction: str = "none",
    *,
    quality: Tensor | None = None,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    background: int | None = None,
    ignore_index: int = IGNORE,
) -> Tensor:
    """DEIM's loss: BCE(q^gamma) where q > 0, and -alpha p^gamma ln(1-p) elsewhere, with the p of p^gamma detached.

    >>> matchability_aware_loss(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor([[0.6931, 0.2451]])
    """
    params = number("gamma", gamma), number("alpha", alpha)
    common = quality, weight, class_weight, dim, background, ignore_index
    return _loss(formulas.matchability, params, inputs, targets, reduction, *common)


def gaussian_focal_loss(
    inputs: Tensor,
    heatmap: Tensor,
    alpha: Scalar = 2.0,
    beta: Scalar = 4.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    ignore_index: int = IGNORE,
) -> Tensor:
    """CornerNet's loss: -(1-p)^alpha ln p where the heatmap y is 1, else -(1-y)^beta p^alpha ln(1-p).

    `heatmap` has the shape of `inputs`, and its positives are the places where it reaches 1.

    >>> gaussian_focal_loss(torch.zeros(3), torch.tensor([1.0, 0.5, 0.0]))
    tensor([0.1733, 0.0108, 0.1733])
    """
    x = upcast(inputs)
    check_tensor(heatmap, "heatmap", x.shape, x)
    params = number("alpha", alpha), number("beta", beta)
    common = None, weight, class_weight, dim, None, ignore_index
    if reduction != "positives":
        return _loss(formulas.gaussian_focal, params, x, heatmap, reduction, *common)
    total = _loss(formulas.gaussian_focal, params, x, heatmap, "sum", *common)
    peaks = heatmap >= 1
    if ignore_index >= 1:
        peaks = peaks & (heatmap.to(x.dtype) != ignore_index)
    return total / peaks.count_nonzero().clamp(min=1)


def prior_bias(probability: float = 0.01) -> float:
    """The bias -ln((1-probability)/probability), at which every class starts out that unlikely.

    >>> round(prior_bias(), 3)
    -4.595
    """
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie strictly between 0 and 1, not {probability}")
    return -math.log((1 - probability) / probability)


def _balance(alpha: Scalar | None) -> tuple[Scalar, Scalar]:
    """The weights of a positive and of a negative."""
    if isinstance(alpha, Tensor) and alpha.numel() == 1 and is_readable(alpha):
        alpha = alpha.item()
    if alpha is None or is_exactly(alpha, -1):
        return 1.0, 1.0
    alpha = number("alpha (unless -1, for no weighting)", alpha, 1)
    return alpha, 1 - alpha


def _loss(
    formula: Callable[..., Any],
    params: Params,
    inputs: Tensor,
    targets: Tensor,
    reduction: str,
    quality: Tensor | None,
    weight: Tensor | None,
    class_weight: PerClass | None,
    dim: int | None,
    background: int | None,
    ignore_index: int,
) -> Tensor:
    x = upcast(inputs)
    check_reduction(reduction)
    ignore_index = whole_number("ignore_index", ignore_index)
    if isinstance(targets, Tensor) and targets.ndim == x.ndim - 1:
        axis = class_axis(x, dim, targets)
        locations = without(x.shape, axis)
        targets = class_labels(targets, locations, x)
        if quality is not None:
            quality = constant(quality, "quality", locations, x)
        background = _background(background, x.shape[axis], ignore_index)
    else:
        targets = constant(targets, "targets", x.shape, x)
        if quality is not None:
            raise ValueError("quality goes with label targets; dense targets already hold it")
        if weight is None and class_weight is None:
            if dim is not None:
                class_axis(x, dim, None)
            return fused.compute(
                x, Operands(targets), Options("pointwise", formula, params, reduction, None, ignore_index)
            )
        if dim is None and weight is None and x.ndim > 2 and same_sizes(x.shape[1:2], x.shape[-1:]) and x.shape[1] > 1:
            raise ambiguous_axis(x.shape)
        axis = class_axis(x, dim, weight)
        background = -1
    weight = location_weight(weight, x, axis)
    operands = Operands(targets, weight, per_class("class_weight", class_weight, x, axis), quality)
    return fused.compute(x, operands, Options("pointwise", formula, params, reduction, axis, ignore_index, background))


def _background(background: int | None, classes: int, ignore_index: int) -> int:
    if background is not None:
        if background == ignore_index:
            raise ValueError(f"background and ignore_index must differ, but both are {background}")
        return whole_number("background", background)
    if classes == 1:
        raise ValueError(
            "with one class, labels can be read two ways: pass background=0 if 1 marks the class, "
            "or background=1 if 0 does"
        )
    return classes
