"""Argument checks that all losses share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from varifocal.kernels.modes import is_eager, is_transformed, require_within

REDUCTIONS = ("none", "sum", "mean", "positives")
LARGEST = torch.finfo(torch.float32).max

Scalar = float | Tensor
PerClass = Tensor | Sequence[float]


def upcast(tensor: Tensor, name: str = "inputs") -> Tensor:
    """The tensor in float32 or float64: half precision loses small terms and overflows in sums."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float()


def check_tensor(tensor: Tensor, name: str, shape: Sequence[int], like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the inputs are on {like.device}")


def constant(tensor: Tensor, name: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """A checked target or weight in the type of `like`, cut from the graph."""
    check_tensor(tensor, name, shape, like)
    if tensor.requires_grad and isinstance(tensor, nn.Parameter):
        raise ValueError(f"{name} is a parameter, but no gradient flows into it; pass {name}.detach()")
    if tensor.requires_grad or is_transformed():  # `requires_grad` does not tell of a tangent
        tensor = tensor.detach()
    return in_type_of(like, tensor)


def in_type_of(model: Tensor, tensor: Tensor) -> Tensor:
    if tensor.dtype == model.dtype:  # `to` takes its time even then
        return tensor
    return tensor.to(model.dtype)


def class_axis(x: Tensor, dim: int | None, per_location: Any) -> int:
    """The class axis, counted from 0. Left out, it is the last, unless `per_location` fits axis 1 as well."""
    if x.ndim == 0:
        raise ValueError("inputs must have an axis of classes, but are one number")
    if dim is None:
        axis = x.ndim - 1
        if axis > 1 and isinstance(per_location, Tensor):
            _check_last_axis(x.shape, per_location.shape)
    else:
        axis = whole_number("dim", dim)
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"dim must be an axis of inputs, which have shape {tuple(x.shape)}, not {dim}")
        axis %= x.ndim
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} of inputs holds the classes, but they have shape {tuple(x.shape)}")
    return axis


def _check_last_axis(shape: torch.Size, locations: torch.Size) -> None:
    if not same_sizes(locations, without(shape, 1)):
        return
    if not same_sizes(locations, shape[:-1]):
        raise ValueError(f"inputs of shape {tuple(shape)} seem to have their classes on axis 1: pass dim=1")
    if shape[1] > 1:
        raise ambiguous_axis(shape)


def ambiguous_axis(shape: torch.Size) -> ValueError:
    return ValueError(
        f"inputs of shape {tuple(shape)} could have their classes on axis 1 or on the last: pass dim=1 or dim=-1"
    )


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    if not torch.compiler.is_exporting():
        return a == b
    # A plain comparison would forbid an exported size ever to equal the other.
    known = torch.fx.experimental.symbolic_shapes.statically_known_true
    return len(a) == len(b) and all(known(first == second) for first, second in zip(a, b))


def without(shape: torch.Size, axis: int) -> torch.Size:
    return shape[:axis] + shape[axis + 1 :]


def class_labels(labels: Tensor, shape: Sequence[int], x: Tensor) -> Tensor:
    check_tensor(labels, "labels", shape, x)
    if labels.dtype == torch.int64:
        return labels
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    return labels.long()


def location_weight(weight: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    if weight is None:
        return None
    shape = without(x.shape, axis)
    if isinstance(weight, Tensor) and weight.shape != shape and weight.shape == (x.shape[axis],):
        raise ValueError(f"weight has one value for each location, shape {tuple(shape)}; for classes use class_weight")
    return constant(weight, "weight", shape, x)


def per_class(name: str, values: PerClass | None, x: Tensor, axis: int, highest: float = LARGEST) -> Tensor | None:
    """One value from 0 to `highest` for each class, beside `x`. It keeps its gradient."""
    if values is None:
        return None
    if isinstance(values, Tensor):
        tensor = in_type_of(x, values)
    else:
        tensor = torch.tensor(values, dtype=x.dtype, device="cpu")
    if tensor.shape != (x.shape[axis],):
        raise ValueError(
            f"{name} must have one value for each of the {x.shape[axis]} classes on axis {axis} (see dim), "
            f"not shape {tuple(tensor.shape)}"
        )
    rule = "fractions in [0, 1], not counts" if highest == 1 else "finite and at least 0"
    require_within(tensor, 0, highest, f"{name} must be {rule}")
    if tensor.device == x.device:
        return tensor
    return tensor.to(x.device, non_blocking=x.is_cuda)


def number(name: str, value: Scalar, highest: float = LARGEST) -> Scalar:
    """An option from 0 to `highest`. It stays a tensor if it needs a gradient, or cannot be read without a wait."""
    if not isinstance(value, float) and isinstance(value, Tensor):  # the first test is the quicker
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, not of shape {tuple(value.shape)}; see class_weight")
        if not is_readable(value):
            value = value.reshape(()) if value.dtype == torch.float64 else value.reshape(()).float()
            require_within(value, 0, highest, _range_rule(name, highest))
            return value
        value = value.item()
    if not 0 <= value <= highest:
        raise ValueError(f"{_range_rule(name, highest)}, not {value}")
    return float(value)


def is_readable(option: Tensor) -> bool:
    return option.is_cpu and is_eager(option) and not (option.requires_grad and torch.is_grad_enabled())


def _range_rule(name: str, highest: float) -> str:
    if highest == LARGEST:
        return f"{name} must be finite and at least 0"
    return f"{name} must lie in [0, {highest}]"


def whole_number(name: str, value: int) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def check_reduction(reduction: str) -> str:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    return reduction
