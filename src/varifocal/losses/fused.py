"""Running a loss on its backend, with autograd.

A kernel gives the loss and its gradient in one pass, and that one buffer becomes `inputs.grad`. Whatever a kernel
cannot do goes to the PyTorch form: transforms, tracing, second derivatives and gradients for other tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from varifocal import kernels
from varifocal.kernels import boxes_torch, pointwise_torch, softmax_torch
from varifocal.kernels.contract import Evaluated, Operands, Options
from varifocal.kernels.layout import strided_like
from varifocal.kernels.modes import is_eager
from varifocal.losses import box_formulas, formulas

PYTORCH_FORMS = {"pointwise": pointwise_torch.loss, "softmax": softmax_torch.loss, "boxes": boxes_torch.loss}


def compute(x: Tensor, operands: Operands, options: Options) -> Tensor:
    """The loss of checked arguments."""
    if _needs_autograd(operands, options):
        return PYTORCH_FORMS[options.family](x, operands, options)
    backend = kernels.backend_for(x)
    if backend == "numba" and torch.compiler.is_compiling():
        family, formula, params, *rest = options
        return torch.ops.varifocal.loss(x, *operands, family, formula.__name__, list(params), *rest)[0]
    if backend != "numba" and not (options.family == "pointwise" and is_eager(x)):
        return PYTORCH_FORMS[options.family](x, operands, options)
    evaluate = kernels.load(options.family, backend).evaluate
    if x.requires_grad and torch.is_grad_enabled():
        return _Fused.apply(x, (evaluate, operands, options))
    return evaluate(x, operands, options, False).loss


def _needs_autograd(operands: Operands, options: Options) -> bool:
    for value in options.params:
        if not isinstance(value, float):
            return True
    for tensor in operands:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Callable[..., Evaluated], Operands, Options]) -> Tensor:
        ctx.evaluate, operands, ctx.options = call
        loss, ctx.grad, ctx.divisor = ctx.evaluate(x, operands, ctx.options, True)
        ctx.save_for_backward(x, *operands)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        x, *operands = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_grad(x, Operands(*operands), ctx.options, upstream), None
        grad = ctx.grad
        ctx.grad = None
        if grad is None:  # an earlier backward pass gave the buffer away
            grad = ctx.evaluate(x, Operands(*operands), ctx.options, True).grad
        if not is_eager(upstream) or torch._C._functorch.is_legacy_batchedtensor(upstream):
            return grad * _broadcastable(upstream / ctx.divisor, ctx.options), None
        if upstream.is_cpu and upstream.numel() and not any(upstream.stride()):  # one number for every element
            first = upstream.as_strided((), ()) if upstream.ndim else upstream
            factor = first.item() / ctx.divisor
            return grad if factor == 1 else grad.mul_(factor), None
        if ctx.options.reduction in ("mean", "positives"):
            upstream = upstream / ctx.divisor
        return grad.mul_(_broadcastable(upstream, ctx.options)), None


def _differentiable_grad(x: Tensor, operands: Operands, options: Options, upstream: Tensor) -> Tensor:
    loss = PYTORCH_FORMS[options.family](x, operands, options)
    return torch.autograd.grad(loss, x, upstream, create_graph=True)[0]


def _broadcastable(upstream: Tensor, options: Options) -> Tensor:
    """The gradient of the loss, with the axis that it lacks if there is one value for each location."""
    if options.reduction == "none" and options.family != "pointwise":
        return upstream.unsqueeze(options.dim or 0)
    return upstream


# The CPU kernels as one operator, for `torch.compile`. It takes `Operands` and `Options` field by field, and is
# registered by hand because the first call of a `custom_op` spends seconds importing the compiler.
torch.library.define(
    "varifocal::loss",
    "(Tensor x, Tensor targets, Tensor? weight, Tensor? class_weight, Tensor? quality, Tensor? alpha, str family, "
    "str formula, float[] params, str reduction, int? dim, SymInt ignore_index, SymInt background) -> (Tensor, Tensor)",
)


def _unpack(fields: tuple[Any, ...]) -> tuple[Operands, Options]:
    count = len(Operands._fields)
    family, name, params, *rest = fields[count:]
    formula = getattr(box_formulas if family == "boxes" else formulas, name)
    return Operands(*fields[:count]), Options(family, formula, tuple(params), *rest)


@torch.library.register_fake("varifocal::loss")
def _empty_outputs(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    _, options = _unpack(fields)
    if options.reduction != "none":
        loss = x.new_empty(())
    elif options.family == "pointwise":
        loss = torch.empty_like(x)
    else:
        loss = x.new_empty([size for axis, size in enumerate(x.shape) if axis != options.dim])
    return loss, torch.empty_like(x)


@torch.library.impl("varifocal::loss", "cpu")
def _loss_and_grad(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    operands, options = _unpack(fields)
    loss, grad, divisor = kernels.load(options.family, "numba").evaluate(x, operands, options, True)
    if divisor != 1:
        grad /= divisor
    # Compiled code counts on the strides that it was promised.
    promised_loss, promised_grad = _empty_outputs(x, *fields)
    return strided_like(loss, promised_loss), strided_like(grad, promised_grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, *fields = inputs
    operands, ctx.options = _unpack(tuple(fields))
    _, grad = output
    ctx.mark_non_differentiable(grad)
    ctx.save_for_backward(grad, x, *operands)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grad, x, *operands = ctx.saved_tensors
    if torch.is_grad_enabled():
        grad = _differentiable_grad(x, Operands(*operands), ctx.options, upstream)
    else:
        grad = grad * _broadcastable(upstream, ctx.options)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_autograd("varifocal::loss", _backward, setup_context=_save)
