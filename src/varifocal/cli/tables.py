"""Figures as text."""

from typing import Any

LINES = (
    ("AP", "AP50", "AP75", "APs", "APm", "APl"),
    ("AR1", "AR10", "AR100", "ARs", "ARm", "ARl"),
    ("precision", "recall", "F1", "calibration_error"),
)
SEEN = {"trained_on": "trained on", "near_copies": "with a near-copy in train"}


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def print_table(rows: list[list[Any]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for first, *rest in rows:
        print(f"{first:<{widths[0]}}", *(f"{cell:>{width}}" for cell, width in zip(rest, widths[1:])), sep="  ")


def print_figures(figures: dict[str, Any]) -> None:
    seen = "".join(f", {figures[name]} {words}" for name, words in SEEN.items() if figures.get(name))
    print(f"{figures['split']}: {figures['images']} images{seen}, up to {figures['max_detections']} detections in each")
    for names in LINES:
        if names[0] in figures:
            print(_line(figures, names))
    if clean := figures.get("clean"):
        print(f"on the {clean['images']} clean images: {_line(clean, ('AP', 'AP50', 'AP75'))}")
    print()
    print_table([["class", "AP"], *([name, percent(value)] for name, value in figures["per_class"].items())])


def _line(figures: dict[str, Any], names: tuple[str, ...]) -> str:
    return "  ".join(f"{name.replace('_', ' ')} {percent(figures[name])}" for name in names)
