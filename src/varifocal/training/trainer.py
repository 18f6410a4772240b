"""The training loop."""

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import closing
from copy import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from varifocal.console import progress_bar
from varifocal.data.holdout import TrainingSplits
from varifocal.prefetch import CORES, prefetched
from varifocal.training.batches import Batch, Batches
from varifocal.training.callbacks import Callback, Event, EventKind
from varifocal.training.checkpoints import Checkpointer
from varifocal.training.interruption import Interruption
from varifocal.training.processes import Processes
from varifocal.training.run_folder import History, Plan
from varifocal.training.schedule import Schedule
from varifocal.training.state import TrainState
from varifocal.training.transforms import RANDOM_STATE_LOCK
from varifocal.training.validation import MAIN_FIGURES, Validator

MAX_BAD_STEPS = 20  # in a row
MAX_LOADERS = 8


class Trainer:
    def __init__(
        self,
        folder: Path,
        plan: Plan,
        history: History,
        state: TrainState,
        batches: Batches,
        splits: TrainingSplits,
        processes: Processes,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.folder = folder
        self.settings = plan.settings
        self.history = history
        self.state = state
        self.batches = batches
        self.processes = processes
        self.callbacks = callbacks
        self.schedule = Schedule(plan.settings, batches.steps_per_epoch)
        self.validator = Validator(splits, plan.metadata, processes)
        self.checkpoints = Checkpointer(folder, plan, state, history, processes.is_main_process)
        self._interruption = Interruption()
        self._stop_requested = False
        self._bad_steps = 0
        self._began = 0.0

    def run(self) -> None:
        with self._interruption:
            self._began = time.monotonic() - self.history.seconds
            self._loop()
            if self.history.finished:
                self._close_epoch()
            self.checkpoints.save_at_exit()
            self._notify("end", self.history.best or {})
            if self._interruption.signal:
                self.processes.say(f"saved at step {self.history.step}; add --resume to continue")

    def _loop(self) -> None:
        history = self.history
        # On a CPU the network has use for every core, so only another device gains from loading ahead.
        loaders = 0 if self.processes.device.type == "cpu" else min(MAX_LOADERS, CORES)
        stream = prefetched(self._load, itertools.count(history.step), loaders, ahead=loaders)
        with closing(stream), progress_bar(hidden=not self.processes.is_main_process) as bar:
            task = bar.add_task("Training", total=1, note="")
            while not history.finished:
                self._synchronise()
                if self._interruption.signal:
                    break
                progress = 1.0 if self._stop_requested else self.schedule.progress(history)
                if progress >= 1 or history.validations_done < self.schedule.validations_due(progress):
                    self._validate(progress)
                    continue

                loss = self._step(next(stream), progress)
                bar.update(task, completed=progress, note=self._status(loss, progress))
                end_of_epoch = history.step % self.batches.steps_per_epoch == 0
                if end_of_epoch:
                    self._close_epoch()
                if self.checkpoints.due(end_of_epoch):
                    self.checkpoints.save()

    def _synchronise(self) -> None:
        """Read the clock, and agree with the other processes on it and on whether to stop."""
        elapsed = time.monotonic() - self._began
        seconds, signal, stop = self.processes.maximum(elapsed, self._interruption.signal, self._stop_requested)
        self.history.seconds = seconds
        self._stop_requested = bool(stop)
        if signal:
            self._interruption.signal = int(signal)

    def _load(self, step: int) -> list[Batch]:
        """This process's share of the step's batch, as one `Batch` for each accumulated pass."""
        progress = self.schedule.progress(replace(self.history, step=step))  # loading may be ahead of training
        passes = self.settings.accumulate
        pass_size = self.batches.batch_size // (self.processes.world_size * passes)
        first = self.processes.rank * passes * pass_size
        starts = range(first, first + passes * pass_size, pass_size)
        batches = [self.batches.get(step, range(start, start + pass_size), progress) for start in starts]
        return [batch.pinned_for(self.processes.device) for batch in batches]

    def _step(self, batches: list[Batch], progress: float) -> float:
        history = self.history
        # For networks with dropout: seeding each step leaves no random state to save.
        seeds = np.random.SeedSequence([self.settings.seed, history.step, self.processes.rank])
        with RANDOM_STATE_LOCK:
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        lr = self.schedule.learning_rate(history.step, progress)
        losses, was_taken = self.state.step(batches, history.step, lr)
        history.step += 1

        loss = sum(losses.values())
        if was_taken and math.isfinite(loss):
            history.add_losses(losses)
        else:
            history.skipped_steps += 1
        self._bad_steps = 0 if was_taken else self._bad_steps + 1
        if self._bad_steps >= MAX_BAD_STEPS:
            self._fall_back_or_give_up(batches)
        self._notify("step", losses | {"loss": loss, "lr": lr})
        return loss

    def _fall_back_or_give_up(self, batches: list[Batch]) -> None:
        if self.state.precision == "float16" and not self.settings.precision:  # some GPUs and networks overflow in it
            self.processes.say("the loss is not finite in float16, so training goes on in float32")
            self.state.use_precision("float32")
            self._bad_steps = 0
            return
        self.checkpoints.save_at_exit()
        paths = [path for batch in batches for path in batch.paths]
        raise FloatingPointError(
            f"the loss was not finite in {MAX_BAD_STEPS} steps running, so training stopped; try a lower --lr. "
            f"The last good weights are in {self.folder}. The last batch was {', '.join(paths)}"
        )

    def _validate(self, progress: float) -> None:
        history = self.history
        began = history.seconds
        count = history.validation_images or self._affordable_validation_images()
        validation = self.validator.run(self.state.ema.network, count, self._interruption)
        if validation is None:
            return
        self._synchronise()
        position = self._position()
        figures = validation.figures
        history.validations.append(position | {name: figures[name] for name in MAIN_FIGURES})
        if history.best is None or figures["AP"] >= history.best["AP"]:
            history.best = position | figures
            self.checkpoints.save_model(self.validator.calibration(validation))

        self._synchronise()
        history.finished = progress >= 1
        history.validation_images = count
        history.validation_seconds = history.seconds - began
        # Those that fell due meanwhile are dropped, or slow validations would follow each other with nothing learnt.
        # A quick validation frees reserved time, which can set the progress back before its own mark.
        history.validations_done = self.schedule.validations_due(max(progress, self.schedule.progress(history)))
        total = len(self.validator.split)
        sample = f" on {count} of {total} images" if count < total else ""
        self.processes.say(
            f"{progress:4.0%}  epoch {self._epoch():.1f}, step {history.step}, {history.seconds:.0f} s: "
            f"val AP {100 * figures['AP']:.1f}, AP50 {100 * figures['AP50']:.1f}{sample}"
        )
        self._notify("validation", figures)

    def _affordable_validation_images(self) -> int:
        """Predicting costs about a third of what training on as many pixels does."""
        seconds_per_crop = self.history.seconds / self.history.step / self.batches.batch_size
        seconds_per_image = self.batches.crops_per_image * seconds_per_crop / 3
        return self.validator.affordable_images(self.schedule.total_seconds, seconds_per_image)

    def _notify(self, kind: EventKind, metrics: dict[str, Any]) -> None:
        if not self.processes.is_main_process:
            return
        position = self.history.step, self._epoch(), self.history.seconds
        for callback in self.callbacks:
            callback(Event(kind, *position, dict(metrics), self.state.network, self.folder, self._stop))

    def _stop(self) -> None:
        self._stop_requested = True

    def _close_epoch(self) -> None:
        self.history.close_epoch(self._position())

    def _epoch(self) -> float:
        return self.history.step / self.batches.steps_per_epoch

    def _position(self) -> dict[str, float]:
        return {"epoch": round(self._epoch(), 2), "step": self.history.step, "seconds": round(self.history.seconds, 1)}

    def _status(self, loss: float, progress: float) -> str:
        status = f"epoch {self._epoch():.1f}, loss {loss:.2f}"
        if not progress:
            return status
        seconds_left = round(self.history.seconds * (1 - progress) / progress)
        return f"{status}, {timedelta(seconds=seconds_left)} left"
