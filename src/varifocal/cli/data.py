"""The commands that read a data set without training on it."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import varifocal
from varifocal.cli.arguments import Data, Json
from varifocal.cli.tables import print_table

PROBLEMS_SHOWN = 5  # of each kind


def check(
    data: Data,
    size: Annotated[int | None, Option(min=32, help="The size that you will train at.")] = None,
    as_json: Json = False,
) -> None:
    """Count what a data set holds, and list what is wrong with it."""
    result = varifocal.check(data, size=size)
    print(json.dumps(result)) if as_json else _print_check(result)


def convert(
    data: Data,
    to: Annotated[str, Option(help="coco, voc, yolo or csv.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
) -> None:
    """Write a data set in another format."""
    dataset = varifocal.convert(data, to=to, out=out)
    counts = [f"{name}: {len(split)} images, {len(split.boxes)} boxes" for name, split in dataset.splits.items()]
    print(*dataset.remarks(), *counts, f"written to {out}", sep="\n")


def _print_check(result: dict[str, Any]) -> None:
    splits = result["splits"].values()
    print(f"{result['format'].upper()} labels, {len(result['classes'])} classes", *result["notes"], "", sep="\n")
    rows = [["", *result["splits"]]]
    rows += [[name.replace("_", " "), *(s[name] for s in splits)] for name in ("images", "empty_images", "boxes")]
    rows += [[f"  {name}", *(s["per_class"][name] for s in splits)] for name in result["classes"]]
    for mark in "min", "p10", "median", "p90", "max":
        rows.append([f"box side, px, {mark}", *(s["box_sides"].get(mark, "-") for s in splits)])
    print_table(rows)
    totals: Counter[str] = Counter()
    for problem in result["problems"]:
        totals[problem["kind"]] += problem["number"]
    for kind, total in totals.items():
        problems = [problem for problem in result["problems"] if problem["kind"] == kind]
        print(f"\n{kind} ({total})", *(f"  {p['file']}: {p['message']}" for p in problems[:PROBLEMS_SHOWN]), sep="\n")
        if len(problems) > PROBLEMS_SHOWN:
            print(f"  and {len(problems) - PROBLEMS_SHOWN} more, which --json lists")
    if not totals:
        print("\nNo problems found.")
