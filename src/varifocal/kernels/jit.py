"""Turning plain functions into kernels."""

import inspect
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any


def rebind(function: Callable[..., Any], **names: Any) -> FunctionType:
    """Copy a function so that it sees `names` in place of its module's own."""
    copy = FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy


def bind_formula(formula: Callable[..., Any], jit: Callable[..., Any], **primitives: Any) -> Any:
    """`jit` of a formula that sees a backend's `primitives`, as do the formulas of its module that it calls."""
    called = {}
    for name in formula.__code__.co_names:
        other = formula.__globals__.get(name)
        if getattr(other, "__module__", None) == formula.__module__:
            called[name] = bind_formula(formula.__globals__[name], jit, **primitives)
    return jit(rebind(formula, **primitives, **called))


def _njit(function: Callable[..., Any], **options: Any) -> Any:
    # NumPy's error model leaves out the test for division by zero, which would stop loops from vectorising.
    return import_module("numba").njit(function, error_model="numpy", no_cfunc_wrapper=True, **options)


def cpu_kernel(function: Callable[..., Any]) -> Any:
    """Compile with Numba on first call, releasing the GIL and caching the machine code on disk."""
    kernel = _njit(function, nogil=True)
    with suppress(RuntimeError):  # neither the package nor the home folder is writable
        kernel.enable_caching()
    return kernel


def cpu_variant(loop: Callable[..., Any], name: str, sources: Iterable[Any], **names: Any) -> Any:
    """A kernel from a copy of `loop` that sees `names`. `sources` are the functions and modules compiled into it."""
    copy = rebind(loop, **names)
    # Numba's cache watches only the loop's own file, so the name covers the others.
    contents = b"".join(Path(inspect.getfile(source)).read_bytes() for source in sources)
    copy.__qualname__ = f"{name}_{zlib.crc32(contents):x}"
    return cpu_kernel(copy)


def cpu_inline(function: Callable[..., Any], fastmath: tuple[str, ...] = ("contract",)) -> Any:
    """A helper for CPU kernels. Full fast-math is never used, because it would hide NaN."""
    return _njit(function, forceinline=True, fastmath=set(fastmath), no_cpython_wrapper=True)


def cpu_reduction(function: Callable[..., Any]) -> Any:
    """A helper whose sums may be regrouped, which lets them vectorise."""
    return cpu_inline(function, ("contract", "reassoc"))
