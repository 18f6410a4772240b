"""VarifocalNet's star-shaped convolution."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from varifocal import kernels
from varifocal.kernels import star_torch
from varifocal.kernels.modes import require_within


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
    out = _convolve(features, distances.permute(0, 2, 3, 1).flatten(0, 2), weight, None)
    return out.view(batch, height, width, weight.shape[0]).permute(0, 3, 1, 2)


def star_conv2d_at(features: Tensor, distances: Tensor, weight: Tensor, cells: Tensor) -> Tensor:
    """`star_conv2d` at some cells only, given as flat indices into B*H*W. Returns [len(cells), O]."""
    _check(features, distances, weight)
    if not isinstance(cells, Tensor) or cells.ndim != 1 or cells.dtype != torch.int64:
        raise TypeError("cells must be an int64 tensor with one axis")
    per_cell = distances.permute(0, 2, 3, 1).flatten(0, 2)
    require_within(cells, 0, per_cell.shape[0] - 1, "cells must be indices into B*H*W")
    return _convolve(features, per_cell.index_select(0, cells), weight, cells)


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
    """[R, O], for `distances` [R, 4]. No `cells` means all."""
    sampled_type = torch.promote_types(features.dtype, torch.float32)  # half precision cannot hold a far position
    product_type = sampled_type
    result_type = features.dtype
    if sampled_type == torch.float32 and not features.is_meta and torch.is_autocast_enabled(features.device.type):
        product_type = result_type = torch.get_autocast_dtype(features.device.type)
    features = features.to(sampled_type)
    distances = distances.to(sampled_type)
    weight = weight.to(product_type)

    if not features.numel() or not weight.numel():
        attached_zero = 0 * (features.sum() + distances.sum() + weight.sum())
        return attached_zero.expand(distances.shape[0], weight.shape[0]).to(result_type).contiguous()
    backend = kernels.backend_for(features)
    if backend == "torch":
        return star_torch.convolve(features, cells, distances, weight).to(result_type).contiguous()
    if cells is None:
        cells = torch.arange(distances.shape[0], device=features.device)
    operands = features.permute(0, 2, 3, 1), cells, distances, weight.permute(0, 2, 3, 1).flatten(1)
    return torch.ops.varifocal.star_forward(backend, *(tensor.contiguous() for tensor in operands)).to(result_type)


# Registered by hand, because the first call of a `custom_op` spends seconds importing the compiler.
_OPERANDS = "Tensor features, Tensor cells, Tensor distances, Tensor weight"
torch.library.define("varifocal::star_forward", f"(str backend, {_OPERANDS}) -> Tensor")
torch.library.define("varifocal::star_backward", f"(str backend, Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)")


def _run(step: str, backend: str, *tensors: Tensor) -> Any:
    with torch.autocast(tensors[0].device.type, enabled=False):
        return getattr(kernels.load("star", backend), step)(*(tensor.detach().contiguous() for tensor in tensors))


torch.library.impl("varifocal::star_forward", "default", partial(_run, "forward"))
torch.library.impl("varifocal::star_backward", "default", partial(_run, "backward"))


@torch.library.register_fake("varifocal::star_forward")
def _(backend: str, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(cells.shape[0], weight.shape[0])


@torch.library.register_fake("varifocal::star_backward")
def _(backend: str, grad: Tensor, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (features, distances, weight))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, *operands = inputs
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        features, distances, weight = _differentiable_backward(grad, *ctx.saved_tensors)
    else:
        features, distances, weight = torch.ops.varifocal.star_backward(ctx.backend, grad, *ctx.saved_tensors)
    return None, features, None, distances, weight


def _differentiable_backward(grad: Tensor, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Any:
    def convolve(features: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
        square = weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        return star_torch.convolve(features.permute(0, 3, 1, 2), cells, distances, square)

    return torch.func.vjp(convolve, features, distances, weight)[1](grad)


torch.library.register_autograd("varifocal::star_forward", _backward, setup_context=_save)
