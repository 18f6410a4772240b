"""Choosing the ranges and the layers for int8, by what they do to the user's own data."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.console import say
from varifocal.data import load_dataset
from varifocal.evaluation.evaluate import score_detector
from varifocal.evaluation.selection import select_images
from varifocal.exporting.int8 import Encoding, in_int8, quantized_tensors
from varifocal.exporting.layers import convolutions, inner_convolutions, watch
from varifocal.inference.metadata import ModelMetadata
from varifocal.inference.onnx_runner import OnnxRunner, graph_input
from varifocal.inference.preprocessing import Size, prepare
from varifocal.records import DataError, DataPaths, Split

CALIBRATION_IMAGES = 64
SAMPLED_VALUES = 2**18  # of each feature map
SENSITIVITY_IMAGES = 4
SCORED_IMAGES = 500
MAX_AP_LOSS = 0.01
FLOAT_SHARES = 0.05, 0.1, 0.2, 0.4  # of the layers, the most sensitive first; tried in turn


class Samples(NamedTuple):
    calibration: list[ndarray]  # inputs of the graph
    validation: Split
    classes: list[str]


def read_samples(data: DataPaths, format: str | None, metadata: ModelMetadata, size: Size | None) -> Samples:
    dataset = load_dataset(data, format=format, with_test=False)
    if not dataset.has_pictures:
        raise dataset.error("int8 needs the images")
    _, validation, train = select_images(dataset, None, metadata)
    inputs = []
    for path in (train or validation).sample(CALIBRATION_IMAGES).paths:
        try:
            inputs.append(graph_input(prepare(path, metadata.preprocessing, within=size), metadata.preprocessing, size))
        except DataError as error:
            say(f"skipped {error}")
    if not inputs:
        raise DataError(f"{dataset.root}: none of the images to calibrate on can be read")
    return Samples(inputs, validation.sample(SCORED_IMAGES), dataset.classes)


def quantize(model: Any, metadata: ModelMetadata, samples: Samples, *, has_nms: bool) -> tuple[Any, dict[str, Any]]:
    """The graph with as many layers in int8 as its AP allows, and its figures."""

    def average_precision(graph: Any) -> float:
        detector = OnnxRunner(graph.SerializeToString(), has_nms=has_nms).detector(metadata)
        return score_detector(detector, samples.classes, samples.validation, "val").figures["AP"]

    if not inner_convolutions(model.graph):
        raise ValueError("this network has no convolutions to run in int8")
    full_ap = average_precision(model)
    if full_ap <= MAX_AP_LOSS:
        raise ValueError(
            f"nothing was written: the model's AP on this data is {100 * full_ap:.1f}, too low to show what int8 "
            "loses; give labelled images of the kind that it was trained on"
        )
    best_ap = 0.0
    for quantized, num_layers in _attempts(model, samples.calibration):
        ap = average_precision(quantized)
        if full_ap - ap <= MAX_AP_LOSS:
            return quantized, {
                "AP": ap,
                "float32_AP": full_ap,
                "images": len(samples.validation),
                "int8_layers": num_layers,
                "float_layers": len(convolutions(model.graph)) - num_layers,
            }
        say(f"with {num_layers} layers in int8, AP falls from {100 * full_ap:.1f} to {100 * ap:.1f}")
        best_ap = max(best_ap, ap)
    raise ValueError(
        f"nothing was written: int8 lowers AP from {100 * full_ap:.1f} to {100 * best_ap:.1f}, even with the most "
        "sensitive layers in float32"
    )


def _attempts(model: Any, images: list[ndarray]) -> Iterator[tuple[Any, int]]:
    """Graphs with ever fewer layers in int8, and the number of those."""
    layers = inner_convolutions(model.graph)
    encodings = _calibrate(model, quantized_tensors(model.graph, layers), images)
    yield in_int8(model, layers, encodings), len(layers)

    errors = _errors(model, layers, encodings, images[:SENSITIVITY_IMAGES])
    by_error = [layers[index] for index in np.argsort(errors)]
    for count in dict.fromkeys(int((1 - share) * len(layers)) for share in FLOAT_SHARES):
        if count:
            yield in_int8(model, by_error[:count], encodings), count


def _calibrate(model: Any, names: list[str], images: list[ndarray]) -> dict[str, Encoding]:
    rng = np.random.default_rng(0)
    values = defaultdict(list)
    channel_means = defaultdict(list)
    for tensors in watch(model, names, images):
        for name, tensor in zip(names, tensors):
            values[name].append(rng.choice(tensor.ravel(), SAMPLED_VALUES // len(images)))
            channel_means[name].append(tensor.mean((0, 2, 3)))
    return {name: Encoding.fit(np.concatenate(values[name]), np.mean(channel_means[name], 0)) for name in names}


def _errors(model: Any, layers: list[Any], encodings: dict[str, Encoding], images: list[ndarray]) -> list[float]:
    """For each layer, how much it alone in int8 changes what the last convolutions give."""
    inner = {layer.output[0] for layer in layers}
    last = [layer.output[0] for layer in convolutions(model.graph) if layer.output[0] not in inner]
    expected = [each for tensors in watch(model, last, images) for each in tensors]
    errors = []
    for layer in layers:
        found = [each for tensors in watch(in_int8(model, [layer], encodings), last, images) for each in tensors]
        errors.append(sum(map(_relative_error, found, expected, strict=True)))
    return errors


def _relative_error(found: ndarray, expected: ndarray) -> float:
    return float(np.square(found - expected).mean() / (expected.var() + 1e-12))
