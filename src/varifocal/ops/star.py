"""VarifocalNet's star-shaped convolution."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import kernels
from varifocal.kernels.modes import require


def star_conv2d(features: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
    """A 3x3 convolution whose nine taps lie on each cell's box: its corners, its sides and the cell itself.

    `features` is [B, C, H, W], `distances` is [B, 4, H, W] as (left, top, right, bottom) in cells, and
    `weight` is [O, C, 3, 3]. Sampling is bilinear, with zeros outside the map. Returns [B, O, H, W].

    >>> features, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    >>> plain = torch.nn.functional.conv2d(features, weight, padding=1)
    >>> torch.allclose(star_conv2d(features, torch.ones(1, 4, 5, 5), weight), plain, atol=1e-5)
    True
    """
    _check(features, distances, weight)
    batch, _, height, width = features.shape
    out = _convolve(features, distances.permute(0, 2, 3, 1).reshape(-1, 4), weight, None)
    return out.view(batch, height, width, len(weight)).permute(0, 3, 1, 2)


def star_conv2d_at(features: Tensor, distances: Tensor, weight: Tensor, cells: Tensor) -> Tensor:
    """`star_conv2d` at some cells only, given as flat indices into B*H*W. Returns [len(cells), O]."""
    _check(features, distances, weight)
    if cells.ndim != 1 or cells.dtype != torch.int64:
        raise TypeError(f"cells must be int64 with one axis, not {cells.dtype} of shape {tuple(cells.shape)}")
    require((cells >= 0) & (cells < distances.numel() // 4), "cells must be indices into B*H*W")
    return _convolve(features, distances.permute(0, 2, 3, 1).reshape(-1, 4).index_select(0, cells), weight, cells)


class StarConv2d(nn.Module):
    """`star_conv2d` with its weight, which is shaped and initialised as a bias-free `nn.Conv2d`'s."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, 3, 3))
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))

    def forward(self, features: Tensor, distances: Tensor) -> Tensor:
        return star_conv2d(features, distances, self.weight)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"


def _check(features: Tensor, distances: Tensor, weight: Tensor) -> None:
    for name, tensor in ("features", features), ("distances", distances), ("weight", weight):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor")
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have four axes, not shape {tuple(tensor.shape)}")
        if tensor.device != features.device:
            raise ValueError(f"{name} is on {tensor.device}, but the features are on {features.device}")
    batch, channels, height, width = features.shape
    if distances.shape != (batch, 4, height, width):
        raise ValueError(f"distances must have shape {(batch, 4, height, width)}, not {tuple(distances.shape)}")
    if weight.shape[1:] != (channels, 3, 3):
        raise ValueError(f"weight must have shape [O, {channels}, 3, 3], not {tuple(weight.shape)}")


def _convolve(features: Tensor, distances: Tensor, weight: Tensor, cells: Tensor | None) -> Tensor:
    device = features.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    result = torch.get_autocast_dtype(device) if autocast and features.dtype != torch.float64 else features.dtype
    # Half precision cannot hold a position on a wide map.
    working = torch.promote_types(features.dtype, torch.float32)
    features, distances = features.to(working), distances.to(working)
    weight = weight.to(result if autocast else working)
    if torch.compiler.is_compiling():
        portable = torch.compiler.is_exporting()  # an exported graph must run without this package
        backend = "numba" if features.is_cpu and working == torch.float32 and not portable else "torch"
    else:
        backend = kernels.backend_for(features)
    every_cell = cells is None
    if cells is None:
        cells = torch.arange(distances.shape[0], device=features.device)
    if not (features.numel() and weight.numel() and cells.numel()):
        attached = features.sum() + distances.sum() + weight.sum()
        return (0 * attached).expand(len(cells), len(weight)).to(result).contiguous()
    if backend != "torch":
        rows, matrix = features.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).flatten(1)
        arguments = [t.contiguous() for t in (rows, cells, distances, matrix)]
        return torch.ops.varifocal.star_forward(backend, *arguments).to(result)
    products = weight.flatten(1)[None] @ _sample_with_torch(features, cells, distances, every_cell)
    return products.mT.flatten(0, 1).to(result).contiguous()


def _sample_with_torch(features: Tensor, cells: Tensor, distances: Tensor, every_cell: bool) -> Tensor:
    """[B, C*9, R/B] samples, by `grid_sample` and in its own order; with B = 1 if not `every_cell`."""
    batch, channels, height, width = features.shape
    left, top, right, bottom = distances.unbind(1)
    rows = cells // width  # and no remainders, which PyTorch's ONNX exporter cannot take by a size that varies
    images = rows // height
    x, y = (cells - rows * width).to(left.dtype), (rows - images * height).to(left.dtype)
    xs = torch.stack([x - left, x, x + right]).clamp(-2, width + 1)
    ys = torch.stack([y - top, y, y + bottom]).clamp(-2, height + 1)
    if not every_cell:
        # Images have unequal numbers of cells, so stack them into one, with gaps wider than a star can reach.
        features = functional.pad(features, (0, 0, 0, 3)).transpose(0, 1).reshape(1, channels, -1, width)
        ys = ys + images * (height + 3)
        batch, _, height, _ = features.shape
    across, down = (
        ((2 * at + 1) / size - 1).view(3, batch, -1).transpose(0, 1) for at, size in ((xs, width), (ys, height))
    )
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1).flatten(1, 2)
    return functional.grid_sample(features, grid, align_corners=False).flatten(1, 2)


# Registered by hand, because the first call of a `custom_op` spends seconds importing the compiler.
_OPERANDS = "Tensor features, Tensor cells, Tensor distances, Tensor weight"
torch.library.define("varifocal::star_forward", f"(str backend, {_OPERANDS}) -> Tensor")
torch.library.define("varifocal::star_backward", f"(str backend, Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)")


def _run(step: str, backend: str, *tensors: Tensor) -> Any:
    with torch.autocast(tensors[0].device.type, enabled=False):
        return getattr(kernels.load("star", backend), step)(*(t.detach().contiguous() for t in tensors))


torch.library.impl("varifocal::star_forward", "default", partial(_run, "forward"))
torch.library.impl("varifocal::star_backward", "default", partial(_run, "backward"))


@torch.library.register_fake("varifocal::star_forward")
def _(backend: str, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(cells.shape[0], weight.shape[0])


@torch.library.register_fake("varifocal::star_backward")
def _(backend: str, grad: Tensor, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Any:
    return tuple(t.new_empty(t.shape) for t in (features, distances, weight))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend = inputs[0]
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError("star_conv2d has no double backward")
    features, distances, weight = torch.ops.varifocal.star_backward(ctx.backend, grad, *ctx.saved_tensors)
    return None, features, None, distances, weight


torch.library.register_autograd("varifocal::star_forward", _backward, setup_context=_save)
