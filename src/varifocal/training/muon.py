"""The Muon optimiser (Jordan et al., 2024)."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from varifocal.devices import has_bfloat16

MOMENTUM = 0.9
UPDATE_RMS = 0.2  # as AdamW's steps have, so that the two share a learning rate
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the polynomial's coefficients
ITERATIONS = 5
MIN_GPU_SIDE = 128  # a GPU takes as long to launch a smaller product as to compute this one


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
            # Under stochastic depth, some have no gradient.
            learning = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameters in _batches(learning):
                updates = self._orthogonalised(self._directions(parameters))
                scales = [UPDATE_RMS * math.sqrt(max(_matrix_shape(parameter))) for parameter in parameters]
                torch._foreach_mul_(updates, scales)
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, updates, alpha=-group["lr"])

    def _directions(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        """Nesterov momentum."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
        return torch._foreach_lerp(grads, momenta, MOMENTUM)

    def _orthogonalised(self, directions: tuple[Tensor, ...]) -> list[Tensor]:
        """All in one batch of matrices. Padding one with zeros does not change its result."""
        rows, columns = map(max, zip(*map(_matrix_shape, directions)))
        matrices = directions[0].new_zeros(len(directions), rows, columns, dtype=self.dtype)
        torch._foreach_copy_(_unpadded(matrices, directions), directions)
        return _unpadded(orthogonalised(matrices), directions)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight.numel() // len(weight)


def _batches(parameters: list[Tensor]) -> Iterable[list[Tensor]]:
    """Those that share their products: of one shape on a CPU, and of roughly one on a GPU, which wants few."""
    batches = defaultdict(list)
    for parameter in parameters:
        rows, columns = _matrix_shape(parameter)
        if parameter.is_cpu:
            batches[rows, columns].append(parameter)
        else:
            side = max(min(rows, columns), MIN_GPU_SIDE)
            batches[rows > columns, math.ceil(math.log2(side))].append(parameter)
    return batches.values()


def _unpadded(matrices: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    """A view of each matrix's corner, in the shape of its weight."""
    views = []
    for matrix, weight in zip(matrices, weights):
        rows, columns = _matrix_shape(weight)
        views.append(matrix[:rows, :columns].view(weight.shape))
    return views


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with singular values brought near 1, by Newton-Schulz iteration."""
    _, rows, columns = matrices.shape
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if matrices.dtype == torch.float32 and matrices.is_cpu:  # bfloat16 and a GPU's TF32 are too coarse for this
        if columns >= 2 * rows:
            return _whitening(matrices @ matrices.mT) @ matrices
        if rows >= 2 * columns:
            return matrices @ _whitening(matrices.mT @ matrices).mT
    if rows > columns:
        return _iterated(matrices.mT).mT
    return _iterated(matrices)


def _iterated(matrices: Tensor) -> Tensor:
    """X <- (a + bG + cG^2) X, where G is the Gram matrix X X^T."""
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)
        matrices = matrices.baddbmm(polynomial, matrices, beta=a)
    return matrices


def _whitening(gram: Tensor) -> Tensor:
    """The product of the factors that `_iterated` applies. It takes only square matrices of the short side."""
    factor = _factor(gram)
    product = factor
    for _ in range(ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return product


def _factor(gram: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
