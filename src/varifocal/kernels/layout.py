"""Reading tensors where they lie.

Kernels see logits as flat memory of shape [outer, classes, inner]. With `inner` 1, each location's classes form a
row, as in `[B, N, C]` or a channels-last map. Otherwise each class has a plane of `inner` locations, as in
`[B, C, H, W]`. Either way, the locations come in the order of a contiguous tensor of labels.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

MIN_PLANE = 16  # locations; smaller planes fill no vector, and are faster copied into rows
NO_FLOATS = np.empty(0, np.float32)
NO_LABELS = np.empty(0, np.int64)


def arranged(x: Tensor, dim: int | None) -> tuple[Tensor, int, int]:
    """`x`, copied only if kernels cannot read it in place, with its `classes` and `inner`."""
    if not x.is_contiguous() and not _is_readable(x, dim):
        x = x.contiguous()
    if dim is None or x.shape[dim] == 1 or not x.numel():
        return x, 1, 1
    inner = x.stride(dim)
    if 1 < inner < MIN_PLANE:
        x = x.movedim(dim, -1).contiguous().movedim(-1, dim)
        inner = 1
    return x, x.shape[dim], inner


def _is_readable(x: Tensor, dim: int | None) -> bool:
    by_stride = sorted(range(x.ndim), key=x.stride, reverse=True)
    location_axes = [axis for axis in by_stride if axis != dim and x.shape[axis] > 1]
    in_order = dim is None or location_axes == sorted(location_axes)
    return in_order and x.permute(by_stride).is_contiguous()


def strided_like(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor`, copied only if its values lie in another order than those of `model`."""
    if tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model).copy_(tensor)


def flat(tensor: Tensor | None) -> ndarray:
    """The values of a CPU tensor in index order. An empty array stands for a tensor that is not given."""
    if tensor is None:
        return NO_FLOATS
    return tensor.numpy(force=True).ravel()


def memory(array: ndarray | None) -> ndarray:
    """A flat view of an array that is laid out as `arranged` leaves it."""
    if array is None:
        return NO_FLOATS
    return array.ravel("K")


def as_tensor(array: ndarray | None) -> Tensor | None:
    if array is None:
        return None
    return torch.from_numpy(array)


def scalar(value: float) -> Tensor:
    return torch.from_numpy(np.array(value, np.float32))
