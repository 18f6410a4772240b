"""RetinaNet's anchors, and boxes as deltas from anchors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.models.heads.grid import Grid

PER_CELL = 9
ASPECT_RATIOS = 0.5, 1, 2
MAX_LOG_SIZE = math.log(62.5)
HalfSizes = list[tuple[float, float]]


def nine_per_cell(grid: Grid) -> Tensor:
    """[9 N, 4]: three shapes of three sizes each."""
    per_level = [half_sizes(sides(stride)) for stride in grid.strides]
    return around_points(grid.points(), grid.per_location(per_level))


def sides(stride: int) -> list[float]:
    return [4 * stride * 2 ** (third / 3) for third in range(3)]


def half_sizes(square_sides: Sequence[float]) -> HalfSizes:
    return [(side / 2 / ratio**0.5, side / 2 * ratio**0.5) for ratio in ASPECT_RATIOS for side in square_sides]


def around_points(points: Tensor, halves: Tensor) -> Tensor:
    """From [N, 2] points and [N, 9, 2] half sizes."""
    return torch.cat([points[:, None] - halves, points[:, None] + halves], -1).flatten(0, 1)


def encode(anchors: Tensor, targets: Tensor) -> Tensor:
    size = boxes.sizes(anchors)
    shift = (boxes.centres(targets) - boxes.centres(anchors)) / size
    return torch.cat([shift, (boxes.sizes(targets) / size).log()], -1)


def decode(anchors: Tensor, deltas: Tensor) -> Tensor:
    size = boxes.sizes(anchors)
    centre = boxes.centres(anchors) + deltas[..., :2] * size
    half = size * deltas[..., 2:].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp() / 2
    return torch.cat([centre - half, centre + half], -1)
