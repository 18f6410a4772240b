"""The command that compares."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import varifocal
from varifocal.cli.arguments import Datasets, Device, Format
from varifocal.cli.settings import Config, with_settings


@with_settings
def compare(
    data: Datasets,
    out: Annotated[Path, Option(help="The comparison's folder. Runs that it holds are continued.")],
    models: Annotated[str, Option(metavar="A,B", help="Those of --model.")] = "",
    losses: Annotated[str, Option(metavar="X,Y", help="Those of --loss. [default: each model's own]")] = "",
    switches: Annotated[str, Option(metavar="star,refine", help="Try these on and off.")] = "",
    vary: Annotated[
        list[str] | None, Option(metavar="NAME=A,B,C", help="Try these values of any setting. May be repeated.")
    ] = None,
    seeds: Annotated[int, Option(help="Runs of each combination.")] = 3,
    split: Annotated[str | None, Option(help="The split to score. [default: val]")] = None,
    report: Annotated[bool, Option(help="Write each run's report.html.")] = False,
    format: Format = None,
    config: Config = None,
    device: Device = None,
    **options: Any,
) -> None:
    """Train models, losses or settings on equal terms, and rank them."""
    varifocal.compare(
        data,
        out=out,
        models=models,
        losses=losses,
        switches=switches,
        vary=vary or (),
        seeds=seeds,
        split=split,
        report=report,
        format=format,
        config=config,
        device=device,
        **options,
    )
    if os.environ.get("RANK", "0") == "0":
        print((out / "results.md").read_text("utf-8"))
        print(f"See {out / 'results.png'}")
