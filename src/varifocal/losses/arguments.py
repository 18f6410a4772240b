"""Argument checks and reductions that all losses share."""

import math

import torch
from torch import Tensor

REDUCTIONS = ("none", "sum", "mean", "positives")


def upcast(tensor: Tensor, name: str = "inputs") -> Tensor:
    """The tensor in float32 or float64: half precision loses small terms and overflows in sums."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def constant(tensor: Tensor, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """A checked target, cut from the graph."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the inputs are on {like.device}")
    return tensor.detach() if tensor.requires_grad else tensor


def class_labels(labels: Tensor, inputs: Tensor) -> Tensor:
    if inputs.ndim == 0 or inputs.shape[-1] == 0:
        raise ValueError(f"with labels, the last axis of inputs holds the classes; got {tuple(inputs.shape)}")
    labels = constant(labels, "labels", inputs.shape[:-1], inputs)
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    return labels.long()


def non_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return float(value)


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")


def reduce(loss: Tensor, reduction: str, weight: Tensor | None, kept: Tensor | None = None) -> Tensor:
    """Weight and reduce one loss per location. Every location that is `kept` counts as a positive."""
    check_reduction(reduction)
    if weight is not None:
        loss = loss * constant(weight, "weight", loss.shape, loss).to(loss.dtype)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / (max(loss.numel(), 1) if kept is None else kept.sum().clamp(min=1))


widened = upcast
