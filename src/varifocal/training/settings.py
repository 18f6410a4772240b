"""The settings of a training run. The command's options, the TOML keys and the Python keywords all come from here."""

import math
import os
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import msgspec

from varifocal.records import DataError

RECIPES = Path(__file__).with_name("recipes")
LENGTHS = "minutes", "epochs", "steps"


def _setting(help: str, default: Any = None, **traits: Any) -> Any:
    """`above`, `at_least` and `at_most` bound a number."""
    return field(default=default, metadata={"help": help, **traits})


def _model_option(help: str) -> Any:
    """A setting that goes to the model's builder, which checks it and has its default."""
    return _setting(help, for_builder=True)


@dataclass(frozen=True)
class Settings:
    """What is not given comes from the model's recipe. `None` leaves the choice to the data or the device."""

    minutes: float | None = _setting("Train for this long, validation included.", above=0)
    epochs: int | None = _setting("Or for this many epochs. [default: about 2,500 steps]", above=0)
    steps: int | None = _setting("Or for this many steps.", above=0)
    seed: int = _setting("For the first weights and the batches.", 0, at_least=0, at_most=2**63 - 1)

    model: str | None = _setting(
        "vfnet-lite (the default), vfnet, retinanet, iou-aware-retinanet, fcos, atss, yolov3, centernet."
    )
    init: str | None = _setting("Fine-tune this model.", metavar="MODEL", is_path=True)
    pretrained: bool = _setting("Start from the backbone's ImageNet weights.", True)
    backbone_weights: str | None = _setting("Those weights as a file, for use offline.", metavar="FILE", is_path=True)
    backbone: str | None = _model_option("Any timm model.")
    width: int | None = _model_option("Channels in the pyramid and the head.")
    depth: int | None = _model_option("Convolutions in each of the head's towers.")
    star: bool | None = _model_option("VarifocalNet's star-shaped features. [default: on]")
    refine: bool | None = _model_option("VarifocalNet's box refinement. [default: on]")
    loss: str | None = _model_option(
        "ce, alpha-ce, balanced-ce, focal, quality-focal, varifocal, matchability, iou-balanced, pisa."
    )
    alpha: float | None = _model_option("The loss's class weighting.")
    gamma: float | None = _model_option("The loss's focusing exponent.")
    box_loss: str | None = _model_option("iou, giou, diou, ciou.")
    assigner: str | None = _model_option("atss, max-iou, fcos, task-aligned, task-aligned-inside.")
    cover: bool | None = _model_option("Give every object a positive. [default: on]")
    model_options: dict[str, Any] | None = _setting("The model's other options.", metavar="A=1,B=2")  # noqa: RUF009
    nms: str | None = _setting("iou-guided, for iou-aware-retinanet.")

    size: int | None = _setting("The images' long side. [default: from the objects' sizes]", above=0)
    detail: float = _setting("A multiple of the size that the objects call for.", 1.0, above=0)
    short_side: int | None = _setting("A second limit on the image size.", above=0)
    augment: bool = _setting("Crop, zoom and tone the images. Without it, they come whole and only mirrored.", True)
    crop: int | None = _setting("The least side of a crop. [default: by device]", above=0)
    zoom: float = _setting("Zoom in or out by up to this factor.", 1.3, at_least=1, at_most=8)
    tone: float = _setting("How far brightness and contrast vary.", 0.15, at_least=0, at_most=1)
    mix: bool = _setting("In a run of over 60 epochs, add mosaic, mixup and more zoom. On for vfnet-lite.", False)
    flip: bool | None = _setting("Mirror images. [default: unless one class is another's mirror image]")
    flip_vertically: bool | None = _setting("Turn them upside down. [default: if they have no top and bottom]")
    stretch: bool | None = _setting("Make every image square, now and in prediction. [default: if the data was]")

    batch_size: int | None = _setting("Images to a step, over all processes.", above=0)
    accumulate: int = _setting("Split each step into this many passes.", 1, above=0)
    optimizer: Literal["muon", "adamw", "sgd"] | None = _setting("[default: the model's choice]")
    lr: float | None = _setting("The peak learning rate. [default: by model and batch size]", above=0)
    backbone_rate: float | None = _setting("A pretrained backbone's share of that rate, except under SGD.", above=0)
    weight_decay: float = _setting("On the weight matrices.", 0.05, at_least=0)
    schedule: Literal["linear", "steps"] = _setting("How the learning rate falls.", "linear")
    warmup_steps: int = _setting("Steps over which the learning rate rises.", 30, at_least=0)
    clip: float = _setting("The largest gradient norm; 0 for no limit.", 10.0, at_least=0)
    average: bool = _setting("Keep an exponential moving average (EMA) of the weights.", True)
    average_over: float = _setting("The share of the steps so far that the EMA spans.", 0.1, above=0, at_most=0.5)
    precision: Literal["float32", "bfloat16", "float16"] | None = _setting("[default: by device]")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, int | float):
                _check_bounds(setting.name, value, **setting.metadata)

    def shareable(self) -> dict[str, Any]:
        """Those that are set, with each path cut to its last part."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        return values | {name: Path(values[name]).name for name in _PATHS if name in values}


SETTING_NAMES = [setting.name for setting in fields(Settings)]
BUILDER_OPTIONS = [setting.name for setting in fields(Settings) if setting.metadata.get("for_builder")]
_PATHS = [setting.name for setting in fields(Settings) if setting.metadata.get("is_path")]


def _check_bounds(
    name: str, value: float, above: float = -math.inf, at_least: float = -math.inf, at_most: float = math.inf, **_: Any
) -> None:
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value}")
    if value <= above:
        raise ValueError(f"{name} must be above {above}, not {value}")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value}")
    if value > at_most:
        raise ValueError(f"{name} must be at most {at_most}, not {value}")


def gather(config: str | os.PathLike[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were asked for, checked: those of a file or a built-in recipe, then `options`."""
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
    check(given)
    if config is None:
        return given
    from_file = _read_config(config)
    if given.keys() & LENGTHS:
        from_file = {name: value for name, value in from_file.items() if name not in LENGTHS}
    if "model_options" in given:
        given["model_options"] = from_file.get("model_options", {}) | given["model_options"]
    return from_file | given


def _read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(config)
    if not path.is_file():
        path = RECIPES / f"{config}.toml"
    if not path.is_file():
        recipes = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise DataError(f"{config}: no such file, nor a built-in recipe ({recipes})")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        check(values)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {error}") from error
    return values


def check(values: dict[str, Any], *, strict: bool = True) -> Settings:
    """Unless `strict`, numbers and switches may be given as text."""
    for name in values:
        if name not in SETTING_NAMES:
            raise TypeError(f"there is no setting {name!r}; the settings are {', '.join(SETTING_NAMES)}")
    try:
        return msgspec.convert(values, Settings, strict=strict)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from None


def parse_setting(name: str, text: str) -> Any:
    """A setting's value from the way that it is typed, as in `gamma=2` or `flip=false`."""
    if name == "model_options":
        return dict(_parse_model_option(pair) for pair in text.split(","))
    try:
        return getattr(check({name: text.strip()}, strict=False), name)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _parse_model_option(pair: str) -> tuple[str, Any]:
    name, equals, text = pair.partition("=")
    if not equals:
        raise ValueError(f"a model option must be NAME=VALUE, not {pair!r}")
    name = name.strip().replace("-", "_")
    text = text.strip()
    if text.lower() in ("true", "false"):
        return name, text.lower() == "true"
    try:
        return name, msgspec.json.decode(text)
    except msgspec.DecodeError:  # a word
        return name, text
