"""The command that shows what a model holds."""

import json
import textwrap
from typing import Any

import varifocal
from varifocal.cli.arguments import Json, Model
from varifocal.cli.tables import percent, print_table


def info(model: Model, as_json: Json = False) -> None:
    """Show a model's classes, size, thresholds and validation AP, and what it was trained with."""
    description = varifocal.info(model)
    if as_json:
        print(json.dumps(description, indent=2))
        return
    print(f"model: {description['model'] or 'not recorded'}")
    print(f"size: {_size(description)}")
    print(f"validation: {_validation(description['validation'])}")
    if description["training_images"]:
        print(f"trained on: {description['training_images']} images")
    if settings := _settings(description["options"] | (description["training"] or {})):
        print(textwrap.fill(f"settings: {settings}", 100, subsequent_indent="  ", break_on_hyphens=False))
    print()
    heading = "threshold" if description["calibrated"] else "threshold (not fitted)"
    print_table([["class", heading], *([name, f"{value:.2f}"] for name, value in description["thresholds"].items())])


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def _size(description: dict[str, Any]) -> str:
    if description["input_size"]:
        return "{}x{} pixels, fixed".format(*description["input_size"])
    return f"{description['size']} pixels on the long side"


def _validation(figures: dict[str, Any] | None) -> str:
    if not figures:
        return "not recorded"
    text = f"AP {percent(figures.get('AP'))}, AP50 {percent(figures.get('AP50'))}"
    if "images" in figures:
        text += f", on {figures['images']:.0f} images"
    return text
