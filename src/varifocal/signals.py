"""Keeping Ctrl-C, SIGTERM and SIGHUP from cutting a write short."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn the signals that would kill the process into `SystemExit`, so that open files are closed."""
    fatal = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        for each in fatal:  # `timeout` sends its signal twice
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    with _handling(fatal, stop):
        yield


@contextmanager
def signals_deferred() -> Iterator[None]:
    """A signal takes effect only once the block has ended."""
    received: list[int] = []
    try:
        with _handling([signal.SIGINT, *STOP_SIGNALS], lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _handling(numbers: list[Any], handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
        numbers = []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
