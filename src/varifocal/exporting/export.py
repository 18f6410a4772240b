"""`export`: one ONNX file from pixels to detections, and a JSON file that says how to use it."""

import json
import numbers
import os
from pathlib import Path
from typing import Any

import msgspec
import torch

from varifocal import files
from varifocal.exporting.graph import assemble
from varifocal.exporting.half import in_half_precision
from varifocal.exporting.tracing import trace
from varifocal.exporting.verification import check_fits_half, verify
from varifocal.inference import header
from varifocal.inference.folding import folded
from varifocal.inference.loading import Model, is_onnx, load
from varifocal.inference.metadata import MAX_SIZE, ModelMetadata
from varifocal.inference.model_file import check_finite
from varifocal.inference.onnx_runner import OnnxRunner, optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Size
from varifocal.inference.torch_runner import torch_runner_of
from varifocal.records import DataPaths


def export(
    model: Model,
    *,
    out: str | os.PathLike[str],
    size: Size | None = None,
    nms: bool = True,
    half: bool = False,
    int8: DataPaths | None = None,
    format: str | None = None,
) -> dict[str, Any]:
    """Write `FILE.onnx` and `FILE.json`, after checking that the graph finds what PyTorch finds.

    Args:
        size: The width and height of the one image that the graph takes. By default it takes any batch and size.
        nms: Without it, the graph gives all its candidates.
        half: Hold and run the convolutions in float16.
        int8: Quantise them, with this data set to calibrate on and to measure the loss of AP.
        format: The format of that data set's labels.

    Returns:
        What the JSON file holds.
    """
    out = Path(out)
    if not is_onnx(out):
        raise ValueError(f"{out}: the name must end in .onnx")
    if half and int8 is not None:
        raise ValueError("choose half or int8, not both")
    if size is not None:
        size = _checked_size(size)
    json_path = out.with_suffix(".json")
    files.check_replaceable([out, json_path], "export")
    for package in "onnxruntime", "onnx":
        optional(package)
    detector = load(model, device="cpu")
    network = torch_runner_of(detector).network
    metadata = detector.metadata
    if metadata.postprocess.method == "iou-guided":
        raise ValueError("this model uses IoU-guided NMS, for which ONNX has no standard operator")
    check_finite(network)
    samples = None
    if int8 is not None:
        from varifocal.exporting import quantizing  # scoring is slow to import

        samples = quantizing.read_samples(int8, format, metadata, size)

    network = folded(network).to("cpu", torch.float32)
    graph = assemble(trace(network, metadata.postprocess.per_level, size), metadata, size, nms=nms)
    verify(network, metadata, OnnxRunner(graph.SerializeToString(), has_nms=nms))

    description = _describe(metadata, size, nms=nms)
    if half:
        check_fits_half(graph, metadata, size)
        graph = in_half_precision(graph)
        description["precision"] = "float16"
    if samples is not None:
        graph, figures = quantizing.quantize(graph, metadata, samples, has_nms=nms)
        description |= {"precision": "int8", "int8": figures}

    text = header.encode("export", {"card": metadata, "has_nms": nms})
    optional("onnx").helper.set_model_props(graph, {header.KEY: text})
    contents = header.with_checksum(graph.SerializeToString())
    files.save({out: contents, json_path: json.dumps(description, indent=2).encode() + b"\n"}, "export")
    return description


def _checked_size(size: Any) -> Size:
    match size:
        case [numbers.Integral() as width, numbers.Integral() as height]:
            size = int(width), int(height)
        case _:
            raise TypeError(f"size must be a width and a height, such as (640, 480), not {size!r}")
    if min(size) < SIZE_MULTIPLE or max(size) > MAX_SIZE:
        raise ValueError(f"each side must be from {SIZE_MULTIPLE} to {MAX_SIZE}, not {size[0]}x{size[1]}")
    return size


def _describe(metadata: ModelMetadata, size: Size | None, *, nms: bool) -> dict[str, Any]:
    """For programs without this package. Normalisation is in the graph, so it is left out, lest it be done twice."""
    return {
        "classes": metadata.classes,
        "category_ids": metadata.category_ids,
        "thresholds": metadata.thresholds().tolist(),
        "preprocessing": {
            "size": size and list(size),
            "long_side": metadata.preprocessing.long_side,
            "short_side": metadata.preprocessing.short_side,
            "stretch": metadata.preprocessing.stretch,
            "channels": "RGB",
            "range": [0, 255],
            "pad_color": list(metadata.preprocessing.mean),
            "levels": msgspec.to_builtins(metadata.preprocessing.levels),
        },
        "nms": {
            "in_graph": nms,
            "method": metadata.postprocess.method,
            "iou": metadata.postprocess.iou,
            "min_score": metadata.postprocess.min_score,
            "max_detections": metadata.postprocess.max_detections,
            "vote": metadata.postprocess.vote,
        },
        "precision": "float32",
    }
