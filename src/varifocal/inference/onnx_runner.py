"""Predicting with an exported file."""

import os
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


class _Exported(msgspec.Struct):
    card: Card


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"ONNX files need {name}, which comes with the extra `varifocal[export]`") from error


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

    def __call__(self, batch: Sequence[Prepared], card: Card, threshold: float) -> list[Found]:
        images = np.stack([image.pixels.transpose(2, 0, 1) for image in batch], dtype=np.float32)
        outputs = self.session.run(None, {"images": images})
        return [
            (boxes[labels >= 0], scores[labels >= 0], labels[labels >= 0]) for boxes, scores, labels in zip(*outputs)
        ]


def read(path: Path) -> Detector:
    optional("onnxruntime")
    try:
        runner = OnnxRunner(path.read_bytes())
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise DataError(f"{path}: truncated, damaged or not a whole ONNX file ({str(error)[:300]})") from error
    text = runner.session.get_modelmeta().custom_metadata_map.get(header.KEY)
    return Detector(runner, header.decode(path, text, "export", _Exported).card)
