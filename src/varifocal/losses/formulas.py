"""The classification losses, each written once for Numba, Triton and PyTorch.

A formula may use arithmetic, comparisons, float literals, the primitives imported here and other formulas. It returns
the loss and its derivative. Products are grouped so that infinite logits never give 0 * inf.

A sigmoid formula takes one logit `x` and one target `q`. `not_p` is 1 - p, and `loss_1` and `loss_0` are the cross
entropies for the targets 1 and 0. A softmax formula gives one class's term from s, 1 - s and -ln s, and its derivative
with respect to -ln s.
"""

from torch import Tensor

from varifocal.kernels.contract import Params
from varifocal.kernels.torch_math import detach_unless, exp, log, logistic, nonzero, power, where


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


def smoothed_focal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha_1, alpha_0, smoothing = params
    return focal(x, q + smoothing * (0.5 - q), (gamma, alpha_1, alpha_0))


def varifocal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha, iou_weighted, attached = params
    p, not_p, loss_1, loss_0 = logistic(x)
    not_q = 1.0 - q
    positive = q > 0.0
    focusing = power(detach_unless(attached, p), detach_unless(attached, -loss_1), gamma)
    weight = where(positive, iou_weighted * q + (1.0 - iou_weighted), alpha * focusing)
    entropy = where(positive, q * loss_1 + not_q * loss_0, loss_0)
    grad = where(positive, not_q * p - q * not_p, p + attached * gamma * (not_p * loss_0))
    return weight * entropy, weight * grad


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
    not_target = 1.0 - target
    weight = alpha * power(detach_unless(0.0, p), detach_unless(0.0, -loss_1), gamma)
    return (
        where(positive, target * loss_1 + not_target * loss_0, weight * loss_0),
        where(positive, not_target * p - target * not_p, weight * p),
    )


def gaussian_focal(x: Tensor, q: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    alpha, beta = params
    p, not_p, loss_1, loss_0 = logistic(x)
    peak = q == 1.0
    miss = where(peak, not_p, p)
    hit = where(peak, p, not_p)
    entropy = where(peak, loss_1, loss_0)
    weight = power(miss, -where(peak, loss_0, loss_1), alpha)
    weight = where(peak, weight, weight * exp(beta * log(nonzero(1.0 - q))))
    grad = weight * (miss + alpha * (hit * entropy))
    return weight * entropy, where(peak, -grad, grad)


def softmax_cross_entropy(hit: Tensor, miss: Tensor, entropy: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    _, alpha, _ = params
    return alpha * entropy, alpha


def softmax_focal(hit: Tensor, miss: Tensor, entropy: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    gamma, alpha, _ = params
    miss = nonzero(miss)
    weight = alpha * power(miss, log(miss), gamma)
    return weight * entropy, weight * (1.0 + gamma * (where(hit > 0.0, hit * entropy, 0.0) / miss))
