"""The star convolution in plain PyTorch, which exports to ONNX as standard operators."""

import torch
from torch import Tensor
from torch.nn import functional

GAP = 3  # rows between stacked images, which is more than a clamped tap can reach


def convolve(features: Tensor, cells: Tensor | None, distances: Tensor, weight: Tensor) -> Tensor:
    """[R, O], from `features` [B, C, H, W], `distances` [R, 4] and `weight` [O, C, 3, 3]. No `cells` means all."""
    products = weight.flatten(1)[None] @ _sample(features, cells, distances).to(weight.dtype)
    return products.mT.flatten(0, 1)


def _sample(features: Tensor, cells: Tensor | None, distances: Tensor) -> Tensor:
    """[B, C*9, H*W] samples, or [1, C*9, R] if `cells` are given."""
    batch, channels, height, width = features.shape
    left, top, right, bottom = distances.unbind(1)
    if cells is None:
        xs = _taps(torch.arange(width, device=features.device), left, right, (batch, height, width), width)
        ys = _taps(torch.arange(height, device=features.device)[:, None], top, bottom, (batch, height, width), height)
    else:
        rows = cells // width  # and no remainders, which PyTorch's ONNX exporter cannot take by a size that varies
        images = rows // height
        xs = _taps(cells - rows * width, left, right, (1, cells.shape[0]), width)
        ys = _taps(rows - images * height, top, bottom, (1, cells.shape[0]), height)
        # Images have unequal numbers of cells, so they are stacked into one.
        ys = ys + images * (height + GAP)
        features = functional.pad(features.transpose(0, 1), (0, 0, 0, GAP))
        height = batch * (height + GAP)
        features = features.reshape(1, channels, height, width)
    across = (2 * xs + (1 - width)) / width
    down = (2 * ys + (1 - height)) / height
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1).flatten(1, 2)
    return functional.grid_sample(features, grid, align_corners=False).flatten(1, 2)


def _taps(centres: Tensor, before: Tensor, after: Tensor, shape: tuple[int, ...], size: int) -> Tensor:
    """[shape[0], 3, cells] positions along one axis of `size` cells, at most just off the map."""
    centres = centres.to(before.dtype).expand(shape)
    taps = torch.stack([centres - before.reshape(shape), centres, centres + after.reshape(shape)], 1)
    return taps.flatten(2).clamp(-2, size + 1)
