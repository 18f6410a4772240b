"""The weight gradient of a depthwise convolution, on channels-last maps."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels import float32_math
from varifocal.kernels.jit import cpu_kernel
from varifocal.kernels.threads import map_ranges


@cpu_kernel
def _accumulate(grad: ndarray, features: ndarray, stride: int, padding: int, out: ndarray) -> None:
    float32_math.use_widest_vectors()  # type: ignore[call-arg]
    height, width, channels = features.shape
    grads = grad.ravel()
    values = features.ravel()
    sums = out.ravel()
    count = np.uint64(channels)
    step = np.uint64(channels * stride)
    for y in range(grad.shape[0]):
        for down in range(max(0, padding - y * stride), min(out.shape[0], height + padding - y * stride)):
            for across in range(out.shape[1]):
                first = max(0, -((across - padding) // stride))
                left = min(grad.shape[1], (width - 1 + padding - across) // stride + 1) - first
                to = np.uint64((down * out.shape[1] + across) * channels)
                a = np.uint64((y * grad.shape[1] + first) * channels)
                b = np.uint64(((y * stride + down - padding) * width + first * stride + across - padding) * channels)
                for _ in range(left // 3):  # three cells to a store
                    for i in range(count):
                        sums[to + i] += (
                            grads[a + i] * values[b + i]
                            + grads[a + count + i] * values[b + step + i]
                            + grads[a + count + count + i] * values[b + step + step + i]
                        )
                    a += count + count + count
                    b += step + step + step
                for _ in range(max(left, 0) % 3):
                    for i in range(count):
                        sums[to + i] += grads[a + i] * values[b + i]
                    a += count
                    b += step


def weight_gradient(grad: Tensor, features: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    def work(start: int, stop: int) -> Tensor:
        out = torch.zeros(*weight.shape[2:], len(weight))
        for image in range(start, stop):
            maps = (t[image].detach().permute(1, 2, 0).float().contiguous().numpy() for t in (grad, features))
            _accumulate(*maps, stride, padding, out.numpy())
        return out

    return torch.stack(map_ranges(work, len(grad), 1)).sum(0).permute(2, 0, 1)[:, None]
