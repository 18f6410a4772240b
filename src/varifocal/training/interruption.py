"""Putting off Ctrl-C and SIGTERM until the run has been saved."""

import signal
import threading
import time
from typing import Any, Self


class Interruption:
    """Notes a signal in `signal`, and acts on it on leaving the block. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal, self._noted_at = 0, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _note(self, number: int, _: object) -> None:
        # `timeout` and `torchrun` pass on a signal that the whole process group has just had.
        if number == signal.SIGINT and self.signal and time.monotonic() - self._noted_at > 1:
            raise KeyboardInterrupt
        self.signal, self._noted_at = number, time.monotonic()

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.signal and kind is None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
