"""The primitives that formulas are written in, for PyTorch. Other backends swap them for their own."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

where = torch.where
exp = torch.exp
log = torch.log

LINEAR_FROM = 40  # where softplus(x) equals x even in float64


def logistic(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """p, 1 - p, -ln p and -ln(1 - p), each accurate in both tails and finite unless x is NaN."""
    x = x.nan_to_num(math.nan)  # unlike `clamp`, this lets a NaN into the gradient
    negated = -x
    return x.sigmoid(), negated.sigmoid(), softplus(negated, threshold=LINEAR_FROM), softplus(x, threshold=LINEAR_FROM)


def nonzero(x: Tensor) -> Tensor:
    """A non-negative x, raised just enough to divide by it or take its logarithm."""
    return x.clamp(min=torch.finfo(x.dtype).tiny)


def power(base: Tensor, log_base: Tensor, exponent: Tensor | float) -> Tensor:
    """base ** exponent. The exponent must be `params[0]`, on which kernels specialise."""
    if is_exactly(exponent, 2):
        return base * base
    return torch.exp(exponent * log_base)


def detach_unless(attached: float, x: Tensor) -> Tensor:
    """Tell autograd of a factor that the formula's own gradient takes for a constant."""
    return x if attached else x.detach()


def is_exactly(option: Tensor | float, value: float) -> bool:
    """Never true of a tensor, which may need its gradient and may not be readable."""
    return isinstance(option, (float, int)) and option == value


def reduce(loss: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    """Weight and reduce one loss for each location, where none is ignored and each counts as a positive."""
    if weight is not None:
        loss = loss * weight
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / torch.sym_max(loss.numel(), 1)  # type: ignore[return-value]


def along(per_class: Tensor, dim: int, ndim: int) -> Tensor:
    """A view of one value for each class that broadcasts along the class axis."""
    return per_class.view(-1, *[1] * (ndim - dim - 1))
