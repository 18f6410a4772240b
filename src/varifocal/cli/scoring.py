"""The command that scores."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Data, Device, Json
from varifocal.cli.tables import print_figures


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="As for predict, or any detector's COCO results file.")],
    data: Data,
    split: Annotated[str | None, Option(help="train, val or test. [default: val]")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a report.")] = None,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Score a model with COCO's AP."""
    figures = varifocal.evaluate(model, data, split=split, report=report, device=device)
    print(json.dumps(figures)) if as_json else print_figures(figures)
