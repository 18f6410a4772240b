"""Depthwise convolutions that train faster on a CPU, where PyTorch's weight gradient is the slowest part of a step."""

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
        ctx.stride = stride
        ctx.padding = padding
        return functional.conv2d(features, weight, bias, stride, padding, groups=len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        grad_features = grad_bias = None
        if ctx.needs_input_grad[0]:
            dtype = grad.dtype if ctx.stride == 1 else weight.dtype  # a strided one is several times slower in bfloat16
            grad_features = torch.ops.aten.convolution_backward(
                grad.to(dtype),
                features.to(dtype),
                weight.to(dtype),
                bias_sizes=None,
                stride=[ctx.stride] * 2,
                padding=[ctx.padding] * 2,
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=len(weight),
                output_mask=[True, False, False],
            )[0]
        kernel = kernels.load("depthwise", "numba")
        grad_weight = kernel.weight_gradient(grad, features, weight, ctx.stride, ctx.padding)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2, 3))
        return grad_features, grad_weight, grad_bias, None, None


class Depthwise(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        is_learning = self.weight.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if is_learning and kernels.backend_for(features) == "numba":
            return _Convolve.apply(features, self.weight, self.bias, self.stride[0], self.padding[0])
        return super().forward(features)


def speed_up_depthwise(network: nn.Module, enabled: bool = True) -> None:
    """Switch the class of each plain depthwise layer. Switch it back for tools that expect exactly `nn.Conv2d`."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and type(layer) in (nn.Conv2d, Depthwise) and _is_plain_depthwise(layer):
            layer.__class__ = Depthwise if enabled else nn.Conv2d


def _is_plain_depthwise(layer: nn.Conv2d) -> bool:
    return (
        layer.groups == layer.in_channels == layer.out_channels > 1
        and layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and len(set(layer.stride)) == len(set(layer.padding)) == 1
    )
