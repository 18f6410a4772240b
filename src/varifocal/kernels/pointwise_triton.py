"""Elementwise losses as a Triton kernel. The host never waits for the device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from varifocal.kernels import layout
from varifocal.kernels.contract import SIGMOID_RANGE, SLACK, Evaluated, Operands, Options
from varifocal.kernels.jit import bind_formula

BLOCK = 1024
_SLACK = tl.constexpr(SLACK)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def nonzero(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 1.2e-38, 1.2e-38, x)


@triton.jit
def detach_unless(attached: tl.tensor, x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def logistic(x: tl.tensor) -> tl.tuple:
    size = tl.where(tl.abs(x) > 3.4e38, 3.4e38, tl.abs(x))
    odds = tl.exp(-size)
    likely = 1.0 / (1.0 + odds)
    # ln(1 + odds) as 2 atanh(s), which keeps its relative accuracy where the odds are tiny.
    s = odds / (2.0 + odds)
    t = s * s
    small_loss = 2 * s * (1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11 + t / 13))))))
    up = x > 0.0
    return (
        tl.where(up, likely, odds * likely),
        tl.where(up, odds * likely, likely),
        tl.where(up, small_loss, small_loss + size),
        tl.where(up, small_loss + size, small_loss),
    )


@triton.jit
def power(base: tl.tensor, log_base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * log_base)


@triton.jit
def square(base: tl.tensor, log_base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return base * base


@triton.jit(do_not_specialize=["ignore_index", "background"])
def kernel(
    formula: tl.constexpr,
    params: tl.tuple,
    logits: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    class_weight: tl.tensor,
    quality: tl.tensor,
    values: tl.tensor,
    grads: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    inner: tl.tensor,
    ignore_index: tl.tensor,
    background: tl.tensor,
    DENSE: tl.constexpr,
    WIDE_INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Evaluate one block. Its row of `sums` gets the loss, the positives, the logits kept and the bad targets."""
    block = tl.program_id(0)
    if WIDE_INDEX:  # only when needed, as 64-bit division is slow
        block = block.to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    real = index < count
    line = index // inner
    column = line % classes
    location = line // classes * inner + index % inner

    if DENSE:
        q = tl.load(targets + index, real, 0.0)
        kept = real & (q != ignore_index)
        positive = kept & (q > 0.0)
        sound = kept
    else:
        label = tl.load(targets + location, real, 0)
        kept = real & (label != ignore_index)
        label_column = tl.where((label > background) & (tl.zeros_like(label) <= background), label - 1, label)
        positive = kept & (label != background) & (label_column == column)
        sound = (label == background) | ((label_column >= 0) & (label_column < classes))
        q = positive.to(tl.float32) if quality is None else tl.load(quality + location, positive, 0.0)
    sound = sound & (q >= -_SLACK) & (q <= 1.0 + _SLACK)

    value, grad = formula(tl.load(logits + index, real, 0.0), tl.minimum(tl.maximum(q, 0.0), 1.0), params)
    factor = tl.full([BLOCK], 1.0, tl.float32)
    if weight is not None:
        factor *= tl.load(weight + location, real, 0.0)
    if class_weight is not None:
        factor *= tl.load(class_weight + column, real, 0.0)
    value = tl.where(kept, value * factor, 0.0)
    if values is not None:
        tl.store(values + index, value, real)
    if grads is not None:
        tl.store(grads + index, tl.where(kept, grad * factor, 0.0), real)
    # Sums for each block, and not atomic ones, so that results repeat.
    tl.store(sums + 4 * block, tl.sum(value))
    tl.store(sums + 4 * block + 1, tl.sum(positive.to(tl.float32)))
    tl.store(sums + 4 * block + 2, tl.sum(kept.to(tl.float32)))
    tl.store(sums + 4 * block + 3, tl.sum((kept & ~sound).to(tl.float32)))


@cache
def bind(formula: Callable[..., Any], squared: bool) -> Any:
    primitives = {"where": where, "exp": exp, "log": log, "logistic": logistic, "nonzero": nonzero}
    primitives |= {"detach_unless": detach_unless, "power": square if squared else power}
    # Triton follows every name in a function, those in its annotations too.
    return bind_formula(formula, triton.jit, tl=tl, Params=tl.tuple, Tensor=tl.tensor, **primitives)


def evaluate(x: Tensor, operands: Operands, options: Options, needs_grad: bool) -> Evaluated:
    x, classes, inner = layout.arranged(x, options.dim)
    dense = operands.targets.ndim == x.ndim
    targets = layout.strided_like(operands.targets, x) if dense else operands.targets.contiguous()
    factors = [t if t is None else t.contiguous() for t in (operands.weight, operands.class_weight, operands.quality)]
    values = torch.empty_like(x) if options.reduction == "none" else None
    grad = torch.empty_like(x) if needs_grad else None
    blocks = (x.numel() + BLOCK - 1) // BLOCK
    sums = x.new_empty(blocks, 4)
    with torch.cuda.device_of(x):
        kernel[blocks,](
            bind(options.formula, options.params[0] == 2),
            options.params,
            *(x, targets, *factors, values, grad, sums),
            *(x.numel(), classes, inner, options.ignore_index, options.background),
            DENSE=dense,
            WIDE_INDEX=blocks * BLOCK >= 2**31,
            BLOCK=BLOCK,
        )
    total, positives, kept, faults = sums.sum(0).unbind()
    torch._assert_async(faults == 0, SIGMOID_RANGE)
    if values is not None:
        return Evaluated(values, grad)
    if options.reduction == "sum":
        return Evaluated(total.clone(), grad)  # autograd forbids changing a view of `sums` in place
    divisor = (positives if options.reduction == "positives" else kept).clamp(min=1)
    return Evaluated(total / divisor, grad, divisor)
