"""Which optimiser moves each parameter, and how fast."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from varifocal.devices import has_bfloat16
from varifocal.models.network import Network
from varifocal.training.settings import Settings

CLASS_RATE = 5.0  # a 1x1 class layer has few weights with which to move its logits far
MIN_MATRIX_SIDE = 32  # thinner layers, such as depthwise ones and outputs, stay with AdamW
MOMENTUM = 0.9
DECAY_SHARE = 0.6  # of the run, at its end, in the linear schedule


class Muon(Optimizer):
    """Momentum whose every singular direction is given the same length (Jordan et al., 2024).

    PyTorch's own takes no convolutions, and always multiplies in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self.dtype = torch.bfloat16 if has_bfloat16(groups[0]["params"][0].device) else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # matrices of one shape share their products
            for parameter in group["params"]:
                if parameter.grad is None:  # as under stochastic depth
                    continue
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
                direction = parameter.grad.lerp(momentum, MOMENTUM).to(self.dtype).flatten(1)
                alike[direction.shape].append((parameter, direction))
            for shape, members in alike.items():
                parameters, directions = zip(*members)
                size = 0.2 * math.sqrt(max(shape))  # as large as AdamW's steps, so that they share a rate
                for parameter, update in zip(parameters, orthogonalised(torch.stack(directions))):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with singular values brought near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), matrices, beta=3.4445)
    return matrices


def optimizers_for(network: Network, settings: Settings, from_weights: bool) -> list[Optimizer]:
    """Each group has a `rate`, its multiple of the learning rate."""
    class_layers = [layer for layer, _ in network.head.class_layers()]
    rates = dict.fromkeys(network.backbone.modules(), settings.backbone_rate or 0.0) if from_weights else {}
    rates |= {layer: CLASS_RATE for layer in class_layers if layer.kernel_size == (1, 1)}
    groups: dict[str, dict[tuple[float, bool], list[nn.Parameter]]] = defaultdict(lambda: defaultdict(list))
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            kind, rate, decays = settings.optimizer or "adamw", rates.get(module, 1.0), parameter.ndim > 1
            if kind == "sgd":  # as VarifocalNet was published
                rate, decays = 2.0 if name == "bias" and isinstance(module, nn.Conv2d) else 1.0, name != "bias"
            elif parameter.ndim < 2 or min(parameter.shape[:2]) < MIN_MATRIX_SIDE or module in class_layers:
                kind = "adamw"
            if parameter.requires_grad:
                groups[kind][rate, decays].append(parameter)
    makers: dict[str, Any] = {
        "muon": Muon,
        "adamw": lambda listed: AdamW(listed, betas=(MOMENTUM, 0.99), fused=True),
        "sgd": lambda listed: SGD(listed, momentum=MOMENTUM, foreach=True),
    }
    decay = settings.weight_decay
    return [
        makers[kind]([{"params": own, "rate": rate, "weight_decay": on * decay} for (rate, on), own in members.items()])
        for kind, members in groups.items()
    ]


def rate_factor(settings: Settings, step: int, progress: float) -> float:
    """The share of the full learning rate. A very short run warms up over its first tenth."""
    warm = min(1.0, max(step / settings.warmup_steps if settings.warmup_steps else 1, progress * 10))
    if settings.schedule == "steps":
        decay = 0.1 ** ((progress >= 8 / 12) + (progress >= 11 / 12))
    else:
        decay = min(1.0, 0.02 + (1 - progress) / DECAY_SHARE)
    return (0.1 + 0.9 * warm) * decay
