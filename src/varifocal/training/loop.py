"""The training loop: steps, validation, checkpoints, and when to stop."""

import itertools
import math
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

from varifocal.console import progress_bar
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.calibration import calibrate
from varifocal.evaluation.evaluate import detect, readable
from varifocal.inference import model_file
from varifocal.inference.card import Calibration
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import TorchRunner
from varifocal.prefetch import CORES, prefetched
from varifocal.records import Split
from varifocal.training import run_folder
from varifocal.training.batches import Batch, Batches
from varifocal.training.interruption import Interruption
from varifocal.training.learner import Learner
from varifocal.training.processes import Processes
from varifocal.training.run_folder import History, Plan

VALIDATE_AT = 0.15, 0.35, 0.55, 0.75, 0.9  # of the way through, and at the end
VALIDATION_SHARE = 0.02  # of --minutes, for each validation; a large split is sampled to fit
MIN_VALIDATION_IMAGES = 16
CHECKPOINT_SECONDS = 1, 120  # at least this long between those at the ends of epochs, and at most between any
MAX_BAD_STEPS = 20  # in a row


class Loop:
    def __init__(
        self,
        folder: Path,
        plan: Plan,
        history: History,
        learner: Learner,
        train: Split,
        val: Split,
        processes: Processes,
    ) -> None:
        self.folder, self.plan, self.history, self.learner, self.processes = folder, plan, history, learner, processes
        self.settings = settings = plan.settings
        self.batch_size = settings.batch_size or 0
        if self.batch_size % (processes.count * settings.accumulate):
            raise ValueError(
                f"batch_size {self.batch_size} does not divide among {processes.count} processes "
                f"and {settings.accumulate} accumulated passes"
            )
        crop, flips = settings.crop if settings.augment else None, (settings.flip, settings.flip_vertically)
        self.batches = Batches(
            train, plan.card.preprocessing, batch_size=self.batch_size, seed=settings.seed, crop=crop, flips=flips
        )
        self.val = val
        self.total_steps = min(settings.steps or math.inf, (settings.epochs or math.inf) * self.batches.steps_per_epoch)
        self.budget = 60 * (settings.minutes or math.inf)

    def run(self, interruption: Interruption) -> None:
        history, self.interruption = self.history, interruption
        self.began, self.saved_at, self.bad_steps = time.monotonic() - history.seconds, history.seconds, 0
        # On a CPU the network has use for every core, so only another device gains from loading ahead.
        threads = 0 if self.processes.device.type == "cpu" else min(8, CORES)
        stream = prefetched(self._load, itertools.count(history.step), threads, ahead=threads)
        with closing(stream), progress_bar(hidden=not self.processes.writes) as bar:
            task = bar.add_task("Training", total=1, note="")
            while not self._should_stop():
                progress = self._progress()
                if progress >= 1 or history.validations_done < sum(progress >= mark for mark in VALIDATE_AT):
                    self._validate(progress)
                    if history.finished:
                        break
                    continue
                losses = self._step(next(stream), progress)
                left = timedelta(seconds=round(history.seconds * (1 - progress) / progress)) if progress else "?"
                bar.update(task, completed=progress, note=f"epoch {self._epoch():.1f}, loss {losses:.2f}, {left} left")
                ends_epoch = history.step % self.batches.steps_per_epoch == 0
                if ends_epoch:
                    self._close_epoch()
                if history.seconds - self.saved_at >= CHECKPOINT_SECONDS[not ends_epoch]:
                    self.save()
        if history.finished:
            self._close_epoch()
        self.save(with_model=True)

    def _should_stop(self) -> bool:
        self.history.seconds, signal = self.processes.largest(time.monotonic() - self.began, self.interruption.signal)
        self.interruption.signal = self.interruption.signal or int(signal)
        return bool(signal)

    def _epoch(self) -> float:
        return self.history.step / self.batches.steps_per_epoch

    def _progress(self) -> float:
        history = self.history
        if not history.step:
            return 0.0
        # Leave time for one more step, the last validation, and saving.
        reserve = 1.5 * history.seconds / history.step + 1.3 * history.validation_seconds + 0.2
        return min(1.0, max(history.step / self.total_steps, history.seconds / max(self.budget - reserve, 1e-9)))

    def _load(self, step: int) -> list[Batch]:
        passes = self.settings.accumulate
        each = self.batch_size // (self.processes.count * passes)
        parts = range(self.processes.rank * passes, (self.processes.rank + 1) * passes)
        return [self.batches.get(step, range(part * each, (part + 1) * each)) for part in parts]

    def _step(self, batches: list[Batch], progress: float) -> float:
        history = self.history
        # For backbones with dropout: seeding each step leaves no random state to save.
        seed = int(np.random.SeedSequence([self.settings.seed, history.step, self.processes.rank]).generate_state(1)[0])
        torch.manual_seed(seed)
        losses = self.learner.step(batches, history.step, progress)
        history.step += 1
        self.bad_steps = 0 if losses else self.bad_steps + 1
        if losses and all(map(math.isfinite, losses.values())):
            history.loss_sums = {name: history.loss_sums.get(name, 0) + value for name, value in losses.items()}
            history.loss_steps += 1
            return sum(losses.values())
        history.skipped_steps += 1
        if self.bad_steps >= MAX_BAD_STEPS:
            self.save(with_model=True)
            raise FloatingPointError(
                f"the loss was not finite in {MAX_BAD_STEPS} steps running, so training stopped; try a lower --lr. "
                f"The last good weights are in {self.folder}. The last batch was "
                + ", ".join(path for batch in batches for path in batch.paths)
            )
        return math.nan

    def _close_epoch(self) -> None:
        history = self.history
        if history.loss_steps:
            losses = {name: total / history.loss_steps for name, total in history.loss_sums.items()}
            history.epochs.append(self._position() | {"loss": sum(losses.values()), "losses": losses})
        history.loss_sums, history.loss_steps = {}, 0

    def _position(self) -> dict[str, float]:
        return {"epoch": round(self._epoch(), 2), "step": self.history.step, "seconds": round(self.history.seconds, 1)}

    def _validate(self, progress: float) -> None:
        history, processes, card = self.history, self.processes, self.plan.card
        began, average = history.seconds, self.learner.average
        # Predicting costs about a third of what training on as many pixels does.
        crops = max(1, card.preprocessing.long_side / (self.batches.sampler.crop or math.inf)) ** 2
        affordable = VALIDATION_SHARE * self.budget / (crops * history.seconds / history.step / self.batch_size / 3)
        count = history.validation_images or int(min(len(self.val), max(affordable, MIN_VALIDATION_IMAGES)))
        for buffer in average.buffers() if processes.count > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        val, share, own = self.val.sample(count), np.arange(count)[processes.rank :: processes.count], {}
        for image, each in detect(Detector(TorchRunner(average), card), val.subset(share)):
            if self.interruption.signal:
                break
            own[int(share[image])] = each
        by_image = {image: each for part in processes.gather(own) for image, each in part.items()}
        if self._should_stop():
            return
        split, found = readable(val, by_image)
        figures = (
            self._position()
            | {"images": len(split)}
            | coco_figures(run_coco(split, len(card.classes), found), card.classes)
        )
        figures |= {name: figures[name] or 0.0 for name in ("AP", "AP50", "AP75")}
        history.validations.append({name: figures[name] for name in (*self._position(), "AP", "AP50", "AP75")})
        if history.best is None or figures["AP"] >= history.best["AP"]:
            history.best = figures
            self._save_model(calibrate(split, found, len(card.classes)))
        history.validation_images, history.finished = count, progress >= 1
        self._should_stop()
        history.validation_seconds = history.seconds - began
        history.validations_done = sum(self._progress() >= mark for mark in VALIDATE_AT)  # some passed meanwhile
        sample = f" on {count} of {len(self.val)} images" if count < len(self.val) else ""
        processes.say(
            f"{progress:4.0%}  epoch {self._epoch():.1f}, step {history.step}, {history.seconds:.0f} s: "
            f"val AP {100 * figures['AP']:.1f}, AP50 {100 * figures['AP50']:.1f}{sample}"
        )

    def _save_model(self, calibration: Calibration | None) -> None:
        if self.processes.writes:
            card = replace(self.plan.card, calibration=calibration)
            model_file.save(Detector(TorchRunner(self.learner.average), card), self.folder / run_folder.MODEL)

    def save(self, *, with_model: bool = False) -> None:
        if with_model and self.history.best is None:
            self._save_model(None)
        if self.processes.writes:
            run_folder.write_checkpoint(self.folder, self.learner.state(), self.plan, self.history)
        self.saved_at = self.history.seconds
