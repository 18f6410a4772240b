"""A network with its optimiser and its averaged copy: one step of learning, and the state between steps."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from varifocal.models.network import Network
from varifocal.training.batches import Batch
from varifocal.training.processes import Processes
from varifocal.training.settings import Settings

# Multiples of the learning rate under AdamW, which moves every weight about equally fast.
BACKBONE_RATE = 0.3  # trained weights need less change
CLASS_RATE = 5.0  # a 1x1 class layer has few weights with which to move its logits far


def rate_factor(settings: Settings, step: int, progress: float) -> float:
    """The share of the full learning rate. A very short run warms up over its first tenth."""
    warm = min(1.0, max(step / settings.warmup_steps if settings.warmup_steps else 1, progress * 10))
    if settings.schedule == "steps":
        decay = 0.1 ** ((progress >= 8 / 12) + (progress >= 11 / 12))
    else:
        decay = 0.02 + 0.98 * (1 + math.cos(math.pi * progress)) / 2
    return (0.1 + 0.9 * warm) * decay


def _optimizer(network: Network, settings: Settings, from_weights: bool) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    rates = dict.fromkeys(network.backbone.modules(), BACKBONE_RATE) if from_weights else {}
    rates |= {layer: CLASS_RATE for layer, _ in network.head.class_layers() if layer.kernel_size == (1, 1)}
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if settings.optimizer == "sgd":  # as VarifocalNet was published
                rate, decays = 2.0 if name == "bias" and isinstance(module, nn.Conv2d) else 1.0, name != "bias"
            else:
                rate, decays = rates.get(module, 1.0), parameter.ndim > 1
            if parameter.requires_grad:
                groups.setdefault((rate, decays * settings.weight_decay), []).append(parameter)
    listed = [{"params": members, "rate": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(listed, momentum=0.9, foreach=True)
    return torch.optim.AdamW(listed, betas=(0.9, 0.99), fused=True)


class Learner:
    def __init__(self, network: Network, settings: Settings, processes: Processes, *, from_weights: bool) -> None:
        self.settings, self.device = settings, processes.device
        network.backbone.freeze(early_layers=from_weights, statistics=from_weights and network.large)
        self.network = network.to(self.device).train()
        self.parallel = DistributedDataParallel(network) if processes.count > 1 else None
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        self.optimizer = _optimizer(network, settings, from_weights)
        self.scaler = torch.amp.GradScaler(self.device.type, 1024, enabled=settings.precision == "float16")
        self._trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        pairs = zip(network.parameters(), self.average.parameters())
        self._averaged = [averaged for parameter, averaged in pairs if parameter.requires_grad]

    def gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Leave in each parameter the gradient of the mean loss over all processes' batches."""
        self.optimizer.zero_grad()
        dtype = getattr(torch, self.settings.precision or "float32")
        totals: dict[str, Tensor] = {}
        for batch in batches:
            with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                with torch.autocast(self.device.type, dtype) if dtype != torch.float32 else nullcontext():
                    terms = (self.parallel or self.network)(batch.images.to(self.device), batch.truth.to(self.device))
                self.scaler.scale(torch.stack([*terms.values()]).sum() / len(batches)).backward()
            totals = {name: totals.get(name, 0) + term.detach() / len(batches) for name, term in terms.items()}
        self.scaler.unscale_(self.optimizer)
        return totals

    def step(self, batches: Sequence[Batch], step: int, progress: float) -> dict[str, float] | None:
        """Learn from one step's batches and return the losses; or, if they are not finite, change nothing."""
        terms = self.gradients(batches)
        norm = nn.utils.get_total_norm([p.grad for p in self._trained if p.grad is not None], foreach=True)
        *values, size = torch.stack([*terms.values(), norm]).tolist()
        # Gradients are shared, so all processes agree on this.
        finite = math.isfinite(size) and (self.parallel is not None or math.isfinite(sum(values)))
        if finite:
            if 0 < self.settings.clip < size:
                nn.utils.clip_grads_with_norm_(self._trained, self.settings.clip, norm, foreach=True)
            for group in self.optimizer.param_groups:
                group["lr"] = group["rate"] * self.settings.lr * rate_factor(self.settings, step, progress)
            self.optimizer.step()
            self._update_average(step)
        else:  # the forward pass may have spoilt the normalisation statistics
            for buffer, good in zip(self.network.buffers(), self.average.buffers()):
                buffer.copy_(good)
        self.scaler.update()
        return dict(zip(terms, values)) if finite else None

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        """Over about the last tenth of the steps so far."""
        weight = max(9 / (step + 9), 2e-4) if self.settings.average else 1.0
        pairs = [pair for pair in zip(self.average.buffers(), self.network.buffers()) if pair[0].is_floating_point()]
        targets, sources = [*self._averaged, *(a for a, _ in pairs)], [*self._trained, *(b for _, b in pairs)]
        torch._foreach_lerp_(targets, sources, weight)

    def state(self) -> dict[str, Tensor]:
        tensors = self.network.state_dict(prefix="network.") | self.average.state_dict(prefix="average.")
        for index, slots in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in slots.items()}
        scaler = self.scaler.state_dict()
        return tensors | {f"scaler.{name}": torch.tensor(value, dtype=torch.float64) for name, value in scaler.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.network.load_state_dict(part("network."))
        self.average.load_state_dict(part("average."))
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        slots: dict[int, dict[str, Any]] = {}
        for name, value in part("optimizer.").items():
            index, slot = name.split(".")
            # The fused optimiser needs its state in the parameter's own memory layout.
            like = parameters[int(index)]
            slots.setdefault(int(index), {})[slot] = value if slot == "step" else torch.empty_like(like).copy_(value)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": slots})
        if scaler := self.scaler.state_dict():
            self.scaler.load_state_dict({name: type(old)(part("scaler.")[name].item()) for name, old in scaler.items()})
