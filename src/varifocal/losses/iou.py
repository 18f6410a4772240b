"""Losses between matching `[..., 4]` boxes, with one value for each pair. Gradients reach both boxes.

`eps` is the smallest area or length that is divided by.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from varifocal.boxes import EPS
from varifocal.kernels.contract import Operands, Options
from varifocal.losses import box_formulas, fused
from varifocal.losses.arguments import check_reduction, check_tensor, constant, number


def iou_loss(
    inputs: Tensor,
    targets: Tensor,
    reduction: str = "none",
    eps: float = EPS,
    *,
    log: bool = True,
    weight: Tensor | None = None,
) -> Tensor:
    """-ln max(IoU, eps), or 1 - IoU with `log=False`.

    >>> iou_loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4]]))
    tensor([0.6931])
    """
    formula = box_formulas.log_iou if log else box_formulas.iou
    return _box_loss(formula, inputs, targets, reduction, eps, weight)


def giou_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", eps: float = EPS, *, weight: Tensor | None = None
) -> Tensor:
    """1 - IoU + (E-U)/E, where U is the union's area and E the enclosing box's.

    >>> giou_loss(torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[3.0, 0, 4, 1]]))
    tensor([1.5000])
    """
    return _box_loss(box_formulas.giou, inputs, targets, reduction, eps, weight)


def diou_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", eps: float = EPS, *, weight: Tensor | None = None
) -> Tensor:
    """1 - IoU + (distance between centres / diagonal of the enclosing box)^2.

    >>> diou_loss(torch.tensor([[0.0, 0, 1, 3]]), torch.tensor([[3.0, 0, 4, 3]]))
    tensor([1.3600])
    """
    return _box_loss(box_formulas.diou, inputs, targets, reduction, eps, weight)


def ciou_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", eps: float = EPS, *, weight: Tensor | None = None
) -> Tensor:
    """The DIoU loss plus a v, where v = (2/pi (atan(w*/h*) - atan(w/h)))^2 and a = v/(1-IoU+v) is detached.

    As in the paper and MMDetection, a is 0 unless IoU > 0.5.

    >>> ciou_loss(torch.tensor([[0.0, 0, 4, 3]]), torch.tensor([[0.0, 0, 4, 4]]))
    tensor([0.2581])
    """
    return _box_loss(box_formulas.ciou, inputs, targets, reduction, eps, weight)


def _box_loss(
    formula: Callable[..., Tensor], inputs: Tensor, targets: Tensor, reduction: str, eps: float, weight: Tensor | None
) -> Tensor:
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a tensor, not {type(inputs).__name__}")
    if inputs.shape[-1:] != (4,):
        raise ValueError(f"inputs must be boxes of shape [..., 4], not {tuple(inputs.shape)}")
    check_tensor(targets, "targets", inputs.shape, inputs)
    x = inputs.to(torch.promote_types(inputs.dtype, torch.float32))  # areas overflow in half precision
    if weight is not None:
        weight = constant(weight, "weight", x.shape[:-1], x)
    options = Options("boxes", formula, (number("eps", eps),), check_reduction(reduction), x.ndim - 1)
    return fused.compute(x, Operands(targets.to(x.dtype), weight), options)
