"""Geometry of `xyxy` boxes on the last axis. Every function broadcasts over the other axes."""

import torch
from torch import Tensor

EPS = 1e-6


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    width, height = sizes(boxes).unbind(-1)
    return width * height


def intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    width, height = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).relu().unbind(-1)
    intersection = width * height
    return intersection, (area(a) + area(b) - intersection).clamp_min(EPS)


def iou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = intersection_and_union(a, b)
    return intersection / union


def enclosing_sizes(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])


def distance2bbox(points: Tensor, distances: Tensor) -> Tensor:
    """The boxes whose sides lie (left, top, right, bottom) from the (x, y) points."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """The inverse of `distance2bbox`; all four are positive for a point inside its box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)
