"""The locations of a pyramid, and outputs laid out by location.

Outputs are [B, N, ...], level after level and row-major within a level. A flat index is an index into B*N.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varifocal.devices import upload
from varifocal.losses.arguments import upcast


class Grid(NamedTuple):
    maps: Sequence[Tensor]
    strides: Sequence[int]

    def level_sizes(self) -> list[int]:
        return [level.shape[2] * level.shape[3] for level in self.maps]

    def per_location(self, per_level: Sequence[Any]) -> Tensor:
        """[N, ...]: each level's value, repeated for its locations."""
        values = upload(torch.tensor(per_level, dtype=torch.float32), self.maps[0].device)
        return torch.cat([value.expand(size, *value.shape) for value, size in zip(values, self.level_sizes())])

    def points(self, offset: float = 0.0, steps: Sequence[tuple[int, int]] | None = None) -> Tensor:
        """[N, 2]: the (x, y) of each cell's corner, moved on by `offset` cells. `steps` replaces the strides."""
        if steps is None:
            steps = [(stride, stride) for stride in self.strides]
        points = []
        for level, (step_x, step_y) in zip(self.maps, steps):
            xs = (torch.arange(level.shape[3], device=level.device) + offset) * step_x
            ys = (torch.arange(level.shape[2], device=level.device) + offset) * step_y
            points.append(torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1))
        return torch.cat(points)

    def squares(self, side: float, points: Tensor | None = None) -> Tensor:
        """[N, 4]: one anchor of `side` strides on each point."""
        if points is None:
            points = self.points()
        half = self.per_location(self.strides)[:, None] * (side / 2)
        return torch.cat([points - half, points + half], 1)


def flatten_levels(levels: Sequence[Tensor], width: int) -> Tensor:
    """Maps of [B, anchors * width, H, W] as one [B, N, width], in full precision."""
    rows = [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels]
    return upcast(torch.cat(rows, 1))


def gather_rows(values: Tensor, flat_indices: Tensor) -> Tensor:
    """Rows of [B, N, ...] `values`. Unlike indexing, `index_select` has a repeatable gradient on the CPU."""
    return values.flatten(0, 1).index_select(0, flat_indices)


def gather_shared(values: Tensor, flat_indices: Tensor) -> Tensor:
    """Rows of [N, ...] `values`, which all images share."""
    return values[flat_indices % values.shape[0]]
