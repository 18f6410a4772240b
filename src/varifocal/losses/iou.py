"""Losses between matching `[..., 4]` predicted and target boxes, with one value per pair.

The formulas at the end are also compiled, so they may use only what `kernels.tracing.Row` has.
"""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from varifocal import boxes, kernels
from varifocal.losses.arguments import constant, reduce, upcast
from varifocal.losses.rowwise import has_kernel, rowwise_loss


def iou_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", *, log: bool = True, weight: Tensor | None = None
) -> Tensor:
    """-ln max(IoU, 1e-6), or 1 - IoU with `log=False`.

    >>> iou_loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4]]))
    tensor([0.6931])
    """
    return reduce(_per_pair(_log_iou if log else _iou, inputs, targets), reduction, weight)


def giou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """1 - IoU + (E-U)/E, where U is the union's area and E the enclosing box's.

    >>> giou_loss(torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[3.0, 0, 4, 1]]))
    tensor([1.5000])
    """
    return reduce(_per_pair(_giou, inputs, targets), reduction, weight)


def diou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """1 - IoU + (distance between centres / diagonal of the enclosing box)^2.

    >>> diou_loss(torch.tensor([[0.0, 0, 1, 3]]), torch.tensor([[3.0, 0, 4, 3]]))
    tensor([1.3600])
    """
    return reduce(_per_pair(_diou, inputs, targets), reduction, weight)


def ciou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """The DIoU loss plus a v, where v = (2/pi (atan(w*/h*) - atan(w/h)))^2 and a = v/(1-IoU+v) is detached.

    As in the paper and MMDetection, a is 0 unless IoU > 0.5.

    >>> ciou_loss(torch.tensor([[0.0, 0, 4, 3]]), torch.tensor([[0.0, 0, 4, 4]]))
    tensor([0.2581])
    """
    return reduce(_per_pair(_ciou, inputs, targets), reduction, weight)


def _per_pair(formula: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
    a = upcast(inputs)
    if a.shape[-1:] != (4,):
        raise ValueError(f"inputs must be boxes of shape [..., 4], not {tuple(a.shape)}")
    b = constant(targets, "targets", a.shape, a).to(a.dtype)
    if not has_kernel(a):
        return formula(a, b)
    return rowwise_loss(formula, partial(kernels.load("boxes", "numba").evaluate, formula), a, b)


def _iou(a: Tensor, b: Tensor) -> Tensor:
    return 1 - boxes.iou(a, b)


def _log_iou(a: Tensor, b: Tensor) -> Tensor:
    return 0 - boxes.iou(a, b).clamp_min(boxes.EPS).log()


def _giou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = boxes.intersection_and_union(a, b)
    width, height = boxes.enclosing_sizes(a, b).unbind(-1)
    hull = (width * height).clamp_min(boxes.EPS)
    return 1 - intersection / union + (hull - union) / hull


def _diou(a: Tensor, b: Tensor) -> Tensor:
    return 1 - boxes.iou(a, b) + _centre_penalty(a, b)


def _ciou(a: Tensor, b: Tensor) -> Tensor:
    iou = boxes.iou(a, b)
    v = (2 / math.pi * (_aspect_angle(b) - _aspect_angle(a))).square()
    trade_off = ((iou > 0.5) * v / (1 - iou + v).clamp_min(boxes.EPS)).detach()
    return 1 - iou + _centre_penalty(a, b) + trade_off * v


def _centre_penalty(a: Tensor, b: Tensor) -> Tensor:
    diagonal = boxes.enclosing_sizes(a, b).square().sum(-1) + boxes.EPS
    return (boxes.centres(a) - boxes.centres(b)).square().sum(-1) / diagonal


def _aspect_angle(box: Tensor) -> Tensor:
    width, height = boxes.sizes(box).unbind(-1)
    return (width / height.clamp_min(boxes.EPS)).atan()
