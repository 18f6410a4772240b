"""From an elementwise formula to a loss: targets, backend, autograd and reduction."""

from typing import Any

import torch
from torch import Tensor

from varifocal import kernels
from varifocal.kernels import pointwise_torch
from varifocal.kernels.pointwise_torch import Formula, Params, Targets
from varifocal.losses import formulas
from varifocal.losses.arguments import check_reduction, class_labels, constant, upcast


def pointwise_loss(
    formula: Formula,
    params: Params,
    inputs: Tensor,
    targets: Tensor,
    reduction: str,
    quality: Tensor | None,
    weight: Tensor | None,
    background: int | None = None,
) -> Tensor:
    check_reduction(reduction)
    x = upcast(inputs)
    if x.ndim != 2:
        x = x.reshape(x.shape[:-1].numel(), x.shape[-1] if x.ndim else 1)
    flat_targets = _flatten(inputs, x, targets, quality, weight)
    labels = flat_targets.labels
    if labels is not None and background is not None and background != x.shape[1]:
        columns = labels - (labels > background).long() if background >= 0 else labels
        flat_targets = flat_targets._replace(labels=columns.masked_fill(labels == background, x.shape[1]))
    summed = reduction != "none"
    if torch.compiler.is_compiling():
        loss, counts = _traceable(formula, params, x, flat_targets, summed)
    else:
        backend = kernels.backend_for(x) if x.numel() else "torch"
        needs_slope = x.requires_grad and torch.is_grad_enabled()
        loss, counts = _Fused.apply(x, backend, formula, params, summed, needs_slope, *flat_targets)
    if reduction == "none":
        return loss.reshape(inputs.shape)
    if reduction == "sum":
        return loss
    return loss / counts[0 if reduction == "positives" else 1].clamp(min=1)


def _flatten(inputs: Tensor, x: Tensor, targets: Tensor, quality: Tensor | None, weight: Tensor | None) -> Targets:
    if weight is not None:
        weight = constant(weight, "weight", inputs.shape[:-1], x).to(x.dtype).flatten()
    if isinstance(targets, Tensor) and targets.ndim == inputs.ndim - 1:
        if quality is not None:
            quality = constant(quality, "quality", inputs.shape[:-1], x).to(x.dtype).flatten()
        return Targets(None, class_labels(targets, inputs).flatten(), quality, weight)
    dense = constant(targets, "targets", inputs.shape, x).to(x.dtype).reshape(x.shape)
    if quality is not None:
        raise ValueError("quality goes with label targets; dense targets already hold it")
    return Targets(dense, None, None, weight)


class _Fused(torch.autograd.Function):
    """Takes the slope in the forward pass, and turns that one buffer into the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        backend: str,
        formula: Formula,
        params: Params,
        summed: bool,
        needs_slope: bool,
        *targets: Any,
    ) -> tuple[Tensor, Tensor]:
        evaluate = kernels.load("pointwise", backend).evaluate
        loss, ctx.slope, counts = evaluate(formula, params, x.detach(), Targets(*targets), summed, needs_slope)
        ctx.call = evaluate, formula, params
        ctx.save_for_backward(x, *targets)
        ctx.mark_non_differentiable(counts)
        return loss, counts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        evaluate, formula, params = ctx.call
        x, *targets = ctx.saved_tensors
        slope, ctx.slope = ctx.slope, None
        if torch.is_grad_enabled():  # double backward differentiates the slope's own formula
            slope = grad * pointwise_torch.evaluate(formula, params, x, Targets(*targets), True, True).slope
        else:
            if slope is None:  # an earlier backward pass gave the buffer away
                slope = evaluate(formula, params, x.detach(), Targets(*targets), True, True).slope
            if grad.ndim or not grad.is_cpu or grad.item() != 1:
                slope.mul_(grad)
        return slope, *[None] * 9


def _traceable(formula: Formula, params: Params, x: Tensor, targets: Targets, summed: bool) -> tuple[Tensor, Tensor]:
    """Under `torch.compile`: our kernel as one opaque operator on the CPU, and the formula elsewhere."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel():
        loss, slope, counts = _opaque(formula.__name__, list(params), x.detach(), *targets, summed)
    else:
        loss, slope, counts = pointwise_torch.evaluate(formula, params, x.detach(), targets, summed, True)
    return _WithSlope.apply(x, loss, slope), counts


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.saved_tensors[0], None, None


@torch.library.custom_op("varifocal::pointwise_loss", mutates_args=())
def _opaque(
    formula: str,
    params: list[float],
    x: Tensor,
    dense: Tensor | None,
    labels: Tensor | None,
    quality: Tensor | None,
    weight: Tensor | None,
    summed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    evaluate = kernels.load("pointwise", "numba").evaluate
    targets = Targets(dense, labels, quality, weight)
    return tuple(evaluate(getattr(formulas, formula), tuple(params), x.detach(), targets, summed, True))


@_opaque.register_fake
def _(formula: str, params: list[float], x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    summed = rest[-1]
    return x.new_empty(() if summed else x.shape), x.new_empty(x.shape), x.new_empty(2, dtype=torch.int64)
