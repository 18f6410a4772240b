"""The `varifocal` command: options in, text out."""

import gc
import os
import re
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import varifocal
from varifocal.cli import comparison, data, info, models, prediction, scoring, training

app = typer.Typer(
    help="Train, score and ship object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Command(TyperCommand):
    """Typer writes a required argument as {MODEL}, which reads as if the braces were to be typed."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub(r"\{(.*?)\.*\}", r"\1", piece) for piece in super().collect_usage_pieces(ctx)]


app.command(cls=Command)(training.demo)
app.command(cls=Command)(training.train)
app.command(cls=Command)(comparison.compare)
app.command(cls=Command)(scoring.evaluate)
app.command(cls=Command)(prediction.predict)
app.command(cls=Command)(info.info)
app.command(cls=Command)(data.check)
app.command(cls=Command)(data.convert)
app.command(cls=Command)(models.export)
app.command("import", cls=Command)(models.import_checkpoint)


def _print_version(asked: bool) -> None:
    if asked:
        print(varifocal.__version__)
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    from varifocal.console import say

    say(f"warning: {message}")


def main() -> None:
    # Importing torch and timm makes a great many lasting objects. Searching them for cycles slows the start.
    gc.set_threshold(100_000)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; we have a limit of our own
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # its warnings repeat our errors
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="varifocal")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, MemoryError, FloatingPointError, ImportError) as error:
        sys.exit(f"error: {error}")
