"""Opening whatever is given as a MODEL."""

import os
from pathlib import Path

import torch

from varifocal.inference import importing, model_file
from varifocal.inference.detector import Detector
from varifocal.records import DataError

Model = Detector | str | os.PathLike[str]


def load(model: Model, *, device: str | torch.device | None = None) -> Detector:
    """Open a `.safetensors` or `.onnx` file, a run folder, or torchvision's COCO weights by their name."""
    if isinstance(model, Detector):
        return model
    path = Path(model)
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        if str(model) in importing.TORCHVISION_MODELS:
            return importing.download_torchvision(str(model), device)
        raise DataError(f"{path}: no such file, nor one of {', '.join(importing.TORCHVISION_MODELS)}")
    if path.suffix.lower() == ".onnx":
        from varifocal.inference import onnx_runner

        return onnx_runner.read(path)
    return model_file.read(path, device)
