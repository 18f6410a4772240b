"""Losses with one value for each row of their input: a kernel on the CPU, and plain PyTorch elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from varifocal import kernels

Plain = Callable[..., Tensor]  # (x, *targets) -> values
Fast = Callable[..., tuple[Tensor, Tensor]]  # (x, needs_slope, *targets) -> values and slopes, for x of two axes


def has_kernel(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and kernels.backend_for(x) == "numba" and x.numel() > 0


def rowwise_loss(plain: Plain, fast: Fast, x: Tensor, *targets: Tensor | None) -> Tensor:
    """`plain(x, *targets)`, by way of `fast`."""
    return _Fused.apply(x, plain, fast, x.requires_grad and torch.is_grad_enabled(), *targets)


def _evaluate(fast: Fast, x: Tensor, needs_slope: bool, targets: tuple[Tensor | None, ...]) -> tuple[Tensor, Tensor]:
    rows = x.detach() if x.ndim == 2 else x.detach().reshape(-1, x.shape[-1])
    values, slopes = fast(rows, needs_slope, *targets)
    if x.ndim == 2:
        return values, slopes
    return values.view(x.shape[:-1]).clone(), slopes.view(x.shape) if needs_slope else slopes


class _Fused(torch.autograd.Function):
    """Takes the slope in the forward pass, and turns that one buffer into the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plain: Plain, fast: Fast, needs_slope: bool, *targets: Tensor | None) -> Tensor:
        values, ctx.slope = _evaluate(fast, x, needs_slope, targets)
        ctx.plain, ctx.fast = plain, fast
        ctx.save_for_backward(x, *targets)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *targets = ctx.saved_tensors
        slope, ctx.slope = ctx.slope, None
        if torch.is_grad_enabled():  # double backward
            (slope,) = torch.autograd.grad(ctx.plain(x, *targets), x, grad, create_graph=True)
        else:
            if slope is None:  # an earlier backward pass gave the buffer away
                slope = _evaluate(ctx.fast, x, True, tuple(targets))[1]
            if any(grad.stride()) or grad.numpy().flat[0] != 1:  # a plain sum needs no second pass
                slope.mul_(grad[..., None])
        return slope, None, None, None, *[None] * len(targets)
