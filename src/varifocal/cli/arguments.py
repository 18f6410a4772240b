"""Arguments that several commands take. They are plain aliases, as Typer drops the help of a `type` alias."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from varifocal.records import FORMAT_NAMES

Data = Annotated[Path, Argument(metavar="DATA", help="A folder, an annotation file or a layout file.")]
Datasets = Annotated[
    list[Path],
    Argument(
        metavar="DATA...", help="A folder, an annotation file or a layout file. Several are merged by class name."
    ),
]
Format = Annotated[
    str | None,
    Option("--format", metavar="NAME", help=f"The labels to read: {', '.join(FORMAT_NAMES)}. [default: those found]"),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A .safetensors or .onnx file, a run folder, or a torchvision model.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a CUDA GPU if there is one]")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
