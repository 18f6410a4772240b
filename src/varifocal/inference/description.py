"""What a model holds, in plain values."""

from typing import Any

import msgspec

from varifocal.inference import header
from varifocal.inference.detector import Detector
from varifocal.inference.loading import Model, is_onnx, load, locate
from varifocal.inference.metadata import FILE_KEYS, ModelMetadata


class _Architecture(msgspec.Struct):
    model: str
    options: dict[str, Any] = {}


class _Model(msgspec.Struct, rename=FILE_KEYS):
    architecture: _Architecture
    metadata: ModelMetadata


def info(model: Model) -> dict[str, Any]:
    """A model's classes, size, thresholds and validation AP, and what it was trained with. It builds no network."""
    if not isinstance(model, Detector):
        path = locate(model)
        if path.is_file() and not is_onnx(path):
            contents = header.from_safetensors(path, path.read_bytes(), "model", _Model)
            return _describe(contents.metadata, contents.architecture)
    detector = load(model, device="cpu")
    network = getattr(detector.runner, "network", None)
    description = _describe(detector.metadata, getattr(network, "architecture", None))
    return description | {"input_size": getattr(detector.runner, "input_size", None)}


def _describe(metadata: ModelMetadata, architecture: Any) -> dict[str, Any]:
    return {
        "model": architecture.model if architecture else metadata.training.get("model"),
        "options": architecture.options if architecture else {},
        "classes": metadata.classes,
        "category_ids": metadata.category_ids,
        "size": metadata.preprocessing.long_side,
        "input_size": None,  # the width and height of a graph that has fixed ones
        "thresholds": dict(zip(metadata.classes, metadata.thresholds().tolist())),
        "calibrated": metadata.calibration is not None,
        "validation": metadata.validation or None,
        "training": metadata.training or None,
        "training_images": metadata.memory.trained_count if metadata.memory else None,
        "preprocessing": msgspec.to_builtins(metadata.preprocessing),
        "suppression": msgspec.to_builtins(metadata.postprocess),
    }
