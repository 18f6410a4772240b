"""The commands that read a data set without training on it."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import varifocal
from varifocal.cli.arguments import Datasets, Format, Json
from varifocal.cli.tables import print_table
from varifocal.records import WRITTEN_FORMATS, counted

PROBLEMS_SHOWN = 5  # of each kind
NAMES_SHOWN = 12  # on a line of the account


def check(
    data: Datasets,
    size: Annotated[int | None, Option(min=32, help="The size that you will train at.")] = None,
    format: Format = None,
    write_layout: Annotated[
        Path | None, Option(metavar="FILE", help="Write how the data is read, to edit and then give as DATA.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Count what a data set holds, and list what is wrong with it."""
    result = varifocal.check(data, size=size, format=format, write_layout=write_layout)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{result['format'].upper()} labels, {counted(len(result['classes']), 'class')}", *result["notes"], sep="\n")
    _print_counts(result)
    _print_account(result["account"])
    _print_problems(result["problems"])


def convert(
    data: Datasets,
    to: Annotated[str, Option(metavar="FORMAT", help=f"One of {', '.join(WRITTEN_FORMATS)}.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Format = None,
    resplit: Annotated[
        str | None,
        Option(metavar="TRAIN,VAL,TEST", help="Split again in these shares, with near-copies on one side."),
    ] = None,
) -> None:
    """Write a data set in another format."""
    shares = None if resplit is None else _shares(resplit)
    dataset = varifocal.convert(data, to=to, out=out, format=format, resplit=shares)
    counts = [f"{name}: {len(split)} images, {len(split.boxes)} boxes" for name, split in dataset.splits.items()]
    print(*dataset.remarks(), dataset.totals(), *counts, f"written to {out}", sep="\n")


def _shares(text: str) -> list[float]:
    try:
        return [float(share) for share in re.split("[,/:]", text.replace("%", ""))]
    except ValueError:
        raise ValueError(f"--resplit takes the shares of train, val and test, such as 70,20,10, not {text!r}") from None


def _print_counts(result: dict[str, Any]) -> None:
    splits = result["splits"].values()
    if not splits:
        return
    rows = [["", *result["splits"]]]
    for name in "images", "empty_images", "boxes":
        rows.append([name.replace("_", " "), *(split[name] for split in splits)])
    for name in result["classes"]:
        rows.append([f"  {name}", *(split["per_class"][name] for split in splits)])
    for mark in "min", "p10", "median", "p90", "max":
        rows.append([f"box side, px, {mark}", *(split["box_sides"].get(mark, "-") for split in splits)])
    print()
    print_table(rows)


def _print_account(account: list[dict[str, Any]]) -> None:
    for title, used in ("used", True), ("ignored", False):
        by_fate = defaultdict(list)
        for entry in account:
            if entry["used"] == used:
                by_fate[entry["what"], entry["reason"]].append(entry)
        if by_fate:
            print(f"\n{title}")
        for (what, reason), entries in by_fate.items():
            total = sum(entry["number"] for entry in entries)
            names = [entry["name"] for entry in entries[:NAMES_SHOWN]]
            if total > len(names):
                names.append("...")
            print(f"  {counted(total, what)}: {reason} ({', '.join(names)})")


def _print_problems(problems: list[dict[str, Any]]) -> None:
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem["kind"]].append(problem)
    for kind, members in by_kind.items():
        print(f"\n{kind} ({sum(problem['number'] for problem in members)})")
        for problem in members[:PROBLEMS_SHOWN]:
            print(f"  {problem['file']}: {problem['message']}")
        if len(members) > PROBLEMS_SHOWN:
            print(f"  and {len(members) - PROBLEMS_SHOWN} more, which --json lists")
    if not problems:
        print("\nNo problems found.")
