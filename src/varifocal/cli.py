"""The `varifocal` command: options in, text out."""

import atexit
import gc
import inspect
import json
import os
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import varifocal

app = typer.Typer(
    help="Train, score and ship object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[Path, Argument(metavar="DATA", help="A folder or an annotation file: COCO, VOC, YOLO or CSV.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A .safetensors or .onnx file, a run folder, or a torchvision model.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a CUDA GPU if there is one]")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
PROBLEMS_SHOWN = 5  # of each kind


def _print_version(asked: bool) -> None:
    if asked:
        print(varifocal.__version__)
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option(help="A new folder for the run.")] = Path("demo"),
    minutes: Annotated[float, Option(help="Time to train for.")] = 1.25,
) -> None:
    """Train, score and draw on a made-up data set, offline."""
    from varifocal.demo import run_demo

    _print_figures(run_demo(out, minutes))
    print(f"\nSee {out / 'report.html'} and the pictures in {out / 'predictions' / 'images'}")


@app.command()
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
        _print_figures(json.loads((out / "metrics.json").read_bytes())["best"] | {"split": "val"})
        print(f"\nThe model is {out / 'model.safetensors'}" + (f"; see {out / 'report.html'}" if report else ""))


def _with_training_options(command: Any) -> Any:
    """Put in place of `**options` those of `train` that the command does not declare itself."""
    own, shared = (dict(inspect.signature(function).parameters) for function in (command, train))
    parameters = [each for name, each in (own | shared | own).items() if name not in ("options", "resume")]
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


@app.command()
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


@app.command()
def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="As for predict, or any detector's COCO results file.")],
    data: Data,
    split: Annotated[str | None, Option(help="train, val or test. [default: val]")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a report.")] = None,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Score a model with COCO's AP."""
    figures = varifocal.evaluate(model, data, split=split, report=report, device=device)
    print(json.dumps(figures)) if as_json else _print_figures(figures)


@app.command()
def predict(
    model: Model,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Images, videos, folders or globs.")],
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


@app.command()
def check(
    data: Data,
    size: Annotated[int | None, Option(min=32, help="The size that you will train at.")] = None,
    as_json: Json = False,
) -> None:
    """Count what a data set holds, and list what is wrong with it."""
    result = varifocal.check(data, size=size)
    print(json.dumps(result)) if as_json else _print_check(result)


@app.command()
def convert(
    data: Data,
    to: Annotated[str, Option(help="coco, voc, yolo or csv.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
) -> None:
    """Write a data set in another format."""
    dataset = varifocal.convert(data, to=to, out=out)
    counts = [f"{name}: {len(split)} images, {len(split.boxes)} boxes" for name, split in dataset.splits.items()]
    print(*dataset.remarks(), *counts, f"written to {out}", sep="\n")


@app.command()
def export(model: Model, out: Annotated[Path, Option(metavar="FILE.onnx")]) -> None:
    """Write one ONNX file with decoding and NMS inside."""
    varifocal.export(model, out=out)
    print(f"written to {out}; its detections match PyTorch's")


@app.command("import")
def import_checkpoint(
    checkpoint: Annotated[str, Argument(help="MMDetection's VFNet, or torchvision's RetinaNet or FCOS.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors")],
) -> None:
    """Turn another library's weights into a model of ours."""
    detector = varifocal.import_checkpoint(checkpoint, out=out)
    print(f"{detector.network.architecture.model} with {len(detector.classes)} classes, written to {out}")


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def _print_table(rows: list[list[Any]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for first, *rest in rows:
        print(f"{first:<{widths[0]}}", *(f"{cell:>{width}}" for cell, width in zip(rest, widths[1:])), sep="  ")


def _print_figures(figures: dict[str, Any]) -> None:
    print(f"{figures['split']}: {figures['images']} images, up to {figures['max_detections']} detections in each")
    groups = "AP AP50 AP75 APs APm APl", "AR1 AR10 AR100 ARs ARm ARl", "precision recall F1 calibration_error"
    for names in map(str.split, groups):
        if names[0] in figures:
            print(*(f"{name.replace('_', ' ')} {_percent(figures[name])}" for name in names), sep="  ")
    print()
    _print_table([["class", "AP"], *([name, _percent(value)] for name, value in figures["per_class"].items())])


def _print_check(result: dict[str, Any]) -> None:
    splits = result["splits"].values()
    print(f"{result['format'].upper()} labels, {len(result['classes'])} classes", *result["notes"], "", sep="\n")
    rows = [["", *result["splits"]]]
    rows += [[name.replace("_", " "), *(s[name] for s in splits)] for name in ("images", "empty_images", "boxes")]
    rows += [[f"  {name}", *(s["per_class"][name] for s in splits)] for name in result["classes"]]
    for mark in "min", "p10", "median", "p90", "max":
        rows.append([f"box side, px, {mark}", *(s["box_sides"].get(mark, "-") for s in splits)])
    _print_table(rows)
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


def main() -> None:
    # Importing torch and timm makes a great many lasting objects. Searching them for cycles, then and at exit, would
    # add half as much again to the time that it takes.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; we have a limit of our own
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="varifocal")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, MemoryError, FloatingPointError, ImportError) as error:
        sys.exit(f"error: {error}")
