"""Predicting with an exported file."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from varifocal.inference import header
from varifocal.inference.card import Card
from varifocal.inference.detector import Detector, Found
from varifocal.inference.preprocessing import Prepared
from varifocal.prefetch import CORES
from varifocal.records import DataError

NEWEST_RUNTIME_PYTHON = 3, 14  # for which ONNX Runtime has a build


class _Exported(msgspec.Struct):
    card: Card


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        message = f"ONNX files need {name}, which comes with the extra `varifocal[export]`"
        if name == "onnxruntime" and sys.version_info[:2] > NEWEST_RUNTIME_PYTHON:
            message += (
                f". It has no build for Python {sys.version_info[0]}.{sys.version_info[1]} yet, "
                f"so install the extra under Python {'.'.join(map(str, NEWEST_RUNTIME_PYTHON))}"
            )
        raise ImportError(message) from error


class OnnxRunner:
    batch_pixels = 0

    def __init__(self, model: bytes) -> None:
        runtime = optional("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        # A model may name other files as its weights, and would be handed any in the working folder.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        if os.cpu_count() != CORES:  # left to itself, it pins a thread to each of the machine's cores
            options.intra_op_num_threads = CORES
        self.session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.optional_inputs = {each.name for each in self.session.get_overridable_initializers()}
        self.max_detections: int | None = None  # the most that the graph can give; set by `read`

    def __call__(self, batch: Sequence[Prepared], card: Card, threshold: float) -> list[Found]:
        limit = card.suppression.max_detections
        settings = {
            "min_score": np.array(card.suppression.lowest_useful_score(threshold), np.float32),
            "max_detections": np.array([limit], np.int64),
        }
        inputs = {name: value for name, value in settings.items() if name in self.optional_inputs}
        inputs["images"] = np.stack([image.pixels.transpose(2, 0, 1) for image in batch], dtype=np.float32)
        results = []
        for boxes, scores, labels in zip(*self.session.run(None, inputs)):
            rows = np.flatnonzero(labels >= 0)[:limit]
            results.append((boxes[rows], scores[rows], labels[rows]))
        return results


def read(path: Path) -> Detector:
    optional("onnxruntime")
    file = path.read_bytes()
    try:
        runner = OnnxRunner(file)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise DataError(f"{path}: truncated, damaged or not a whole ONNX file ({str(error)[:300]})") from error
    text = runner.session.get_modelmeta().custom_metadata_map.get(header.KEY)
    card = header.decode(path, file, text, "export", _Exported).card
    runner.max_detections = card.suppression.max_detections
    if "max_detections" in runner.optional_inputs:
        runner.max_detections = card.suppression.per_level
    return Detector(runner, card)
