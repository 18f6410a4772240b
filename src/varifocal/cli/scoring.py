"""The command that scores."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Data, Device, Format, Json
from varifocal.cli.tables import print_figures


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="As for predict, or any detector's COCO results file.")],
    data: Data,
    split: Annotated[str | None, Option(help="train, val or test. [default: val]")] = None,
    threshold: Annotated[
        float | None, Option(metavar="T", help="The least score, for precision, recall and F1. [default: the model's]")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a report.")] = None,
    format: Format = None,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Score a model with COCO's AP."""
    figures = varifocal.evaluate(
        model, data, split=split, threshold=threshold, report=report, format=format, device=device
    )
    if as_json:
        print(json.dumps(figures))
    else:
        print_figures(figures)
