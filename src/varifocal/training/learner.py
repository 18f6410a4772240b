"""A network with its optimiser and its averaged copy: one step of learning, and the state between steps."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from varifocal.devices import best_precision
from varifocal.models.network import Network
from varifocal.training.batches import Batch
from varifocal.training.optimizers import optimizers_for, rate_factor
from varifocal.training.processes import Processes
from varifocal.training.settings import Settings


class Learner:
    def __init__(self, network: Network, settings: Settings, processes: Processes, *, from_weights: bool) -> None:
        self.settings, self.device = settings, processes.device
        network.backbone.freeze(trained=from_weights)
        self.network = network.to(self.device).train()
        self.parallel = DistributedDataParallel(network) if processes.count > 1 else None
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        self.optimizers = optimizers_for(network, settings, from_weights)
        self.precision = settings.precision or best_precision(self.device)  # anew, as a run may resume elsewhere
        self.scaler = torch.amp.GradScaler(self.device.type, 1024, enabled=self.precision == "float16")
        self._trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        pairs = zip(network.parameters(), self.average.parameters())
        self._averaged = [averaged for parameter, averaged in pairs if parameter.requires_grad]

    def gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Leave in each parameter the gradient of the mean loss over all processes' batches."""
        for parameter in self._trained:
            parameter.grad = None
        dtype = getattr(torch, self.precision)
        totals: dict[str, Tensor] = {}
        for batch in batches:
            with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                with torch.autocast(self.device.type, dtype) if dtype != torch.float32 else nullcontext():
                    terms = (self.parallel or self.network)(batch.images.to(self.device), batch.truth.to(self.device))
                self.scaler.scale(torch.stack([*terms.values()]).sum() / len(batches)).backward()
            totals = {name: totals.get(name, 0) + term.detach() / len(batches) for name, term in terms.items()}
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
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
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["rate"] * self.settings.lr * rate_factor(self.settings, step, progress)
                optimizer.step()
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
        for name, parameter in self.network.named_parameters():
            for optimizer in self.optimizers:
                tensors |= {f"optimizer.{name}.{slot}": v for slot, v in optimizer.state.get(parameter, {}).items()}
        scaler = self.scaler.state_dict()
        return tensors | {f"scaler.{name}": torch.tensor(value, dtype=torch.float64) for name, value in scaler.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.network.load_state_dict(part("network."))
        self.average.load_state_dict(part("average."))
        parameters = dict(self.network.named_parameters())
        owners = {p: each for each in self.optimizers for group in each.param_groups for p in group["params"]}
        for key, value in part("optimizer.").items():
            name, _, slot = key.rpartition(".")
            # The fused optimiser needs its state in the parameter's own memory layout.
            like = torch.empty((), device=self.device) if slot == "step" else parameters[name]
            owners[parameters[name]].state[parameters[name]][slot] = torch.empty_like(like).copy_(value)
        if scaler := self.scaler.state_dict():
            self.scaler.load_state_dict({name: type(old)(part("scaler.")[name].item()) for name, old in scaler.items()})
