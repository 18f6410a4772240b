"""Checking that a graph finds what PyTorch finds, on the CPU."""

from collections.abc import Iterator
from copy import replace
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.exporting.layers import constants_of, convolutions, watch, with_joints
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig
from varifocal.inference.numpy_nms import suppress
from varifocal.inference.onnx_runner import OnnxRunner, graph_input
from varifocal.inference.pipeline import Found
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Prepared, Size, resized
from varifocal.inference.torch_runner import TorchRunner, per_image
from varifocal.models.contract import DetectionModel

MIN_AGREEMENT = 0.95  # rounding can swap two boxes of equal score in NMS
MIN_FLAT_AGREEMENT = 0.5
FLAT_SPREAD = 0.05  # of the best score
SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 0.1  # pixels
MAX_HALF = 65504 / 4  # float16 ends at 65,504, and other images may give larger features


def verify(network: DetectionModel, metadata: ModelMetadata, graph: OnnxRunner) -> None:
    torch_runner = TorchRunner(network, is_shared=True)
    for image in _probes(metadata, graph.input_size):
        predictions = torch_runner.detect(torch_runner.images([image], metadata), 0.0, metadata.postprocess.per_level)
        for min_score in 0.0, metadata.postprocess.min_score:  # with no floor, any image has detections to compare
            settings = replace(metadata.postprocess, min_score=min_score)
            (candidates,) = per_image(predictions, [image], settings, min_score)
            expected = suppress((candidates.boxes, candidates.scores, candidates.labels), settings)
            (found,) = graph([image], replace(metadata, postprocess=settings), 0)
            agreement = min(_agreement(expected, found, settings), _agreement(found, expected, settings))
            if agreement < _least_agreement(candidates.scores):
                width, height = image.resized
                raise ValueError(
                    f"nothing was written: on a {width}x{height} image, only {agreement:.0%} of the "
                    "ONNX model's detections were PyTorch's"
                )


def _least_agreement(scores: ndarray) -> float:
    """A barely trained network gives nearly one score everywhere, so rounding chooses many of its detections."""
    if len(scores) > 1 and np.ptp(scores) < FLAT_SPREAD * scores.max():
        return MIN_FLAT_AGREEMENT
    return MIN_AGREEMENT


def check_fits_half(model: Any, metadata: ModelMetadata, size: Size | None) -> None:
    """Running the half-precision graph would not show an overflow: on a CPU, ONNX Runtime computes it in float32."""
    layers = convolutions(model.graph)
    constants = constants_of(model.graph)
    weights = [constants[name] for layer in layers for name in layer.input[1:]]
    names = [node.output[0] for node in with_joints(model.graph, layers)]
    if not names:
        raise ValueError("this network has no convolutions to run in half precision")
    images = [graph_input(image, metadata.preprocessing, size) for image in _probes(metadata, size)]
    for features in watch(model, names, images):
        largest = max(abs(tensor).max() for tensor in [*weights, *features])
        if largest > MAX_HALF:
            raise ValueError(f"nothing was written: this network has values of {largest:.0f}, too large for float16")


def _probes(metadata: ModelMetadata, input_size: Size | None) -> Iterator[Prepared]:
    """Smooth noise, in sizes that need padding."""
    if input_size is None:
        side = min(max(metadata.preprocessing.long_side, 96), 512)
        sizes = [(side, side * 5 // 8 + 3), (side // 2 + 1, side - 5)]
    else:
        # No smaller than PyTorch would pad to the same size.
        width, height = (side - min(5, (side - 1) % SIZE_MULTIPLE) for side in input_size)
        sizes = [(width, height)]
    rng = np.random.default_rng(0)
    for size in sizes:
        yield Prepared(resized(rng.integers(0, 256, (12, 12, 3), np.uint8), size), size)


def _agreement(found: Found, other: Found, settings: PostprocessConfig) -> float:
    """The share of `found` that `other` has too, leaving out those on the verge of being cut off."""
    boxes, scores, labels = found
    other_boxes, other_scores, other_labels = other
    same = labels[:, None] == other_labels
    same &= abs(scores[:, None] - other_scores) < SCORE_TOLERANCE
    same &= abs(boxes[:, None] - other_boxes).max(-1, initial=0) < BOX_TOLERANCE

    cutoff = scores.min() if len(scores) == settings.max_detections else settings.min_score
    clear = abs(scores - cutoff) > 1e-4 * cutoff
    if not clear.any():
        return 1.0
    return float(same.any(1)[clear].mean())
