"""The sigmoid losses, each written once for Numba, Triton and PyTorch.

Each takes a logit and a target and returns the loss and its slope. `not_p` is 1 - p, and `loss_1` and `loss_0`
are the cross entropies for the targets 1 and 0. Products are grouped so that infinite logits never give 0 * inf.
"""

from torch import Tensor

from varifocal.kernels.pointwise_torch import Params, exp, log, logistic, nonzero, power, where


def cross_entropy(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    _, alpha_1, alpha_0 = params
    p, not_p, loss_1, loss_0 = logistic(x)
    not_q = 1.0 - q
    weight = q * alpha_1 + not_q * alpha_0
    return weight * (q * loss_1 + not_q * loss_0), weight * (not_q * p - q * not_p)


def focal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha_1, alpha_0 = params
    p, not_p, loss_1, loss_0 = logistic(x)
    not_q = 1.0 - q
    positive = q > 0.0  # the general case covers q = 0 too, but this way a compiler can drop it for the background
    entropy = where(positive, q * loss_1 + not_q * loss_0, loss_0)
    miss = nonzero(where(positive, q * not_p + not_q * p, p))
    weight = (q * alpha_1 + not_q * alpha_0) * power(miss, where(positive, log(miss), -loss_1), gamma)
    focusing = gamma * (not_q - q) * (where(positive, p * not_p / miss, not_p) * entropy)
    return weight * entropy, weight * (where(positive, not_q * p - q * not_p, p) + focusing)


def varifocal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha, iou_weighted, attached = params
    p, not_p, loss_1, loss_0 = logistic(x)
    not_q = 1.0 - q
    positive = q > 0.0
    weight = where(positive, iou_weighted * q + (1.0 - iou_weighted), alpha * power(p, -loss_1, gamma))
    entropy = where(positive, q * loss_1 + not_q * loss_0, loss_0)
    slope = where(positive, not_q * p - q * not_p, p + attached * gamma * (not_p * loss_0))
    return weight * entropy, weight * slope


def quality_focal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    beta = params[0]
    p, not_p, loss_1, loss_0 = logistic(x)
    not_q = 1.0 - q
    entropy = q * loss_1 + not_q * loss_0
    gap = not_q * p - q * not_p
    miss = nonzero(where(gap < 0.0, -gap, gap))
    weight = power(miss, log(miss), beta)
    return weight * entropy, weight * (gap + beta * (gap / miss * (p * not_p * entropy / miss)))


def matchability(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha = params
    p, not_p, loss_1, loss_0 = logistic(x)
    positive = q > 0.0
    target = power(q, log(nonzero(q)), gamma)
    weight = alpha * power(p, -loss_1, gamma)
    return (
        where(positive, target * loss_1 + (1.0 - target) * loss_0, weight * loss_0),
        where(positive, (1.0 - target) * p - target * not_p, weight * p),
    )


def gaussian_focal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    alpha, beta = params
    p, not_p, loss_1, loss_0 = logistic(x)
    peak = q == 1.0
    miss, hit = where(peak, not_p, p), where(peak, p, not_p)
    entropy = where(peak, loss_1, loss_0)
    weight = power(miss, -where(peak, loss_0, loss_1), alpha)
    weight = where(peak, weight, weight * exp(beta * log(nonzero(1.0 - q))))
    slope = weight * (miss + alpha * (hit * entropy))
    return weight * entropy, where(peak, -slope, slope)
