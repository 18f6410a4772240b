"""Saving a run as it goes: the checkpoint to resume from, and the best model so far."""

import time
from copy import replace
from pathlib import Path

from varifocal import files
from varifocal.inference import model_file
from varifocal.inference.metadata import Calibration
from varifocal.training import run_folder
from varifocal.training.run_folder import History, Plan
from varifocal.training.state import TrainState

MIN_SECONDS = 1  # between the checkpoints at the ends of epochs
MAX_SECONDS = 120  # between any two
TIME_SHARE = 0.02  # where writing is slow, both of those stretch so that it takes no more of the run


class Checkpointer:
    """Only the main process writes."""

    def __init__(self, folder: Path, plan: Plan, state: TrainState, history: History, is_main_process: bool) -> None:
        self.folder = folder
        self.plan = plan
        self.state = state
        self.history = history
        self.is_main_process = is_main_process
        self._saved_at = history.seconds
        self._seconds_to_write = 0.0

    def due(self, end_of_epoch: bool) -> bool:
        waited = self.history.seconds - self._saved_at
        if self._seconds_to_write > TIME_SHARE * waited:
            return False
        return waited >= MAX_SECONDS or (end_of_epoch and waited >= MIN_SECONDS)

    def save(self) -> None:
        if self.is_main_process:
            began = time.monotonic()
            run_folder.write_checkpoint(self.folder, self.state.tensors(), self.plan, self.history)
            self._seconds_to_write = time.monotonic() - began
        self._saved_at = self.history.seconds

    def save_at_exit(self) -> None:
        """A run that stops before its first validation still leaves a model."""
        if self.history.best is None:
            self.save_model(None)
        self.save()

    def save_model(self, calibration: Calibration | None) -> None:
        if not self.is_main_process:
            return
        best = self.history.best or {}
        metadata = replace(
            self.plan.metadata,
            calibration=calibration,
            validation={name: best[name] for name in ("AP", "AP50", "images") if name in best},
            training=self.plan.settings.shareable() | {"step": self.history.step},
        )
        contents = model_file.encode(self.state.ema.network, self.plan.architecture, metadata)
        files.write(self.folder / run_folder.MODEL, contents)
