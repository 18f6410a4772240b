"""Arguments that several commands take. They are plain aliases, as Typer drops the help of a `type` alias."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[Path, Argument(metavar="DATA", help="A folder or an annotation file: COCO, VOC, YOLO or CSV.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A .safetensors or .onnx file, a run folder, or a torchvision model.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a CUDA GPU if there is one]")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
