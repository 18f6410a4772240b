"""What a model holds, in plain values."""

from typing import Any

import msgspec

from varifocal.inference import header
from varifocal.inference.card import Card
from varifocal.inference.detector import Detector
from varifocal.inference.loading import Model, is_onnx, load, locate


class _Architecture(msgspec.Struct):
    model: str
    options: dict[str, Any] = {}


class _Model(msgspec.Struct):
    architecture: _Architecture
    card: Card


def info(model: Model) -> dict[str, Any]:
    """A model's classes, size, thresholds and validation AP, and what it was trained with. It builds no network."""
    if not isinstance(model, Detector):
        path = locate(model)
        if path.is_file() and not is_onnx(path):
            contents = header.from_safetensors(path, path.read_bytes(), "model", _Model)
            return _describe(contents.card, contents.architecture)
    detector = load(model, device="cpu")
    network = getattr(detector.runner, "network", None)
    description = _describe(detector.card, getattr(network, "architecture", None))
    return description | {"input_size": getattr(detector.runner, "input_size", None)}


def _describe(card: Card, architecture: Any) -> dict[str, Any]:
    return {
        "model": architecture.model if architecture else card.training.get("model"),
        "options": architecture.options if architecture else {},
        "classes": card.classes,
        "category_ids": card.category_ids,
        "size": card.preprocessing.long_side,
        "input_size": None,  # the width and height of a graph that has fixed ones
        "thresholds": dict(zip(card.classes, card.thresholds().tolist())),
        "calibrated": card.calibration is not None,
        "validation": card.validation or None,
        "training": card.training or None,
        "training_images": card.memory.trained_count if card.memory else None,
        "preprocessing": msgspec.to_builtins(card.preprocessing),
        "suppression": msgspec.to_builtins(card.suppression),
    }
