"""Depthwise convolutions that train faster on a CPU, where PyTorch's weight gradient is the dearest part of a step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from varifocal import kernels


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.geometry = stride, padding
        return functional.conv2d(features, weight, bias, stride, padding, groups=len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), (stride, padding), needs = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
        grad_features = None
        if needs[0]:
            layout = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], len(weight)
            dtype = grad.dtype if stride == 1 else weight.dtype  # a strided one is several times slower in bfloat16
            operands = (tensor.to(dtype) for tensor in (grad, features, weight))
            grad_features = torch.ops.aten.convolution_backward(*operands, None, *layout, [True, False, False])[0]
        grad_weight = kernels.load("depthwise", "numba").weight_gradient(grad, features, weight, stride, padding)
        return grad_features, grad_weight, grad.sum((0, 2, 3)) if needs[2] else None, None, None


class Depthwise(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        trains = self.weight.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if trains and kernels.backend_for(features) == "numba":
            return _Convolve.apply(features, self.weight, self.bias, self.stride[0], self.padding[0])
        return super().forward(features)


def speed_up_depthwise(network: nn.Module) -> None:
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.groups == layer.in_channels == layer.out_channels > 1
            and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
            and len(set(layer.stride)) == len(set(layer.padding)) == 1
        ):
            layer.__class__ = Depthwise
