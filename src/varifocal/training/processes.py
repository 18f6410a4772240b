"""The processes of a run: one, or as many as `torchrun` started."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from varifocal import console
from varifocal.devices import choose_device


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.writes:
            console.say(message)

    def gather[T](self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def from_writer[T](self, value: T) -> T:
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def largest(self, *values: float) -> list[float]:
        """Decisions that rest on clocks or signals use this, so that all processes take them alike."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def joined(device_name: str | None) -> Iterator[Processes]:
    device = choose_device(device_name)
    started = distributed.is_available() and distributed.is_initialized()
    if not started and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not started:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1x1 kernels, where it means nothing
            yield Processes(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if not started:
            distributed.destroy_process_group()
