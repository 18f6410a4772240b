"""Figures as text."""

from typing import Any


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def print_table(rows: list[list[Any]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for first, *rest in rows:
        print(f"{first:<{widths[0]}}", *(f"{cell:>{width}}" for cell, width in zip(rest, widths[1:])), sep="  ")


def print_figures(figures: dict[str, Any]) -> None:
    print(f"{figures['split']}: {figures['images']} images, up to {figures['max_detections']} detections in each")
    groups = "AP AP50 AP75 APs APm APl", "AR1 AR10 AR100 ARs ARm ARl", "precision recall F1 calibration_error"
    for names in map(str.split, groups):
        if names[0] in figures:
            print(*(f"{name.replace('_', ' ')} {percent(figures[name])}" for name in names), sep="  ")
    print()
    print_table([["class", "AP"], *([name, percent(value)] for name, value in figures["per_class"].items())])
