"""The processes of a run: one, or as many as `torchrun` started."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

from varifocal import console
from varifocal.devices import choose_device, upload

TIMEOUT = timedelta(hours=1)  # the longest wait for another process, which may be reading a large data set
# Gloo's errors have no class of their own.
LOST_CONTACT = re.compile("Connection (closed|reset) by|Broken pipe|Timed out waiting|remote process exited")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only this one speaks, and touches the run's folder."""
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.is_main_process:
            console.say(message)

    def all_gather[T](self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def broadcast[T](self, value: T) -> T:
        """The main process's `value`."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def broadcast_buffers(self, network: nn.Module) -> None:
        if self.world_size > 1:
            for buffer in network.buffers():
                distributed.broadcast(buffer, 0)

    def maximum(self, *values: float) -> list[float]:
        """Decisions that rest on clocks or signals use this, so that all processes take them alike."""
        if self.world_size == 1:
            return list(values)
        tensor = upload(torch.tensor(values, dtype=torch.float64), self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def init_distributed(device_name: str | None) -> Iterator[Processes]:
    was_started = distributed.is_available() and distributed.is_initialized()
    if not was_started and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(choose_device(device_name))
        return
    device = _own_device(device_name)
    backend = "gloo"
    if device.type == "cuda":
        backend = "nccl"
    if not was_started:
        distributed.init_process_group(backend, timeout=TIMEOUT)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1x1 kernels, where it means nothing
            yield Processes(device, distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if not LOST_CONTACT.search(str(error)):
            raise
        raise ConnectionError(
            "another process has stopped or cannot be reached; start them all again, with --resume"
        ) from error
    finally:
        if not was_started:
            distributed.destroy_process_group()


def _own_device(name: str | None) -> torch.device:
    """No process touches another's GPU, and none falls back to the CPU alone, which would leave the others waiting."""
    kind = str(name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")[0]
    if kind == "mps":
        raise ValueError("PyTorch cannot share MPS among processes; start one, without torchrun")
    if kind != "cuda":
        return choose_device(name or kind)
    device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    torch.cuda.set_device(device)
    return device
