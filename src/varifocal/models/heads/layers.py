"""The layers that heads are made of."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from varifocal.losses.arguments import upcast


def conv(inputs: int, outputs: int, kernel: int = 3, bias: float | None = 0.0) -> nn.Conv2d:
    """Initialised as in RetinaNet. `bias` is its first value, or None for no bias."""
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias is not None)
    nn.init.normal_(layer.weight, std=0.01)
    if layer.bias is not None and bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


class GroupNorm(nn.GroupNorm):
    """Unlike PyTorch's, it accepts a group of one value, as a narrow head has on a 1x1 level."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.group_norm(upcast(features), self.num_groups, self.weight, self.bias, self.eps)


def tower(width: int, depth: int, *, norm: bool = True, bias: bool = False) -> nn.Sequential:
    """`depth` blocks of convolution, group normalisation and ReLU. Without `norm`, there is always a bias."""
    first_bias = 0.0 if bias or not norm else None
    blocks = []
    for _ in range(depth):
        layers: OrderedDict[str, nn.Module] = OrderedDict(conv=conv(width, width, bias=first_bias))
        if norm:
            layers["gn"] = GroupNorm(math.gcd(32, width), width)
        layers["relu"] = nn.ReLU(inplace=True)
        blocks.append(nn.Sequential(layers))
    return nn.Sequential(*blocks)
