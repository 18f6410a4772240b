"""Turning plain functions into kernels."""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any


def rebind(function: Callable[..., Any], **names: Any) -> FunctionType:
    """Copy a function so that it sees `names` in place of its module's own."""
    copy = FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy


def cpu_kernel(function: Callable[..., Any]) -> Any:
    """Compile with Numba on first call, releasing the GIL and caching the machine code on disk."""
    import numba

    kernel = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # neither the package nor the home folder is writable
        kernel.enable_caching()
    return kernel


def cpu_inline(function: Callable[..., Any], fastmath: tuple[str, ...] = ("contract",)) -> Any:
    """A helper for CPU kernels. Full fast-math is never used, because it would hide NaN."""
    import numba

    return numba.njit(
        function,
        forceinline=True,
        error_model="numpy",
        fastmath=set(fastmath),
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def cpu_reduction(function: Callable[..., Any]) -> Any:
    """A helper whose sums may be regrouped, which lets them vectorise."""
    return cpu_inline(function, ("contract", "reassoc"))
