"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

# Class and file names are text, whatever brackets or colons they hold.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
say = console.print


def progress_bar(*, hidden: bool = False) -> Progress:
    """Its tasks take a `note` to show after the bar."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[note]}")
    disabled = hidden or not console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=disabled, refresh_per_second=2)
