"""Elementwise losses as a Triton kernel. The host never waits for the device."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from varifocal.kernels.jit import rebind
from varifocal.kernels.pointwise_torch import IGNORE, Evaluated, Formula, Params, Targets, check_and_count

BLOCK = 1024
_IGNORE = tl.constexpr(IGNORE)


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


@triton.jit
def kernel(
    formula: tl.constexpr,
    params: tl.tuple,
    logits: tl.tensor,
    dense: tl.tensor,
    labels: tl.tensor,
    quality: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    SUMMED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, row = index < count, index // classes
    if dense is not None:
        q, counted = tl.load(dense + index, real, 0.0), real
    else:
        label = tl.load(labels + row, real, _IGNORE)
        true_class, counted = label == index - row * classes, label != _IGNORE
        q = true_class.to(tl.float32) if quality is None else tl.load(quality + row, true_class, 0.0)
    value, slope = formula(tl.load(logits + index, real, 0.0), q, params)
    if weight is not None:
        factor = tl.load(weight + row, real, 0.0)
        value, slope = value * factor, slope * factor
    if slopes is not None:
        tl.store(slopes + index, tl.where(counted, slope, 0.0), real)
    if SUMMED:  # a sum for each block, and not an atomic one, so that results repeat
        tl.store(values + tl.program_id(0), tl.sum(tl.where(counted, value, 0.0)))
    else:
        tl.store(values + index, tl.where(counted, value, 0.0), real)


@cache
def bind(formula: Formula, squared: bool) -> Any:
    primitives = {"where": where, "exp": exp, "log": log, "logistic": logistic, "nonzero": nonzero, "tl": tl}
    # Triton follows every name in a function, those in its annotations too.
    return triton.jit(
        rebind(formula, power=square if squared else power, Params=tl.tuple, Tensor=tl.tensor, **primitives)
    )


def evaluate(
    formula: Formula, params: Params, x: Tensor, targets: Targets, summed: bool, needs_slope: bool
) -> Evaluated:
    counts, blocks = check_and_count(targets, x.shape[1]), triton.cdiv(x.numel(), BLOCK)
    values, slopes = x.new_empty(blocks if summed else x.shape), x.new_empty(x.shape if needs_slope else 0)
    operands = [None if tensor is None else tensor.contiguous() for tensor in (x, *targets)]
    outputs = values, slopes if needs_slope else None
    with torch.cuda.device_of(x):
        kernel[blocks,](
            bind(formula, params[0] == 2), params, *operands, *outputs, x.numel(), x.shape[1], summed, BLOCK
        )
    return Evaluated(values.sum() if summed else values, slopes, counts)
