"""Opening whatever is given as a MODEL. Only the runtime that it needs is imported."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from varifocal.inference import onnx_runner
from varifocal.inference.detector import Detector
from varifocal.records import DataError

if TYPE_CHECKING:
    import torch

Model = Detector | str | os.PathLike[str]


def load(model: Model, *, device: "str | torch.device | None" = None) -> Detector:
    """Open a `.safetensors` or `.onnx` file, a run folder, or torchvision's COCO weights by their name."""
    if isinstance(model, Detector):
        return model
    path = Path(model)
    path = path / "model.safetensors" if path.is_dir() else path
    if path.is_file() and path.suffix.lower() == ".onnx":
        return onnx_runner.read(path)

    from varifocal.inference import importing, model_file

    if path.is_file():
        return model_file.read(path, device)
    if str(model) in importing.TORCHVISION_MODELS:
        return importing.download_torchvision(str(model), device)
    raise DataError(f"{path}: no such file, nor one of {', '.join(importing.TORCHVISION_MODELS)}")
