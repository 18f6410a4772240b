"""RetinaNet's anchors, and boxes coded against anchors."""

import math

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.models.heads.dense import Grid

PER_CELL = 9
MAX_LOG_SIZE = math.log(62.5)


def nine_per_cell(grid: Grid, *, torchvision: bool = False) -> Tensor:
    """[9 N, 4]: three shapes of three sizes each. torchvision rounds them to whole pixels."""
    halves = []
    for stride in grid.strides:
        sides = [4 * stride * 2 ** (third / 3) for third in range(3)]
        sides = [int(side) for side in sides] if torchvision else sides
        level = [(side / 2 / ratio**0.5, side / 2 * ratio**0.5) for ratio in (0.5, 1, 2) for side in sides]
        halves.append([(round(x), round(y)) for x, y in level] if torchvision else level)
    points = (grid.torchvision_points() if torchvision else grid.points())[:, None]
    half = grid.per_location(halves)
    return torch.cat([points - half, points + half], -1).flatten(0, 1)


def encode(anchors: Tensor, targets: Tensor) -> Tensor:
    size = boxes.sizes(anchors)
    shift = (boxes.centres(targets) - boxes.centres(anchors)) / size
    return torch.cat([shift, (boxes.sizes(targets) / size).log()], -1)


def decode(anchors: Tensor, codes: Tensor) -> Tensor:
    size = boxes.sizes(anchors)
    centre = boxes.centres(anchors) + codes[..., :2] * size
    half = size * codes[..., 2:].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp() / 2
    return torch.cat([centre - half, centre + half], -1)
