"""Putting off Ctrl-C, SIGTERM and SIGHUP until the run has been saved."""

import signal
import threading
import time
from typing import Any, Self

from varifocal.signals import STOP_SIGNALS


class Interruption:
    """Notes a signal in `signal`, and acts on it on leaving the block. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal = 0
        self._noted_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            not_ignored = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # by nohup
            for number in signal.SIGINT, *not_ignored:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        # `timeout` and `torchrun` pass on a signal that the whole process group has just had.
        if number == signal.SIGINT and self.signal and time.monotonic() - self._noted_at > 1:
            raise KeyboardInterrupt
        self.signal = number
        self._noted_at = time.monotonic()

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if not self.signal or error_type is not None:
            return
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.signal)
