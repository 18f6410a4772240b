"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

# Class and file names are text, whatever brackets or colons they hold.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
say = console.print


@contextmanager
def errors_only() -> Iterator[None]:
    """Hold back what other libraries log about things that our users cannot act on."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def progress_bar(*, hidden: bool = False) -> Progress:
    """Its tasks take a `note` to show after the bar."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[note]}")
    disabled = hidden or not console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=disabled, refresh_per_second=2)
