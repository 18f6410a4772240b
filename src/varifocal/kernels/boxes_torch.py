"""Losses between pairs of boxes in plain PyTorch."""

from torch import Tensor

from varifocal.kernels.contract import Operands, Options
from varifocal.kernels.torch_math import reduce


def loss(x: Tensor, operands: Operands, options: Options) -> Tensor:
    values = options.formula(x, operands.targets, *options.params)
    return reduce(values, options.reduction, operands.weight)
