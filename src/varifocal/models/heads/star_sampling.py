"""Star-shaped features at chosen locations of all levels at once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TAPS = 9
TAP_OF_LINE = 0, 0, 1, 2, 2


class Cells(NamedTuple):
    """Where each of a pyramid's N locations lies."""

    positions: Tensor  # [N, 2], int64: column and row
    map_sizes: Tensor  # [N, 2], int64: the width and height of its level
    level_starts: Tensor  # [N], the index of that level's first location
    strides: Tensor  # [N, 1]
    points: Tensor  # [N, 2], in pixels


def cells_of(maps: Sequence[Tensor], strides: tuple[int, ...]) -> Cells:
    shapes = tuple((level.shape[2], level.shape[3]) for level in maps)
    if torch.compiler.is_compiling():
        return _cells(shapes, strides, maps[0].device)
    with torch.inference_mode(False):  # training shares the cache
        return _cached_cells(shapes, strides, maps[0].device)


def _cells(shapes: tuple[tuple[int, int], ...], strides: tuple[int, ...], device: torch.device) -> Cells:
    levels = []
    start = 0
    for (height, width), stride in zip(shapes, strides):
        columns = torch.arange(width, device=device).expand(height, width).flatten()
        rows = torch.arange(height, device=device)[:, None].expand(height, width).flatten()
        positions = torch.stack([columns, rows], 1)
        map_sizes = torch.stack([torch.full_like(rows, width), torch.full_like(rows, height)], 1)
        level_strides = torch.full((height * width, 1), stride, dtype=torch.float32, device=device)
        points = positions.float() * stride
        levels.append(Cells(positions, map_sizes, torch.full_like(rows, start), level_strides, points))
        start = start + height * width
    return Cells(*map(torch.cat, zip(*levels)))


_cached_cells = lru_cache(32)(_cells)


def sample_stars(features: Tensor, cells: Cells, images: Tensor, locations: Tensor, reach: Tensor) -> Tensor:
    """[K, 9 * C]: the taps of `star_conv2d`, row by row, bilinear and with zeros outside the map.

    `features` is [B, N, C]. `images` and `locations` are [K], and `reach` is [K, 4] in cells. A star reads a 5x5 grid
    of cells: the location's own row and column, and the two on either side of each edge of its box.
    """
    num_locations = features.shape[1]
    # K is the last axis until the features are read, as ONNX Runtime is slow to broadcast along a short one.
    positions = cells.positions.index_select(0, locations).T
    map_sizes = cells.map_sizes.index_select(0, locations).T
    before, after = reach.T.split(2)
    lines, shares = _lines(positions, before, after, map_sizes)
    columns, rows = lines.unbind(1)

    starts = images * num_locations + cells.level_starts.index_select(0, locations)
    row_starts = starts + rows * map_sizes[0]
    grid = (row_starts[:, None] + columns).flatten(0, 1)
    if features.is_cpu and not torch.compiler.is_compiling():
        return _sum_in_bags(features.flatten(0, 1), grid, shares)
    return _sum_by_products(features.flatten(0, 1), grid, shares)


def _sum_by_products(features: Tensor, grid: Tensor, shares: Tensor) -> Tensor:
    """Down the columns, and then along the rows, in operators that every runtime has. `grid` is [25, K]."""
    channels = features.shape[1]
    side_of_line = (torch.arange(5, device=grid.device) - 2).sign()
    side_of_tap = torch.arange(3, device=grid.device) - 1
    weights = shares * (side_of_tap[:, None] == side_of_line)[..., None, None]
    column_weights, row_weights = weights.permute(2, 3, 0, 1).to(features.dtype).contiguous().unbind()
    values = features.index_select(0, grid.T.flatten())
    tap_rows = row_weights @ values.view(-1, 5, 5 * channels)
    taps = column_weights[:, None] @ tap_rows.view(-1, 3, 5, channels)
    return taps.view(-1, TAPS * channels)


def _sum_in_bags(features: Tensor, grid: Tensor, shares: Tensor) -> Tensor:
    """The same sums. PyTorch's CPU kernels are slow on thousands of tiny products, and slower on their gradient."""
    column_shares, row_shares = shares.unbind(1)
    weights = (row_shares[:, None] * column_shares).flatten(0, 1)
    sorted_taps, order = torch.tensor([3 * row + column for row in TAP_OF_LINE for column in TAP_OF_LINE]).sort()
    tap_starts = torch.searchsorted(sorted_taps, torch.arange(TAPS))
    offsets = len(grid) * torch.arange(grid.shape[1])[:, None] + tap_starts
    taps = functional.embedding_bag(
        grid.index_select(0, order).T.flatten(),
        features.to(weights.dtype),
        offsets.flatten(),
        mode="sum",
        per_sample_weights=weights.index_select(0, order).T.flatten(),
    )
    return taps.view(-1, TAPS * features.shape[1])


def _lines(centre: Tensor, before: Tensor, after: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """From [2, K] for x and y: the five lines of cells to read, and each one's share in its tap; both [5, 2, K]."""
    whole_before = before.floor()
    whole_after = after.floor()
    zero = torch.zeros_like(before)
    offsets = torch.stack([-whole_before - 1, -whole_before, zero, whole_after, whole_after + 1])
    wanted = centre + offsets.long()  # in integers, as half precision cannot hold a position on a wide map
    lines = torch.minimum(wanted.clamp(min=0), size - 1)

    past_before = before - whole_before
    past_after = after - whole_after
    shares = torch.stack([past_before, 1 - past_before, zero + 1, 1 - past_after, past_after])
    return lines, shares * (lines == wanted)
