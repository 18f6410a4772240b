"""The commands that move a model between formats."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Format, Model


def export(
    model: Model,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="FILE.json is written beside it.")],
    size: Annotated[
        str | None, Option(metavar="WxH", help="Fix all shapes, for one image of this size. [default: any size]")
    ] = None,
    nms: Annotated[bool, Option(help="Without NMS, the graph gives all its candidates.")] = True,
    half: Annotated[bool, Option("--half", help="Convolutions in float16, for GPUs.")] = False,
    int8: Annotated[
        Path | None, Option(metavar="DATA", help="Convolutions in int8, calibrated and checked on this data set.")
    ] = None,
    format: Format = None,
) -> None:
    """Write one ONNX file with decoding and NMS inside."""
    written = varifocal.export(model, out=out, size=_parse_size(size), nms=nms, half=half, int8=int8, format=format)
    check = "its detections match PyTorch's"
    if half:
        check = "before rounding to float16, its detections matched PyTorch's"
    if figures := written.get("int8"):
        check = f"its AP is {100 * figures['AP']:.1f}, against {100 * figures['float32_AP']:.1f} in float32"
    print(f"written to {out} and {out.with_suffix('.json')}; {check}")


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = re.fullmatch(r"\s*(\d+)\s*(?:[xX\N{MULTIPLICATION SIGN}]\s*(\d+)\s*)?", text)
    if not sides:
        raise ValueError(f"--size must be a width and a height, such as 640x480, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def import_checkpoint(
    checkpoint: Annotated[str, Argument(help="MMDetection's VFNet, or torchvision's RetinaNet or FCOS.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors")],
) -> None:
    """Turn another library's weights into a model of ours."""
    detector = varifocal.import_checkpoint(checkpoint, out=out)
    architecture = detector.network.architecture
    assert architecture
    print(f"{architecture.model} with {len(detector.classes)} classes, written to {out}")
