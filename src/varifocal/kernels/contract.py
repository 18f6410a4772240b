"""What the backends of a loss take and give.

A family of losses (`pointwise`, `softmax`, `boxes`) has a module for each of its backends. `FAMILY_torch.loss` is
the PyTorch form, which autograd differentiates. A module's `evaluate` gives the loss and its gradient in one pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

IGNORE = -100
SLACK = 2**-7  # how far rounding may put a target out of range: one step of bfloat16 above 1

SIGMOID_RANGE = (
    "targets out of range: a label must name a class, or be `background` (num_classes by default) or "
    "`ignore_index` (-100 by default), and dense targets and quality must lie in [0, 1]"
)
LABEL_RANGE = "labels must be 0..num_classes-1, or `ignore_index` (-100 by default)"
SHARE_RANGE = "targets out of range: probabilities must lie in [0, 1], and positions between the first bin and the last"

Params = tuple[Any, ...]  # floats; the PyTorch forms also take scalar tensors


class Options(NamedTuple):
    family: str
    formula: Callable[..., Any]
    params: Params
    reduction: str
    dim: int | None  # the axis of classes or coordinates, from 0; None if every logit stands alone
    ignore_index: int = IGNORE
    background: int = -1


class Operands(NamedTuple):
    """The tensors beside the inputs. A location is an index into the inputs without their axis `dim`."""

    targets: Tensor  # of the inputs' shape, or one for each location
    weight: Tensor | None = None  # one for each location
    class_weight: Tensor | None = None  # one for each class
    quality: Tensor | None = None  # one for each location
    alpha: Tensor | None = None  # one for each class; unlike `class_weight`, it is no part of a mean's divisor


class Evaluated(NamedTuple):
    loss: Tensor  # reduced as the options ask
    grad: Tensor | None  # of the inputs' shape, and still to be divided by `divisor`; None if not asked for
    divisor: Tensor | float = 1.0
