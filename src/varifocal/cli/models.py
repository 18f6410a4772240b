"""The commands that move a model between formats."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import varifocal
from varifocal.cli.arguments import Model


def export(model: Model, out: Annotated[Path, Option(metavar="FILE.onnx")]) -> None:
    """Write one ONNX file with decoding and NMS inside."""
    varifocal.export(model, out=out)
    print(f"written to {out}; its detections match PyTorch's")


def import_checkpoint(
    checkpoint: Annotated[str, Argument(help="MMDetection's VFNet, or torchvision's RetinaNet or FCOS.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors")],
) -> None:
    """Turn another library's weights into a model of ours."""
    detector = varifocal.import_checkpoint(checkpoint, out=out)
    architecture = detector.network.architecture
    assert architecture
    print(f"{architecture.model} with {len(detector.classes)} classes, written to {out}")
