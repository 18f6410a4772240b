"""One ONNX file, from pixels to final detections."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from varifocal import files
from varifocal.console import errors_only
from varifocal.inference import onnx_graph
from varifocal.inference.card import CANDIDATES_PER_OBJECT, Card, Suppression
from varifocal.inference.detector import Found
from varifocal.inference.folding import folded
from varifocal.inference.loading import Model, load
from varifocal.inference.model_file import check_finite
from varifocal.inference.onnx_runner import OnnxRunner, optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Prepared, resized
from varifocal.inference.torch_runner import TorchRunner, torch_runner_of
from varifocal.models.contract import DetectionModel

OPSET = 20
MIN_AGREEMENT = 0.95  # rounding can swap two boxes of equal score in NMS
SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 0.1  # pixels


class _Candidates(nn.Module):
    """The network's `detect`, clipped to the image."""

    def __init__(self, network: DetectionModel, settings: Suppression) -> None:
        super().__init__()
        self.network = network
        self.settings = settings

    def forward(self, padded: Tensor, limits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.network.detect(padded, 0.0, self.settings.per_level)  # the graph applies the floor later
        boxes = found.boxes.clamp(min=0).minimum(limits)
        scores = found.scores
        if self.settings.drop_empty:
            scores = scores * ((boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1]))
        return boxes, scores, found.labels


def export(model: Model, *, out: str | os.PathLike[str]) -> None:
    """Write an ONNX file, after checking that it finds what PyTorch finds."""
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"{out}: the name must end in .onnx")
    files.check_replaceable([out], "export")
    for package in "onnxruntime", "onnx", "onnxscript":
        optional(package)
    detector = load(model, device="cpu")
    network = torch_runner_of(detector).network
    card = detector.card
    if card.suppression.method not in ("greedy", "none"):
        raise ValueError(f"this model uses {card.suppression.method} NMS, for which ONNX has no standard operator")
    check_finite(network)

    network = folded(network).to("cpu", torch.float32)
    contents = onnx_graph.assemble(_trace(network, card), card)
    _verify(network, card, contents)
    files.save({out: contents}, "export")


def _trace(network: DetectionModel, card: Card) -> Any:
    example = torch.zeros(2, 3, 12 * SIZE_MULTIPLE, 20 * SIZE_MULTIPLE), torch.ones(4)
    free = torch.export.Dim.DYNAMIC
    onnx_ops = getattr(optional("onnxscript"), f"opset{OPSET}")
    # The exporter's own translation takes the divisor for a constant, and ours depend on the image's size.
    translations: Any = {torch.ops.aten.remainder.Scalar: lambda self, other: onnx_ops.Mod(self, other)}
    try:
        with warnings.catch_warnings(action="ignore"), errors_only(), torch.no_grad():
            program: Any = torch.onnx.export(
                _Candidates(network, card.suppression).eval(),
                example,
                input_names=onnx_graph.INPUTS,
                output_names=onnx_graph.OUTPUTS,
                dynamic_shapes=({0: free, 2: free, 3: free}, None),
                opset_version=OPSET,
                custom_translation_table=translations,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise ValueError(f"PyTorch cannot export this network: {cause}") from error
    traced = program.model_proto
    for part in traced.graph, *traced.graph.node, *traced.graph.value_info:
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return traced


def _verify(network: DetectionModel, card: Card, contents: bytes) -> None:
    torch_runner = TorchRunner(network, is_shared=True)
    onnx_runner = OnnxRunner(contents)
    # The graph cannot look again at a crowded image, so neither may PyTorch.
    limit = min(card.suppression.max_detections, card.suppression.per_level // CANDIDATES_PER_OBJECT)
    rng = np.random.default_rng(0)
    side = min(max(card.preprocessing.long_side, 96), 512)
    for count, size in (2, (side, side * 5 // 8 + 3)), (1, (side // 2 + 1, side - 5)):
        batch = [Prepared(resized(rng.integers(0, 256, (12, 12, 3), np.uint8), size), size) for _ in range(count)]
        for min_score in 0.0, card.suppression.min_score:  # with no floor, any image has detections to compare
            settings = replace(card.suppression, min_score=min_score, max_detections=limit)
            trial = replace(card, suppression=settings)
            for ours, theirs in zip(torch_runner(batch, trial, 0), onnx_runner(batch, trial, 0)):
                agreement = min(_agreement(ours, theirs, settings), _agreement(theirs, ours, settings))
                if agreement < MIN_AGREEMENT:
                    raise ValueError(
                        f"nothing was written: on a {size[0]}x{size[1]} image, only {agreement:.0%} of the "
                        "ONNX model's detections were PyTorch's"
                    )


def _agreement(found: Found, other: Found, settings: Suppression) -> float:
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
