"""Losses between matching `[..., 4]` predicted and target boxes, with one value per pair."""

import math

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.losses.arguments import constant, reduce, widened


def iou_loss(
    inputs: Tensor, targets: Tensor, reduction: str = "none", *, log: bool = True, weight: Tensor | None = None
) -> Tensor:
    """-ln max(IoU, 1e-6), or 1 - IoU with `log=False`.

    >>> iou_loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4]]))
    tensor([0.6931])
    """
    iou = boxes.iou(*_pair(inputs, targets))
    return reduce(-iou.clamp(min=boxes.EPS).log() if log else 1 - iou, reduction, weight)


def giou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """1 - IoU + (E-U)/E, where U is the union's area and E the enclosing box's.

    >>> giou_loss(torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[3.0, 0, 4, 1]]))
    tensor([1.5000])
    """
    a, b = _pair(inputs, targets)
    intersection, union = boxes.intersection_and_union(a, b)
    hull = boxes.area(boxes.enclosing(a, b)).clamp(min=boxes.EPS)
    return reduce(1 - intersection / union + (hull - union) / hull, reduction, weight)


def diou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """1 - IoU + (distance between centres / diagonal of the enclosing box)^2.

    >>> diou_loss(torch.tensor([[0.0, 0, 1, 3]]), torch.tensor([[3.0, 0, 4, 3]]))
    tensor([1.3600])
    """
    a, b = _pair(inputs, targets)
    return reduce(1 - boxes.iou(a, b) + _centre_penalty(a, b), reduction, weight)


def ciou_loss(inputs: Tensor, targets: Tensor, reduction: str = "none", *, weight: Tensor | None = None) -> Tensor:
    """The DIoU loss plus a v, where v = (2/pi (atan(w*/h*) - atan(w/h)))^2 and a = v/(1-IoU+v) is detached.

    As in the paper and MMDetection, a is 0 unless IoU > 0.5.

    >>> ciou_loss(torch.tensor([[0.0, 0, 4, 3]]), torch.tensor([[0.0, 0, 4, 4]]))
    tensor([0.2581])
    """
    a, b = _pair(inputs, targets)
    iou = boxes.iou(a, b)
    v = (2 / math.pi * (_aspect_angle(b) - _aspect_angle(a))) ** 2
    trade_off = ((iou > 0.5) * v / (1 - iou + v).clamp(min=boxes.EPS)).detach()
    return reduce(1 - iou + _centre_penalty(a, b) + trade_off * v, reduction, weight)


def _pair(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    a = widened(inputs)
    if a.shape[-1:] != (4,):
        raise ValueError(f"inputs must be boxes of shape [..., 4], not {tuple(a.shape)}")
    return a, constant(targets, "targets", a.shape, a).to(a.dtype)


def _centre_penalty(a: Tensor, b: Tensor) -> Tensor:
    diagonal = boxes.sizes(boxes.enclosing(a, b)).square().sum(-1) + boxes.EPS
    return (boxes.centres(a) - boxes.centres(b)).square().sum(-1) / diagonal


def _aspect_angle(box: Tensor) -> Tensor:
    width, height = boxes.sizes(box).unbind(-1)
    return torch.atan(width / height.clamp(min=boxes.EPS))
