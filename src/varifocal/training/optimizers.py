"""Which optimiser moves each parameter, and how fast."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from varifocal.models.contract import DetectionModel
from varifocal.training.muon import MOMENTUM, Muon
from varifocal.training.settings import Settings

BASE_BATCH_SIZE = 8
BASE_RATES = {"muon": 5e-3, "adamw": 2e-3, "sgd": 5e-3}  # at that batch size
CLASS_RATE = 5.0  # a 1x1 class layer has few weights with which to move its logits far
MIN_MATRIX_SIDE = 32  # thinner layers, such as depthwise ones and outputs, stay with AdamW


class _Group(NamedTuple):
    optimizer: str
    lr_multiplier: float
    decays: bool


def scaled_rate(lr: float, optimizer: str | None, batch_ratio: float) -> float:
    """The learning rate for a batch that is `batch_ratio` times as large."""
    if optimizer == "sgd":
        return lr * batch_ratio
    return lr * math.sqrt(batch_ratio)


def optimizers_for(network: DetectionModel, settings: Settings) -> list[Optimizer]:
    """Each of their groups has an `lr_multiplier`."""
    members = defaultdict(list)
    seen = set()  # layers may share a weight
    grouped = _sgd_groups(network) if settings.optimizer == "sgd" else _adaptive_groups(network, settings)
    for parameter, group in grouped:
        if parameter.requires_grad and parameter not in seen:
            seen.add(parameter)
            members[group].append(parameter)

    groups_of = defaultdict(list)
    for group, parameters in members.items():
        weight_decay = settings.weight_decay * group.decays
        groups_of[group.optimizer].append(
            {"params": parameters, "lr_multiplier": group.lr_multiplier, "weight_decay": weight_decay}
        )
    return [_optimizer(name, groups) for name, groups in groups_of.items()]


def _sgd_groups(network: DetectionModel) -> Iterator[tuple[nn.Parameter, _Group]]:
    """As VarifocalNet was published: biases do not decay, and those of convolutions learn twice as fast."""
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_bias = name == "bias"
            multiplier = 2.0 if is_bias and isinstance(module, nn.Conv2d) else 1.0
            yield parameter, _Group("sgd", multiplier, decays=not is_bias)


def _adaptive_groups(network: DetectionModel, settings: Settings) -> Iterator[tuple[nn.Parameter, _Group]]:
    """Muon, if it is chosen, takes the hidden weight matrices. AdamW takes the rest."""
    class_layers = [layer for layer, _ in network.class_layers()]
    multipliers = network.rate_multipliers(settings.backbone_rate or 1.0)
    for layer in class_layers:
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            multipliers.setdefault(layer, CLASS_RATE)

    for module in network.modules():
        is_hidden = module not in class_layers and not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False):
            is_matrix = parameter.ndim > 1
            optimizer = "adamw"
            if settings.optimizer == "muon" and is_hidden and is_matrix and min(parameter.shape[:2]) >= MIN_MATRIX_SIDE:
                optimizer = "muon"
            yield parameter, _Group(optimizer, multipliers.get(module, 1.0), decays=is_matrix)


def _optimizer(name: str, groups: list[dict[str, Any]]) -> Optimizer:
    if name == "muon":
        return Muon(groups)
    if name == "adamw":
        return AdamW(groups, betas=(MOMENTUM, 0.99), fused=True)
    return SGD(groups, momentum=MOMENTUM, foreach=True)
