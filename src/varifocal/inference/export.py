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
from varifocal.inference.card import Card
from varifocal.inference.detector import Detector, Found
from varifocal.inference.folding import folded
from varifocal.inference.loading import Model, load
from varifocal.inference.onnx_runner import OnnxRunner, optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Prepared, resized
from varifocal.models.network import Network

OPSET = 20
MIN_AGREEMENT = 0.95  # rounding can swap two boxes of equal score in NMS


class _Candidates(nn.Module):
    """The head's `decode`, with as many candidates from every image."""

    def __init__(self, network: Network, card: Card) -> None:
        super().__init__()
        self.network, self.settings = network, card.suppression

    def forward(self, padded: Tensor, limits: Tensor) -> tuple[Tensor, ...]:
        raw, head = self.network(padded), self.network.head
        logits = head.ranking(raw)
        batch, locations, classes = logits.shape
        values, indices, start = [], [], 0
        for size in raw.level_sizes:
            level = logits.narrow(1, start, size).flatten(1)
            best = level.topk(torch.sym_min(size * classes, self.settings.per_level), sorted=False)
            values.append(best.values)
            indices.append(best.indices + start * classes)
            start = start + size
        ranks, chosen = torch.cat(values, 1).sigmoid(), torch.cat(indices, 1)
        places = (chosen.div(classes, rounding_mode="trunc") + torch.arange(batch)[:, None] * locations).flatten()
        boxes = head.boxes(raw, places).clamp(min=0).minimum(limits).view(batch, -1, 4)
        scores = head.rescore(raw, places, ranks.flatten()).view_as(ranks)
        if self.settings.drop_empty:
            scores = scores * ((boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1]))
        return boxes, ranks, scores, chosen % classes


def export(model: Model, *, out: str | os.PathLike[str]) -> None:
    """Write an ONNX file, after checking that it finds what PyTorch finds."""
    detector, out = load(model, device="cpu"), Path(out)
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"{out}: the name must end in .onnx")
    network, card = detector.network, detector.card
    if card.suppression.method != "greedy":
        raise ValueError(
            f"{network.architecture.model} uses {card.suppression.method} NMS, for which ONNX has no standard operator"
        )
    for package in "onnx", "onnxscript", "onnxruntime":
        optional(package)
    traced = _trace(network, card)
    # With no floor on the score, there are detections to compare on any image.
    unfloored = replace(card, suppression=replace(card.suppression, min_score=0.0))
    _verify(replace(detector, card=unfloored), onnx_graph.assemble(traced, unfloored))
    contents = onnx_graph.assemble(traced, card)
    _verify(detector, contents)
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write(out, contents)


def _trace(network: Network, card: Card) -> Any:
    example = torch.zeros(2, 3, 12 * SIZE_MULTIPLE, 20 * SIZE_MULTIPLE), torch.ones(4)
    free, onnx_ops = torch.export.Dim.DYNAMIC, getattr(optional("onnxscript"), f"opset{OPSET}")
    # The exporter's own translation takes the divisor for a constant, and ours depend on the image's size.
    translations: Any = {torch.ops.aten.remainder.Scalar: lambda self, other: onnx_ops.Mod(self, other)}
    try:
        with warnings.catch_warnings(action="ignore"), errors_only(), torch.no_grad():
            program: Any = torch.onnx.export(
                _Candidates(folded(network).cpu(), card).eval(),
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
        raise ValueError(f"PyTorch cannot export a model on {network.architecture.backbone}: {cause}") from error
    traced = program.model_proto
    for part in traced.graph, *traced.graph.node, *traced.graph.value_info:
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return traced


def _verify(detector: Detector, contents: bytes) -> None:
    runner, rng = OnnxRunner(contents), np.random.default_rng(0)
    side = min(max(detector.card.preprocessing.long_side, 96), 512)
    for count, size in (2, (side, side * 5 // 8 + 3)), (1, (side // 2 + 1, side - 5)):
        batch = [Prepared(resized(rng.integers(0, 256, (12, 12, 3), np.uint8), size), size) for _ in range(count)]
        for ours, theirs in zip(detector.runner(batch, detector.card, 0), runner(batch, detector.card, 0)):
            agreement = min(_agreement(ours, theirs, detector.card), _agreement(theirs, ours, detector.card))
            if agreement < MIN_AGREEMENT:
                raise ValueError(
                    f"nothing was written: on a {size[0]}x{size[1]} image, only {agreement:.0%} of the "
                    "ONNX model's detections were PyTorch's"
                )


def _agreement(found: Found, other: Found, card: Card) -> float:
    """The share of `found` that `other` has too, leaving out those on the verge of being cut off."""
    (boxes, scores, labels), settings = found, card.suppression
    floor = scores.min() if len(scores) == settings.max_detections else settings.min_score
    same = (labels[:, None] == other[2]) & (abs(scores[:, None] - other[1]) < 1e-3)
    same &= abs(boxes[:, None] - other[0]).max(-1, initial=0) < 0.1
    clear = abs(scores - floor) > 1e-4 * floor
    return float(same.any(1)[clear].mean()) if clear.any() else 1.0
