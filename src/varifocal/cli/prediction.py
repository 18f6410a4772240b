"""The commands that use a trained model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Device, Model


def predict(
    model: Model,
    sources: Annotated[list[str], Argument(metavar="SOURCE", help="Images, videos, folders or globs.")],
    out: Annotated[Path, Option(help="The folder for detections.json and the drawn images.")],
    threshold: Annotated[float | None, Option(help="The lowest score to keep. [default: fitted per class]")] = None,
    tile: Annotated[int | None, Option(metavar="PX", help="Cut large images into tiles of this side.")] = None,
    draw: Annotated[bool, Option(help="Draw the detections.")] = True,
    coco: Annotated[bool, Option("--coco", help="Also write coco_results.json.")] = False,
    yolo: Annotated[bool, Option("--yolo", help="Also write YOLO labels.")] = False,
    device: Device = None,
) -> None:
    """Find objects in images and videos."""
    summary = varifocal.predict(**locals())
    print(f"{summary.detections} detections in {summary.images} images, written to {out}")
    if summary.skipped:
        sys.exit(f"error: could not read or draw {len(summary.skipped)} of the sources")
