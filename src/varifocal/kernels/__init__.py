"""The loops behind the losses and operators. Numba and Triton are imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from varifocal.kernels.modes import is_eager, is_transformed

BACKENDS = ("numba", "triton", "torch")
_forced: ContextVar[str | None] = ContextVar("backend", default=None)


def backend_for(tensor: torch.Tensor) -> str:
    """Name the backend that a sigmoid loss or star convolution of `tensor` runs on, here and now."""
    if tensor.dtype == torch.float64:  # the kernels are float32
        return "torch"
    if torch.compiler.is_compiling():
        # The CPU kernels beat the compiler's own, but an exported graph must run without this package.
        opaque = tensor.is_cpu and not torch.compiler.is_exporting() and not is_transformed()
        return "numba" if opaque else "torch"
    if not is_eager(tensor):
        return "torch"
    return _forced.get() or ("numba" if tensor.is_cpu else "torch")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend in this thread. One that is not installed raises `ImportError`."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    import_module(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


@cache
def load(kernel: str, backend: str) -> ModuleType:
    return import_module(f"{__name__}.{kernel}_{backend}")
