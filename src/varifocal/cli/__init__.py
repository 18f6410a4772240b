"""The `varifocal` command: options in, text out."""

import gc
import sys
import warnings
from typing import Annotated

import typer
from typer import Option

import varifocal
from varifocal.cli import data, models, prediction, scoring, training

app = typer.Typer(
    help="Train, score and ship object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(training.demo)
app.command()(training.train)
app.command()(training.compare)
app.command()(scoring.evaluate)
app.command()(prediction.predict)
app.command()(data.check)
app.command()(data.convert)
app.command()(models.export)
app.command("import")(models.import_checkpoint)


def _print_version(asked: bool) -> None:
    if asked:
        print(varifocal.__version__)
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Importing torch and timm makes a great many lasting objects. Searching them for cycles slows the start.
    gc.set_threshold(100_000)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; we have a limit of our own
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="varifocal")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, MemoryError, FloatingPointError, ImportError) as error:
        sys.exit(f"error: {error}")
