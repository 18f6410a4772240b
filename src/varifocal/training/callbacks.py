"""Watching a run, and stopping it. A callback is any function of an `Event`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from varifocal.models.contract import DetectionModel

EventKind = Literal["step", "validation", "end"]


@dataclass(frozen=True)
class Event:
    """`metrics` holds a step's "loss", its terms and "lr"; a validation's figures; or at the end, the best figures."""

    kind: EventKind
    step: int  # how many are done
    epoch: float
    seconds: float
    metrics: dict[str, Any]
    network: DetectionModel  # the one that learns, and not its moving average
    folder: Path
    stop: Callable[[], None]  # ends the run after one last validation


Callback = Callable[[Event], object]


class TensorBoard:
    """Logs the losses, the learning rate and the validation figures, by default to `tensorboard` in the run folder."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("logging to TensorBoard needs the extra `varifocal[tensorboard]`") from error
        self.folder = folder
        self._new_writer = SummaryWriter
        self._writer: SummaryWriter | None = None

    def __call__(self, event: Event) -> None:
        if event.kind == "end":
            if self._writer is not None:
                self._writer.close()
            self._writer = None
            return
        if self._writer is None:
            # A resumed run repeats the steps since its checkpoint, so their first records are purged.
            folder = self.folder or event.folder / "tensorboard"
            self._writer = self._new_writer(os.fspath(folder), purge_step=event.step)
        group = {"step": "train", "validation": "val"}[event.kind]
        for name, value in event.metrics.items():
            if isinstance(value, float):
                self._writer.add_scalar(f"{group}/{name}", value, event.step)
