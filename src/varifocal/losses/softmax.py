"""Losses over a softmax, with one value for each location.

s is the probability of the true class c. Labels run from 0 to `num_classes - 1`; a background class, if there is
one, has a channel like any other. In their place may stand probabilities of the inputs' shape.

`dim` is the class axis, by default the last. `ignore_index`, `label_smoothing` and `class_weight` mean what they do
in `torch.nn.functional.cross_entropy`, where the last is called `weight`. Our `weight` has one value for each location.
"""

import math

import torch
from torch import Tensor

from varifocal.kernels.contract import IGNORE, LABEL_RANGE, Operands, Options
from varifocal.kernels.modes import is_eager, require_within
from varifocal.kernels.torch_math import is_exactly
from varifocal.losses import formulas, fused
from varifocal.losses.arguments import (
    PerClass,
    Scalar,
    ambiguous_axis,
    check_reduction,
    class_axis,
    class_labels,
    constant,
    location_weight,
    number,
    per_class,
    upcast,
    whole_number,
    without,
)

SMALL = 16_000  # logits
_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def cross_entropy(
    inputs: Tensor,
    labels: Tensor,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    ignore_index: int = IGNORE,
    label_smoothing: Scalar = 0.0,
) -> Tensor:
    """Cross entropy: -ln s.

    >>> cross_entropy(torch.zeros(2, 4), torch.tensor([1, -100]))
    tensor([1.3863, 0.0000])
    """
    x = upcast(inputs)
    axis = _class_axis(x, dim, labels)
    class_weight = per_class("class_weight", class_weight, x, axis)
    if weight is None and is_exactly(label_smoothing, 0):
        loss = _small_cross_entropy(x, labels, axis, reduction, class_weight, ignore_index)
        if loss is not None:
            return loss
    params = 0.0, 1.0, number("label_smoothing", label_smoothing, 1)
    return _loss(x, labels, axis, params, reduction, weight, class_weight, ignore_index)


def balanced_cross_entropy(
    inputs: Tensor,
    labels: Tensor,
    frequencies: PerClass,
    reduction: str = "none",
    *,
    eps: float = 1e-6,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    ignore_index: int = IGNORE,
    label_smoothing: Scalar = 0.0,
) -> Tensor:
    """Cross entropy over the class's frequency: -ln s / (f_c + eps), where the frequencies are fractions.

    >>> balanced_cross_entropy(torch.zeros(2, 2), torch.tensor([0, 1]), [0.9, 0.1])
    tensor([0.7702, 6.9314])
    """
    x = upcast(inputs)
    axis = _class_axis(x, dim, labels)
    fractions = per_class("frequencies", frequencies, x, axis, highest=1)
    if fractions is None:
        raise TypeError("frequencies must be one fraction for each class, not None")
    floor = number("eps", eps) + torch.finfo(x.dtype).tiny  # so that a class that never occurs has a finite weight
    alpha = (fractions + floor).reciprocal()
    class_weight = per_class("class_weight", class_weight, x, axis)
    if weight is None and class_weight is None and is_exactly(label_smoothing, 0) and reduction != "mean":
        loss = _small_cross_entropy(x, labels, axis, reduction, alpha, ignore_index)
        if loss is not None:
            return loss
    params = 0.0, 1.0, number("label_smoothing", label_smoothing, 1)
    return _loss(x, labels, axis, params, reduction, weight, class_weight, ignore_index, alpha)


def softmax_focal_loss(
    inputs: Tensor,
    labels: Tensor,
    alpha: PerClass | float | None = None,
    gamma: Scalar = 2.0,
    reduction: str = "none",
    *,
    weight: Tensor | None = None,
    class_weight: PerClass | None = None,
    dim: int | None = None,
    ignore_index: int = IGNORE,
    label_smoothing: Scalar = 0.0,
) -> Tensor:
    """Focal Loss over a softmax: -alpha_c (1-s)^gamma ln s. `alpha` is one number, or one for each class.

    Unlike `class_weight`, `alpha` leaves the divisor of a mean alone. With probabilities or `label_smoothing`, each
    class has such a term, times its share of the target.

    >>> softmax_focal_loss(torch.zeros(1, 4), torch.tensor([1]))
    tensor([0.7798])
    """
    x = upcast(inputs)
    axis = _class_axis(x, dim, labels)
    scale: Scalar = 1.0
    class_alpha = None
    if isinstance(alpha, (int, float)) or getattr(alpha, "ndim", None) == 0:
        scale = number("alpha", alpha)  # type: ignore[arg-type]
    else:
        class_alpha = per_class("alpha", alpha, x, axis)
    class_weight = per_class("class_weight", class_weight, x, axis)
    params = number("gamma", gamma), scale, number("label_smoothing", label_smoothing, 1)
    return _loss(x, labels, axis, params, reduction, weight, class_weight, ignore_index, class_alpha)


def distribution_focal_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Distribution Focal Loss over bins 0..n: -(i+1-y) ln S_i - (y-i) ln S_(i+1), where i = floor(y).

    `inputs` has n+1 bins on the axis `dim`, and `targets` holds y in [0, n], in bins.

    >>> distribution_focal_loss(torch.zeros(1, 17), torch.tensor([3.25]))
    tensor([2.8332])
    """
    x = upcast(inputs)
    if dim is None and x.ndim == 3:  # always [boxes, sides, bins]
        dim = -1
    axis = class_axis(x, dim, targets)
    if x.shape[axis] < 2:
        raise ValueError(f"axis {axis} of inputs must hold at least two bins; got {tuple(x.shape)}")
    operands = Operands(constant(targets, "targets", without(x.shape, axis), x), location_weight(weight, x, axis))
    options = Options("softmax", formulas.softmax_cross_entropy, (0.0, 1.0, 0.0), check_reduction(reduction), axis)
    return fused.compute(x, operands, options)


def class_frequencies(labels: Tensor, num_classes: int, *, ignore_index: int = IGNORE) -> Tensor:
    """Each class's share of the labels that are not ignored.

    >>> class_frequencies(torch.tensor([0, 0, 0, 2, -100]), 3)
    tensor([0.7500, 0.0000, 0.2500])
    """
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise TypeError(f"labels must be a tensor of integers, not {getattr(labels, 'dtype', type(labels))}")
    labels = labels.long().flatten()
    kept = labels != ignore_index
    classes = labels * kept
    require_within(classes, 0, num_classes - 1, LABEL_RANGE)
    counts = classes.new_zeros(num_classes).scatter_add(0, classes, kept.long())
    return counts / kept.sum().clamp(min=1)


def _class_axis(x: Tensor, dim: int | None, labels: Tensor) -> int:
    if dim is None and x.ndim > 2 and _are_probabilities(labels, x):  # they fit every axis
        raise ambiguous_axis(x.shape)
    return class_axis(x, dim, labels)


def _are_probabilities(labels: Tensor, x: Tensor) -> bool:
    return isinstance(labels, Tensor) and labels.is_floating_point() and labels.ndim == x.ndim


def _small_cross_entropy(
    x: Tensor, labels: Tensor, axis: int, reduction: str, class_weight: Tensor | None, ignore_index: int
) -> Tensor | None:
    """PyTorch's own loss of a small input, which takes less time than calling a kernel from autograd does.

    Returns None where the two differ: for bad arguments, logits that are not finite, and a mean of nothing.
    """
    if not (isinstance(labels, Tensor) and labels.is_cpu and labels.dtype == torch.int64):
        return None
    if not (axis == 1 and x.is_cpu and is_eager(x) and x.numel() <= SMALL):
        return None
    if not math.isfinite(x.detach().sum().item()):
        return None
    try:
        code = _REDUCTION_CODES[reduction]
        loss = torch._C._nn.cross_entropy_loss(x, labels, class_weight, code, ignore_index)  # type: ignore[arg-type]
    except LookupError, RuntimeError, TypeError, ValueError:
        return None
    if reduction == "mean" and math.isnan(loss.item()):
        return None
    return loss


def _loss(
    x: Tensor,
    labels: Tensor,
    axis: int,
    params: tuple[Scalar, Scalar, Scalar],
    reduction: str,
    weight: Tensor | None,
    class_weight: Tensor | None,
    ignore_index: int,
    alpha: Tensor | None = None,
) -> Tensor:
    """`params` are gamma, alpha and the smoothing."""
    if _are_probabilities(labels, x):
        targets = constant(labels, "probabilities", x.shape, x)
    else:
        targets = class_labels(labels, without(x.shape, axis), x)
    operands = Operands(targets, location_weight(weight, x, axis), class_weight, None, alpha)
    ignore_index = whole_number("ignore_index", ignore_index)
    formula = formulas.softmax_cross_entropy if is_exactly(params[0], 0) else formulas.softmax_focal
    options = Options("softmax", formula, params, check_reduction(reduction), axis, ignore_index)
    return fused.compute(x, operands, options)
