"""What PyTorch is doing with a call, and checks of values that work in each case."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_traced(tensor: Tensor) -> bool:
    """Whether operators are recorded or intercepted, so that a kernel's work on raw memory would go unseen."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.is_meta
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor is plain memory, with only autograd watching."""
    return not is_traced(tensor) and not is_transformed()


def require(condition: Tensor, message: str) -> None:
    """Raise `ValueError` on the CPU. Elsewhere assert on the device or in the graph, so that the host never waits."""
    # Under `vmap`, only `_is_all_true` gives one answer for the whole batch.
    holds = torch.ops.aten._is_all_true(condition) if is_transformed() else condition.all()
    if is_traced(holds) or not holds.is_cpu:
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def require_within(values: Tensor, low: float, high: float, message: str) -> None:
    """`require` that every value lies in [low, high]. NaN does not."""
    if not (values.is_cpu and is_eager(values) and values.numel()):
        require(values.clamp(low, high) == values, message)
        return
    smallest, largest = values.aminmax()
    if not (low <= smallest.item() and largest.item() <= high):
        raise ValueError(message)
