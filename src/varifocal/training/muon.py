"""The Muon optimiser (Jordan et al., 2024)."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from varifocal.devices import has_bfloat16

MOMENTUM = 0.9
UPDATE_RMS = 0.2  # as AdamW's steps have, so that the two share a learning rate
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the polynomial's coefficients
ITERATIONS = 5


class Muon(Optimizer):
    """Momentum whose every singular direction is given the same length.

    PyTorch's own takes no convolutions, and always multiplies in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self.dtype = torch.bfloat16 if has_bfloat16(groups[0]["params"][0].device) else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # matrices of one shape share their products
            for parameter in group["params"]:
                if parameter.grad is not None:  # it is None under stochastic depth
                    by_shape[len(parameter), parameter.numel() // len(parameter)].append(parameter)
            for shape, parameters in by_shape.items():
                updates = orthogonalised(torch.stack([self._direction(parameter) for parameter in parameters]))
                scale = UPDATE_RMS * math.sqrt(max(shape))
                for parameter, update in zip(parameters, updates):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * scale)

    def _direction(self, parameter: Tensor) -> Tensor:
        """Nesterov momentum, as a matrix."""
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
        return parameter.grad.lerp(momentum, MOMENTUM).to(self.dtype).flatten(1)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with singular values brought near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)
        matrices = matrices.baddbmm(polynomial, matrices, beta=a)
    return matrices
