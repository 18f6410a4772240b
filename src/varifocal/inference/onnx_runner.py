"""Predicting with an exported file."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from numpy import ndarray

from varifocal.inference import header
from varifocal.inference.detector import Detector
from varifocal.inference.metadata import FILE_KEYS, ModelMetadata, Preprocessing
from varifocal.inference.numpy_nms import suppress
from varifocal.inference.pipeline import Found
from varifocal.inference.preprocessing import Prepared, Size
from varifocal.prefetch import CORES
from varifocal.records import DataError

NEWEST_RUNTIME_PYTHON = 3, 14  # for which ONNX Runtime has a build


class _Exported(msgspec.Struct, rename=FILE_KEYS):
    metadata: ModelMetadata
    has_nms: bool = True


def optional(name: str) -> Any:
    # ONNX Runtime reports to its makers as it starts, before `disable_telemetry_events` can be called.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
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


def session_options() -> Any:
    runtime = optional("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    # A model may name other files as its weights, and would be handed any in the working folder.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if os.cpu_count() != CORES:  # left to itself, it pins a thread to each of the machine's cores
        options.intra_op_num_threads = CORES
    return options


class OnnxRunner:
    batch_pixels = 0  # one image at a time

    def __init__(self, model: bytes, *, has_nms: bool = True) -> None:
        runtime = optional("onnxruntime")
        self.session = runtime.InferenceSession(model, session_options(), providers=["CPUExecutionProvider"])
        self.has_nms = has_nms
        self.optional_inputs = {each.name for each in self.session.get_overridable_initializers()}
        self.max_detections: int | None = None  # the most that the graph can give; set by `detector`
        self.input_size: Size | None = None
        match self.session.get_inputs()[0].shape:
            case [_, _, int(height), int(width)]:
                self.input_size = width, height

    def detector(self, metadata: ModelMetadata) -> Detector:
        if self.has_nms and "max_detections" not in self.optional_inputs:
            self.max_detections = metadata.postprocess.max_detections
        else:
            self.max_detections = metadata.postprocess.per_level
        return Detector(self, metadata)

    def __call__(self, batch: Sequence[Prepared], metadata: ModelMetadata, threshold: float) -> list[Found]:
        return [self._detect(image, metadata, threshold) for image in batch]

    def _detect(self, image: Prepared, metadata: ModelMetadata, threshold: float) -> Found:
        limit = metadata.postprocess.max_detections
        settings = {
            "min_score": np.array(metadata.postprocess.lowest_useful_score(threshold), np.float32),
            "max_detections": np.array([limit], np.int64),
            "image_size": np.array(image.resized, np.float32),
        }
        inputs = {name: value for name, value in settings.items() if name in self.optional_inputs}
        inputs["images"] = graph_input(image, metadata.preprocessing, self.input_size)
        (boxes,), (scores,), (labels,) = self.session.run(None, inputs)
        rows = np.flatnonzero(labels >= 0)
        if not self.has_nms:
            return suppress((boxes[rows], scores[rows], labels[rows]), metadata.postprocess)
        rows = rows[:limit]
        return boxes[rows], scores[rows], labels[rows]


def graph_input(image: Prepared, settings: Preprocessing, size: Size | None) -> ndarray:
    """[1, 3, H, W]. It is padded to `size` with the mean colour, which the graph turns into zeros."""
    width, height = image.resized
    full_width, full_height = size or image.resized
    planes = np.empty((3, full_height, full_width), np.float32)
    for plane, channel, mean in zip(planes, cv2.split(image.pixels), settings.mean):
        plane[:height, :width] = channel
        plane[:height, width:] = mean
        plane[height:] = mean
    return planes[None]


def read(path: Path) -> Detector:
    optional("onnxruntime")
    file = path.read_bytes()
    try:
        runner = OnnxRunner(file)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise DataError(f"{path}: truncated, damaged or not a whole ONNX file ({str(error)[:300]})") from error
    text = runner.session.get_modelmeta().custom_metadata_map.get(header.KEY)
    contents = header.decode(path, file, text, "export", _Exported)
    runner.has_nms = contents.has_nms
    return runner.detector(contents.metadata)
