"""The commands that train."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import varifocal
from varifocal.cli.arguments import Datasets, Device, Format
from varifocal.cli.settings import Config, with_settings
from varifocal.cli.tables import print_figures


def demo(
    out: Annotated[Path, Option(help="A new folder for the run.")] = Path("demo"),
    minutes: Annotated[float, Option(help="Time to train for.")] = 1.25,
) -> None:
    """Train, score and draw on a made-up data set, offline."""
    from varifocal.demo import run_demo

    print_figures(run_demo(out, minutes))
    print(f"\nSee {out / 'report.html'} and the pictures in {out / 'predictions' / 'images'}")


@with_settings
def train(
    data: Datasets,
    out: Annotated[Path, Option(help="The run's folder.")],
    format: Format = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    config: Config = None,
    device: Device = None,
    report: Annotated[bool, Option(help="Write report.html.")] = True,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to the run's folder for TensorBoard.")] = False,
    **options: Any,
) -> None:
    """Train a detector on labelled images."""
    from varifocal.training.callbacks import TensorBoard

    callbacks = [TensorBoard()] if tensorboard else []
    varifocal.train(
        data,
        out=out,
        format=format,
        resume=resume,
        config=config,
        device=device,
        report=report,
        callbacks=callbacks,
        **options,
    )
    if os.environ.get("RANK", "0") == "0":
        print_figures(json.loads((out / "metrics.json").read_bytes())["best"] | {"split": "val"})
        see_report = f"; see {out / 'report.html'}" if report else ""
        print(f"\nThe model is {out / 'model.safetensors'}{see_report}")
