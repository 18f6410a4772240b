"""The options of a training run, and their defaults."""

import math
import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import msgspec

from varifocal.records import DataError

RECIPES = Path(__file__).with_name("recipes")
LENGTHS = "minutes", "epochs", "steps"
SWITCHES = "star", "refine"


@dataclass(frozen=True)
class Settings:
    """`None` leaves the choice to the model, the data or the device."""

    model: str | None = None
    backbone: str | None = None
    pretrained: bool = True
    backbone_weights: str | None = None
    init: str | None = None
    width: int | None = None
    depth: int | None = None
    star: bool | None = None
    refine: bool | None = None
    cover: bool = True
    loss: str | None = None
    alpha: float | None = None
    gamma: float | None = None
    nms: str | None = None

    minutes: float | None = None
    epochs: int | None = None
    steps: int | None = None
    seed: int = 0

    size: int | None = None
    detail: float = 1.0  # a multiple of the size that the objects call for
    short_side: int | None = None
    crop: int | None = None
    augment: bool = True
    flip: bool = True
    flip_vertically: bool = False

    batch_size: int | None = None  # over all processes and accumulated passes
    accumulate: int = 1
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    lr: float | None = None
    backbone_rate: float | None = None  # a pretrained backbone's share of it
    weight_decay: float = 0.05
    schedule: Literal["linear", "steps"] = "linear"
    warmup_steps: int = 30
    clip: float = 10.0  # on the gradient's norm; 0 for none
    average: bool = True
    precision: Literal["float32", "bfloat16", "float16"] | None = None

    def __post_init__(self) -> None:
        sizes = ("size", "detail", "crop", "batch_size", "accumulate")
        for name in *LENGTHS, *sizes, "lr", "backbone_rate":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, not {value}")
        for name in "seed", "weight_decay", "warmup_steps", "clip":
            if not 0 <= getattr(self, name) < 2**63:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")


def gather(config: str | os.PathLike[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were asked for, checked: those of a file or a built-in recipe, then `options`."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items() if v is not None}
    _check(given)
    if config is None:
        return given
    path = Path(config) if Path(config).is_file() else RECIPES / f"{config}.toml"
    if not path.is_file():
        recipes = ", ".join(recipe.stem for recipe in RECIPES.glob("*.toml"))
        raise DataError(f"{config}: no such file, nor a built-in recipe ({recipes})")
    try:
        from_file = {k.replace("-", "_"): v for k, v in tomllib.loads(path.read_text("utf-8-sig")).items()}
        _check(from_file)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {error}") from error
    replaced = LENGTHS if given.keys() & LENGTHS else ()
    return {name: value for name, value in from_file.items() if name not in replaced} | given


def _check(values: dict[str, Any]) -> None:
    known = [field.name for field in fields(Settings)]
    if unknown := sorted(values.keys() - set(known)):
        raise TypeError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(known)}")
    try:
        msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from None
