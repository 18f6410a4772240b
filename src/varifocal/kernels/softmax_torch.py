"""Losses over a softmax in plain PyTorch."""

import torch
from torch import Tensor

from varifocal.kernels.contract import LABEL_RANGE, SHARE_RANGE, SLACK, Operands, Options
from varifocal.kernels.modes import require_within
from varifocal.kernels.torch_math import along, is_exactly, reduce


def loss(x: Tensor, operands: Operands, options: Options) -> Tensor:
    if not operands.targets.is_floating_point():
        return _loss_of_labels(x, operands, options)
    dim = options.dim or 0
    if operands.targets.ndim == x.ndim:
        shares = _clamped(operands.targets, 1)
    else:
        positions = _clamped(operands.targets, x.shape[dim] - 1).unsqueeze(dim)
        shares = (1 - (positions - _class_indices(x, dim)).abs()).relu()
    values = _loss_of_shares(x.log_softmax(dim), shares, operands, options)
    return reduce(values, options.reduction, operands.weight)


def _loss_of_labels(x: Tensor, operands: Operands, options: Options) -> Tensor:
    dim = options.dim or 0
    ignored = operands.targets == options.ignore_index
    labels = operands.targets.masked_fill(ignored, 0)
    require_within(labels, 0, x.shape[dim] - 1, LABEL_RANGE)
    # Ignored locations are blanked first, as they may be wholly masked with -inf.
    log_s = x.masked_fill(ignored.unsqueeze(dim), 0).log_softmax(dim)
    _, _, smoothing = options.params
    if is_exactly(smoothing, 0):
        values = _terms(log_s.gather(dim, labels.unsqueeze(dim)).squeeze(dim), options)
        for factors in operands.class_weight, operands.alpha:
            if factors is not None:
                values = values * _pick(factors, labels)
    else:
        one_hot = labels.unsqueeze(dim) == _class_indices(x, dim)
        values = _loss_of_shares(log_s, one_hot.to(x.dtype), operands, options)
    if operands.weight is not None:
        values = values * operands.weight
    values = values.masked_fill(ignored, 0)
    if options.reduction in ("none", "sum"):
        return reduce(values, options.reduction)
    if options.reduction == "mean" and operands.class_weight is not None:
        divisor = _pick(operands.class_weight, labels).masked_fill(ignored, 0).sum()
    else:
        divisor = (~ignored).sum()
    return values.sum() / divisor.masked_fill(divisor == 0, 1)


def _loss_of_shares(log_s: Tensor, shares: Tensor, operands: Operands, options: Options) -> Tensor:
    dim = options.dim or 0
    _, _, smoothing = options.params
    if not is_exactly(smoothing, 0):
        shares = shares * (1 - smoothing) + smoothing / log_s.shape[dim]
    # A masked class costs nothing while it has no share.
    terms = shares * _terms(log_s.masked_fill((shares == 0) & log_s.isneginf(), 0), options)
    for factors in operands.class_weight, operands.alpha:
        if factors is not None:
            terms = terms * along(factors, dim, log_s.ndim)
    return terms.sum(dim)


def _terms(log_s: Tensor, options: Options) -> Tensor:
    gamma, alpha, _ = options.params
    entropy = 0 - log_s  # and not -0
    if is_exactly(gamma, 0) and is_exactly(alpha, 1):
        return entropy
    value, _ = options.formula(log_s.exp(), -log_s.expm1(), entropy, options.params)
    return value


def _pick(per_class: Tensor, labels: Tensor) -> Tensor:
    return per_class.index_select(0, labels.flatten()).view(labels.shape)


def _class_indices(x: Tensor, dim: int) -> Tensor:
    return along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim)


def _clamped(targets: Tensor, highest: int) -> Tensor:
    require_within(targets, -SLACK, highest + SLACK, SHARE_RANGE)
    return targets.clamp(0, highest)
