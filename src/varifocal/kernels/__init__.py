"""The loops behind the losses and operators. Numba and Triton are imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

BACKENDS = ("numba", "triton", "torch")
_forced: ContextVar[str | None] = ContextVar("backend", default=None)


def backend_for(tensor: torch.Tensor) -> str:
    """Name the backend that a loss or star convolution of `tensor` runs on."""
    if tensor.dtype == torch.float64:  # the kernels are float32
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
