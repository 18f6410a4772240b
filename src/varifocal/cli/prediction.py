"""The commands that use a trained model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Device, Model
from varifocal.cli.tables import print_table
from varifocal.records import WRITTEN_FORMATS

REVIEWS_SHOWN = 10

Thresholds = Annotated[
    list[str] | None,
    Option(
        metavar="[CLASS=]SCORE",
        help="The lowest score to keep, for all classes or for one. May be repeated. [default: fitted per class]",
    ),
]
Limit = Annotated[
    int | None,
    Option(metavar="N", help="The most to keep in an image. [default: 1,000, but few under the fitted thresholds]"),
]
Target = Annotated[
    str | None,
    Option(metavar="FORMAT", help=f"Write a data set to correct, and no drawings: {', '.join(WRITTEN_FORMATS)}."),
]


def predict(
    model: Model,
    sources: Annotated[list[str], Argument(metavar="SOURCE", help="Images, videos, folders or globs.")],
    out: Annotated[Path, Option(help="The folder for detections.json and the drawn images.")],
    threshold: Thresholds = None,
    classes: Annotated[list[str] | None, Option(metavar="A,B", help="Keep only these classes.")] = None,
    agnostic: Annotated[bool, Option("--agnostic", help="Give each object only its best class.")] = False,
    max_detections: Limit = None,
    tile: Annotated[int | None, Option(metavar="PX", help="Cut large images into tiles of this side.")] = None,
    stride: Annotated[int, Option(metavar="N", help="Take every Nth frame of a video.")] = 1,
    draw: Annotated[bool, Option(help="Draw the detections.")] = True,
    coco: Annotated[bool, Option("--coco", help="Also write coco_results.json.")] = False,
    yolo: Annotated[bool, Option("--yolo", help="Also write YOLO labels.")] = False,
    to: Target = None,
    device: Device = None,
) -> None:
    """Find objects in images and videos."""
    detector = varifocal.load(model, device=device)
    summary = varifocal.predict(
        detector,
        sources,
        out=out,
        threshold=_thresholds(threshold or [], detector.classes),
        classes=_parts(classes, detector.classes) if classes else None,
        agnostic=agnostic,
        max_detections=max_detections,
        tile=tile,
        stride=stride,
        draw=draw,
        coco=coco,
        yolo=yolo,
        to=to,
    )
    if not summary.images:
        sys.exit(f"error: none of the sources could be read, so nothing was written to {out}")
    print(f"{summary.detections} detections in {summary.images} images, written to {out}")
    if summary.review:
        print(f"\nReview these first. {out / 'review.html'} lists them all.")
        rows = [[review.image, f"{review.doubt:.2f}", review.boxes] for review in summary.review[:REVIEWS_SHOWN]]
        print_table([["image", "doubt", "boxes"], *rows])
    if summary.skipped:
        sys.exit(f"error: could not read or draw {len(summary.skipped)} of the sources, wholly or in part")


def _parts(values: list[str], names: list[str]) -> list[str]:
    """Values are separated by commas, unless one is about a class whose name has a comma."""
    parts = []
    for value in values:
        if value in names or value.rpartition("=")[0] in names:
            parts.append(value)
        else:
            parts += [part.strip() for part in value.split(",")]
    return parts


def _thresholds(values: list[str], names: list[str]) -> dict[str, float] | float | None:
    for_all = None
    by_class = {}
    for part in _parts(values, names):
        name, _, number = part.rpartition("=")
        try:
            score = float(number)
        except ValueError:
            raise ValueError(f"--threshold takes a number such as 0.4, or CLASS=0.4, not {part!r}") from None
        if name:
            by_class[name.strip()] = score
        elif for_all is None:
            for_all = score
        else:
            raise ValueError(
                f"--threshold has two numbers for all classes, {for_all:g} and {score:g}; write 0.4 for 0,4"
            )
    if for_all is None:
        return by_class or None
    if by_class:
        return dict.fromkeys(names, for_all) | by_class
    return for_all
