"""The formulas' primitives for Numba, as branch-free float32 arithmetic.

Numba's own `exp` and `log` are scalar library calls, which stop a loop from vectorising.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from varifocal.kernels import contract
from varifocal.kernels.jit import bind_formula, cpu_inline, cpu_reduction, cpu_variant, rebind

ZERO = np.float32(0)
ONE = np.float32(1)
_SLACK = np.float32(contract.SLACK)


def single(function: Callable[..., Any], **names: Any) -> Any:
    """An inlined helper whose literals are float32; a float64 literal would widen every later step."""
    copy = rebind(function, **names)
    code = copy.__code__
    constants = tuple(np.float32(c) if isinstance(c, float) else c for c in code.co_consts)
    copy.__code__ = code.replace(co_consts=constants)
    return cpu_inline(copy)


@intrinsic
def use_widest_vectors(_: Any) -> Any:
    """Let the calling kernel use AVX-512 where the CPU has it; LLVM stops at half that width on Intel."""

    def mark(context: Any, builder: Any, *_: Any) -> Any:
        # llvmlite's own `add` accepts only the attributes on its list.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), mark


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start moving the cache line of `array[index]` to the second-level cache. Any index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(data, [arguments[1]])
        settings = [ir.IntType(32)(value) for value in (0, 2, 1)]  # for reading, into L2, data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(value.type for value in settings)])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *settings])
        return context.get_dummy_value()

    return types.none(array, index), emit


def _fit(function: Callable[[Any], Any], degree: int, low: float, high: float) -> tuple[np.float32, ...]:
    series = Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(series.convert(kind=Polynomial).coef.astype(np.float32))


_EXP = _fit(lambda r: np.expm1(r) / r, 5, -0.35, 0.35)
_LOG1P = _fit(lambda u: np.log1p(u) / u, 8, 0, 1)
_ATAN = _fit(lambda u: np.arctan(np.sqrt(u)) / np.sqrt(u), 8, 0, 1)


@single
def where(condition: bool, a: float, b: float) -> float:
    return a if condition else b


@single
def nonzero(x: float) -> float:
    return 1.1754944e-38 if x < 1.1754944e-38 else x


@single
def in_range(target: float, highest: float) -> Any:
    """Whether a target lies in [0, highest], but for rounding."""
    return (target >= -_SLACK) & (target <= highest + _SLACK)


@single
def clamped(x: float, highest: float) -> float:
    return where(x < 0.0, 0.0, where(x > highest, highest, x))


@single
def detach_unless(attached: float, x: float) -> float:
    return x


@single
def exp(x: float) -> Any:
    """For x < 88."""
    # Adding 1.5 * 2^23 + 127 rounds x / ln 2 and leaves it, biased as an exponent, in the low bits.
    shifted = np.float32(x * 1.44269504 + 12583039.0)
    two_to_k = np.int32(shifted.view(np.int32) << 23).view(np.float32)
    k = shifted - 12583039.0
    r = x - k * 0.693359375 + k * 2.12194440e-4  # ln 2 in two parts, so that the first product is exact
    c = _EXP
    series = 1.0 + r * (c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * c[5])))))
    return 0.0 if x < -87.0 else series * two_to_k


@single
def _series(c: Any, u: float) -> Any:
    """A polynomial of degree 8."""
    u2 = u * u
    high = (c[4] + u * c[5]) + u2 * (c[6] + u * c[7] + u2 * c[8])
    return (c[0] + u * c[1]) + u2 * ((c[2] + u * c[3]) + u2 * high)


@single
def _log1p(u: float) -> Any:
    """For 0 <= u <= 1."""
    return u * _series(_LOG1P, u)


@single
def atan(x: float) -> Any:
    steep = abs(x) > 1.0
    u = 1.0 / x if steep else x
    angle = u * _series(_ATAN, u * u)
    return (1.57079633 if x > 0.0 else -1.57079633) - angle if steep else angle


@single
def log(x: float) -> float:
    """For normal, positive x. The error is absolute, which suits a logarithm that goes into `exp`."""
    bits = np.float32(x).view(np.int32)
    mantissa = np.int32((bits & 0x7FFFFF) | 0x3F800000).view(np.float32)
    return np.float32(np.int32((bits >> 23) - 127)) * 0.69314718 + _log1p(mantissa - 1.0)


@single
def logistic(x: float) -> tuple[float, float, float, float]:
    size = 3.4e38 if abs(x) > 3.4e38 else abs(x)
    odds = exp(-size)
    likely = 1.0 / (1.0 + odds)
    unlikely = odds * likely
    small_loss = _log1p(odds)
    large_loss = small_loss + size
    up = x > 0.0
    return (
        where(up, likely, unlikely),
        where(up, unlikely, likely),
        where(up, small_loss, large_loss),
        where(up, large_loss, small_loss),
    )


@single
def power(base: float, log_base: float, exponent: float) -> float:
    return exp(exponent * log_base)


@single
def square(base: float, log_base: float, exponent: float) -> float:
    return base * base


@cpu_reduction
def total_of(values: np.ndarray, start: np.uint64, count: np.uint64) -> np.float32:
    total = np.float32(0)
    for i in range(count):
        total += values[start + i]
    return total


def compile_loop(loop: Callable[..., Any], formula: Callable[..., Any], exponent: float, *modules: Any) -> Any:
    """A kernel from `loop`, which calls `formula` as `bound_formula`, and helpers from these other `modules`."""
    return _compile_loop(loop, formula, exponent == 2, modules)


@cache
def _compile_loop(
    loop: Callable[..., Any], formula: Callable[..., Any], squared: bool, modules: tuple[Any, ...]
) -> Any:
    primitives = {each.__name__: each for each in (where, exp, log, logistic, nonzero, detach_unless)}
    bound = bind_formula(formula, single, power=square if squared else power, **primitives)
    name = f"{loop.__name__}_{formula.__name__}_{squared}"
    return cpu_variant(loop, name, (formula, compile_loop, contract, *modules), bound_formula=bound)
