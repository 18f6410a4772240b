"""A network with its optimisers and its EMA: one step of learning, and all that lasts between steps."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from varifocal.assign import Truth
from varifocal.devices import best_precision
from varifocal.models.contract import DetectionModel
from varifocal.training.batches import Batch
from varifocal.training.ema import EMA
from varifocal.training.muon import Muon
from varifocal.training.optimizers import optimizers_for
from varifocal.training.processes import Processes
from varifocal.training.settings import Settings

FIRST_LOSS_SCALE = 1024


class _Loss(nn.Module):
    """DistributedDataParallel acts only on `forward`."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, targets: Truth) -> dict[str, Tensor]:
        terms = self.network.loss(images, targets)
        if not isinstance(terms, dict) or not terms or not all(_is_scalar(term) for term in terms.values()):
            raise TypeError("a network's `loss` must return a dictionary of named scalar tensors")
        return terms


class TrainState:
    def __init__(self, network: DetectionModel, settings: Settings, processes: Processes) -> None:
        self.settings = settings
        self.device = processes.device
        self.network = network.to(self.device).train()
        self._learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not self._learning:
            raise ValueError("the network has no parameter that requires a gradient, so it cannot learn")
        self._loss: nn.Module = _Loss(network)
        if processes.world_size > 1:
            self._loss = DistributedDataParallel(self._loss)
        self.ema = EMA(network, settings.average_over if settings.average else 0)
        self.optimizers = optimizers_for(network, settings)
        precision = best_precision(self.device)  # anew, as a run may resume elsewhere
        if len(set(processes.all_gather(precision))) > 1:  # unlike devices must scale gradients and move weights alike
            precision = "float32"
            for optimizer in self.optimizers:
                if isinstance(optimizer, Muon):
                    optimizer.dtype = torch.float32
        self.use_precision(settings.precision or precision)

    def use_precision(self, precision: str) -> None:
        self.precision = precision
        self.scaler = torch.amp.GradScaler(self.device.type, FIRST_LOSS_SCALE, enabled=precision == "float16")

    def step(self, batches: Sequence[Batch], step: int, lr: float) -> tuple[dict[str, float], bool]:
        """Learn from one step's batches. Gives the losses, and whether they were finite enough to learn from."""
        terms = self.gradients(batches)
        grads = [parameter.grad for parameter in self._learning if parameter.grad is not None]
        grad_norm = nn.utils.get_total_norm(grads)
        *losses, norm = torch.stack([*terms.values(), grad_norm]).tolist()  # one wait for the device, not one each

        is_finite = math.isfinite(norm)
        if not isinstance(self._loss, DistributedDataParallel):  # processes share gradients, but not losses
            is_finite &= math.isfinite(sum(losses))
        if is_finite:
            if 0 < self.settings.clip < norm:
                nn.utils.clip_grads_with_norm_(self._learning, self.settings.clip, grad_norm)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["lr_multiplier"] * lr
                optimizer.step()
            self.ema.update(step)
        else:
            self.ema.restore_buffers()
        self.scaler.update()
        return dict(zip(terms, losses)), is_finite

    def gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Leave in each parameter the gradient of the mean loss over all processes' batches."""
        for parameter in self._learning:
            parameter.grad = None
        totals: dict[str, Tensor] = {}
        for batch in batches:
            with ExitStack() as stack:
                if isinstance(self._loss, DistributedDataParallel) and batch is not batches[-1]:
                    stack.enter_context(self._loss.no_sync())
                terms = self._forward(batch)
                loss = torch.stack(list(terms.values())).sum() / len(batches)
                self.scaler.scale(loss).backward()
            for name, term in terms.items():
                totals[name] = totals.get(name, 0) + term.detach() / len(batches)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        return totals

    def _forward(self, batch: Batch) -> dict[str, Tensor]:
        images = batch.images(self.device).to(self._learning[0].dtype)
        targets = batch.truth.to(self.device)
        if self.precision == "float32":
            return self._loss(images, targets)
        with torch.autocast(self.device.type, getattr(torch, self.precision)):
            return self._loss(images, targets)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs."""
        tensors = self.network.state_dict(prefix="network.") | self.ema.network.state_dict(prefix="average.")
        for name, parameter in self.network.named_parameters():
            for optimizer in self.optimizers:
                for slot, value in optimizer.state.get(parameter, {}).items():
                    tensors[f"optimizer.{name}.{slot}"] = value
        for name, number in self.scaler.state_dict().items():
            tensors[f"scaler.{name}"] = torch.tensor(number, dtype=torch.float64)
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.network.load_state_dict(_under("network.", tensors))
        self.ema.network.load_state_dict(_under("average.", tensors))
        self._restore_optimizers(_under("optimizer.", tensors))
        saved_scaler = _under("scaler.", tensors)
        if saved_scaler and self.scaler.is_enabled():
            fresh = self.scaler.state_dict()
            self.scaler.load_state_dict({name: type(fresh[name])(saved_scaler[name].item()) for name in fresh})

    def _restore_optimizers(self, saved: dict[str, Tensor]) -> None:
        parameters = dict(self.network.named_parameters())
        optimizer_of: dict[Tensor, torch.optim.Optimizer] = {}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                optimizer_of |= dict.fromkeys(group["params"], optimizer)
        for key, value in saved.items():
            name, _, slot = key.rpartition(".")
            parameter = parameters[name]
            if slot == "step":
                restored = value.to(self.device, copy=True)
            else:  # the fused optimiser needs its state in the parameter's own memory layout
                restored = torch.empty_like(parameter).copy_(value)
            optimizer_of[parameter].state[parameter][slot] = restored


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0
