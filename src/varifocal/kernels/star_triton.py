"""The star's sampling as Triton kernels, around cuBLAS's products. Operands are as in `star_numba`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The tile that a program handles at once.
ROWS = 32
CHANNELS = 64


@triton.jit
def _split(start: tl.tensor, offset: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The cell at or before start + offset, and the fraction past it. A NaN stays in the fraction."""
    offset = tl.where(offset > size + 2, size + 2.0, tl.where(offset < -size - 2, -size - 2.0, offset))
    whole = tl.floor(tl.where(offset == offset, offset, 0.0))
    return start + whole.to(tl.int64), offset - whole


@triton.jit
def kernel(
    features: tl.tensor,
    cells: tl.tensor,
    distances: tl.tensor,
    columns: tl.tensor,
    grad_features: tl.tensor,
    grad_distances: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One tap of some cells: fill `columns`, or, given somewhere for gradients to go, pass `columns` back."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < count
    tap = tl.program_id(1)
    down = tap // 3 - 1
    across = tap % 3 - 1
    # The tap's direction is spread over the rows, as Triton's interpreter turns a scalar mask into integers.
    moves_y = tl.where(real, down, 0) != 0
    moves_x = tl.where(real, across, 0) != 0
    cell = tl.load(cells + row, real, 0)
    y = cell // width % height
    x = cell % width
    top, fy = _split(y, down * tl.load(distances + row * 4 + 2 + down, moves_y, 0.0), height)
    left, fx = _split(x, across * tl.load(distances + row * 4 + 1 + across, moves_x, 0.0), width)
    grad_x = tl.zeros([ROWS], tl.float32)
    grad_y = tl.zeros([ROWS], tl.float32)
    for first in tl.static_range(0, channels, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        own = columns + (row[:, None] * 9 + tap) * channels + channel
        in_tile = real[:, None] & (channel < channels)
        tile = tl.zeros([ROWS, CHANNELS], tl.float32) if grad_features is None else tl.load(own, in_tile, 0.0)
        for below in tl.static_range(2):
            for right in tl.static_range(2):
                share_y = below * fy + (1 - below) * (1 - fy)
                share_x = right * fx + (1 - right) * (1 - fx)
                on_map = (top + below >= 0) & (top + below < height) & (left + right >= 0) & (left + right < width)
                read = in_tile & (on_map & (below <= moves_y.to(tl.int32)) & (right <= moves_x.to(tl.int32)))[:, None]
                neighbour = (cell + (top + below - y) * width + left + right - x)[:, None] * channels + channel
                values = tl.load(features + neighbour, read, 0.0)
                if grad_features is None:
                    tile += (share_y * share_x)[:, None] * values
                else:
                    tl.atomic_add(grad_features + neighbour, (share_y * share_x)[:, None] * tile, read, "relaxed")
                    grad_share = tl.sum(tile * values, 1)
                    grad_x += (2 * right - 1) * share_y * grad_share
                    grad_y += (2 * below - 1) * share_x * grad_share
        if grad_features is None:
            tl.store(own, tile, in_tile)
    if grad_features is not None:
        tl.atomic_add(grad_distances + row * 4 + 1 + across, across * grad_x, moves_x, "relaxed")
        tl.atomic_add(grad_distances + row * 4 + 2 + down, down * grad_y, moves_y, "relaxed")


def _launch(features: Tensor, cells: Tensor, distances: Tensor, columns: Tensor, *grads: Tensor | None) -> Tensor:
    launch = kernel[triton.cdiv(len(cells), ROWS), 9]
    with torch.cuda.device_of(features):
        launch(features, cells, distances, columns, *grads, len(cells), *features.shape[1:], ROWS, CHANNELS)
    return columns


def _sample(features: Tensor, cells: Tensor, distances: Tensor) -> Tensor:
    return _launch(features, cells, distances, features.new_empty(len(cells), 9 * features.shape[3]), None, None)


def forward(features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
    return _sample(features, cells, distances).to(weight.dtype) @ weight.T


def backward(
    grad: Tensor, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = grad.T @ _sample(features, cells, distances).to(weight.dtype)
    grad_features = torch.zeros_like(features)
    grad_distances = torch.zeros_like(distances)
    _launch(features, cells, distances, (grad @ weight).float(), grad_features, grad_distances)
    return grad_features, grad_distances, grad_weight
