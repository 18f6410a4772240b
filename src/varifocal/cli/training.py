"""The commands that train."""

import inspect
import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import varifocal
from varifocal.cli.arguments import Data, Device
from varifocal.cli.tables import print_figures


def demo(
    out: Annotated[Path, Option(help="A new folder for the run.")] = Path("demo"),
    minutes: Annotated[float, Option(help="Time to train for.")] = 1.25,
) -> None:
    """Train, score and draw on a made-up data set, offline."""
    from varifocal.demo import run_demo

    print_figures(run_demo(out, minutes))
    print(f"\nSee {out / 'report.html'} and the pictures in {out / 'predictions' / 'images'}")


def train(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    minutes: Annotated[float | None, Option(help="Train for this long, validation included.")] = None,
    epochs: Annotated[int | None, Option(help="Or for this many epochs. [default: about 2,500 steps]")] = None,
    steps: Annotated[int | None, Option(help="Or for this many steps.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    model: Annotated[
        str | None,
        Option(help="vfnet-lite (the default), vfnet, retinanet, iou-aware-retinanet, fcos, atss, yolov3, centernet."),
    ] = None,
    backbone: Annotated[str | None, Option(help="Any timm model.")] = None,
    pretrained: Annotated[
        bool | None, Option(help="Start from the backbone's ImageNet weights. [default: yes]")
    ] = None,
    backbone_weights: Annotated[Path | None, Option(help="Those weights as a file, for use offline.")] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    loss: Annotated[
        str | None, Option(help="ce, alpha-ce, balanced-ce, focal, quality-focal, varifocal, iou-balanced, pisa.")
    ] = None,
    alpha: Annotated[float | None, Option(help="The loss's class weighting.")] = None,
    gamma: Annotated[float | None, Option(help="The loss's focusing exponent.")] = None,
    width: Annotated[int | None, Option(help="Channels in the pyramid and the head.")] = None,
    depth: Annotated[int | None, Option(help="Convolutions in each of the head's towers.")] = None,
    star: Annotated[bool | None, Option(help="VarifocalNet's star-shaped features. [default: on]")] = None,
    refine: Annotated[bool | None, Option(help="VarifocalNet's box refinement. [default: on]")] = None,
    nms: Annotated[str | None, Option(help="iou-guided, for iou-aware-retinanet.")] = None,
    size: Annotated[int | None, Option(help="The images' long side. [default: from the objects' sizes]")] = None,
    flip: Annotated[bool | None, Option(help="Mirror images; turn off if left and right differ. [default: on]")] = None,
    flip_vertically: Annotated[
        bool | None, Option(help="Also upside down, for views from above such as microscopy. [default: off]")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Images to a step, over all processes.")] = None,
    accumulate: Annotated[int | None, Option(help="Split each step into this many passes.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    precision: Annotated[str | None, Option(help="float32, bfloat16 or float16. [default: by device]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    config: Annotated[str | None, Option(help="A TOML file of settings, or a recipe: large, vfnet-r50-1x.")] = None,
    report: Annotated[bool, Option(help="Write report.html.")] = True,
    device: Device = None,
) -> None:
    """Train a detector on labelled images."""
    varifocal.train(**locals())
    if os.environ.get("RANK", "0") == "0":
        print_figures(json.loads((out / "metrics.json").read_bytes())["best"] | {"split": "val"})
        print(f"\nThe model is {out / 'model.safetensors'}" + (f"; see {out / 'report.html'}" if report else ""))


def _with_training_options(command: Any) -> Any:
    """Put in place of `**options` those of `train` that the command does not declare itself."""
    own, shared = (dict(inspect.signature(function).parameters) for function in (command, train))
    parameters = [each for name, each in (own | shared | own).items() if name not in ("options", "resume")]
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


@_with_training_options
def compare(
    data: Data,
    out: Annotated[Path, Option(help="The comparison's folder. Runs that it holds are continued.")],
    models: Annotated[str, Option(metavar="A,B", help="Those of --model.")] = "",
    losses: Annotated[str, Option(metavar="X,Y", help="Those of --loss. [default: each model's own]")] = "",
    switches: Annotated[str, Option(metavar="star,refine", help="Try these on and off.")] = "",
    seeds: Annotated[int, Option(help="Runs of each combination.")] = 3,
    split: Annotated[str | None, Option(help="The split to score. [default: val]")] = None,
    report: Annotated[bool, Option(help="Write each run's report.html.")] = False,
    **options: Any,
) -> None:
    """Train models or losses on equal terms, and rank them."""
    chosen: dict[str, Any] = {"models": models, "losses": losses, "switches": switches, "seeds": seeds}
    varifocal.compare(data, out=out, split=split, report=report, **chosen, **options)
    if os.environ.get("RANK", "0") == "0":
        print((out / "results.md").read_text("utf-8"), f"See {out / 'results.png'}", sep="\n")
