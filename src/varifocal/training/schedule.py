"""How far a run has come, and what follows from that: the learning rate, and when to validate."""

import math

from varifocal.training.run_folder import History
from varifocal.training.settings import Settings

VALIDATE_AT = 0.15, 0.35, 0.55, 0.75, 0.9  # of the way through, and at the end
WARMUP_START = 0.1  # of the full rate
DECAY_SHARE = 0.6  # of the run, at its end, in the linear schedule
FINAL_RATE = 0.02
DECAY_STEPS = 8 / 12, 11 / 12  # where the other schedule falls to a tenth


class Schedule:
    """A run ends with its steps or with its time, whichever runs out first."""

    def __init__(self, settings: Settings, steps_per_epoch: int) -> None:
        self.settings = settings
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = min(settings.steps or math.inf, (settings.epochs or math.inf) * steps_per_epoch)
        self.total_seconds = 60 * (settings.minutes or math.inf)

    def progress(self, history: History) -> float:
        """From 0 to 1."""
        if not history.step:
            return 0.0
        # Leave time for one more step, the last validation, and saving.
        reserve = 1.5 * history.seconds / history.step + 1.3 * history.validation_seconds + 0.2
        by_time = history.seconds / max(self.total_seconds - reserve, 1e-9)
        by_steps = history.step / self.total_steps
        return min(1.0, max(by_steps, by_time))

    def validations_due(self, progress: float) -> int:
        """How many should have been done by now, the last one apart."""
        return sum(progress >= mark for mark in VALIDATE_AT)

    def learning_rate(self, step: int, progress: float) -> float:
        assert self.settings.lr
        return self.settings.lr * self._warmup(step, progress) * self._decay(progress)

    def _warmup(self, step: int, progress: float) -> float:
        """A very short run warms up over its first tenth."""
        if not self.settings.warmup_steps:
            return 1.0
        done = min(1.0, max(step / self.settings.warmup_steps, progress * 10))
        return WARMUP_START + (1 - WARMUP_START) * done

    def _decay(self, progress: float) -> float:
        if self.settings.schedule == "steps":
            return 0.1 ** sum(progress >= mark for mark in DECAY_STEPS)
        return min(1.0, FINAL_RATE + (1 - progress) / DECAY_SHARE)
