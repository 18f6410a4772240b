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
from varifocal.inference import header
from varifocal.inference.card import VOTER_IOU, VOTER_SCORE, Card
from varifocal.inference.detector import Detector, Found
from varifocal.inference.folding import folded
from varifocal.inference.loading import Model, load
from varifocal.inference.onnx_runner import OnnxRunner, optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Prepared, resized
from varifocal.models.network import Network

OPSET = 20
MIN_AGREEMENT = 0.95  # rounding can swap two boxes of equal score in NMS

# What comes before and after the network is shorter in ONNX's own syntax than traced from PyTorch.
_BEFORE = """
before (float[batch, 3, height, width] images) => (float[batch, 3, ?, ?] padded, float[4] limits)
<float[3, 1, 1] mean = {%(mean)s}, float[3, 1, 1] std = {%(std)s}, int64[1] multiple = {%(multiple)d},
 int64[6] no_pads = {0, 0, 0, 0, 0, 0}, int64[4] xyxy = {1, 0, 1, 0}>
{
    size = Shape <start = 2> (images)
    negated = Neg (size)
    missing = Mod (negated, multiple)
    pads = Concat <axis = 0> (no_pads, missing)
    centred = Sub (images, mean)
    scaled = Div (centred, std)
    padded = Pad (scaled, pads)
    whole_limits = Gather (size, xyxy)
    limits = Cast <to = 1> (whole_limits)
}"""
_AFTER = """
after (float[B, K, 4] any_boxes, float[B, K] ranks, float[B, K] any_scores, int64[B, K] any_labels)
    => (float[batch, count, 4] boxes, float[batch, count] scores, int64[batch, count] labels)
<float min_score = {%(min_score)r}, float[1] iou = {%(iou)r}, int64[1] limit = {%(limit)d}, float zero = {0},
 int64 none = {-1}, int64 first = {0}, int64 one = {1}, int64 classes = {%(classes)d},
 int64[1] front = {0}, int64[1] middle = {1}, int64[1] last = {2}, int64[2] outer = {0, 2},
 float voter_iou = {%(voter_iou)r}, float voter_score = {%(voter_score)r}, float tiny = {1e-30}>
{
    passes = Greater (ranks, min_score)
    any_passed = Where (passes, any_scores, zero)
    column_best = ReduceMax <keepdims = 0> (any_passed, front)
    overall_best = ReduceMax (column_best)
    above_zero = Greater (column_best, zero)
    best_place = ArgMax (column_best)
    is_some = GreaterOrEqual (overall_best, zero)
    in_use = ScatterElements (above_zero, best_place, is_some)  # never none, which NMS could not take
    passed = Compress <axis = 1> (any_passed, in_use)
    all_boxes = Compress <axis = 1> (any_boxes, in_use)
    all_labels = Compress <axis = 1> (any_labels, in_use)
    class_range = Range (first, classes, one)
    class_column = Unsqueeze (class_range, middle)
    label_row = Unsqueeze (all_labels, middle)
    score_row = Unsqueeze (passed, middle)
    is_own = Equal (label_row, class_column)
    by_class = Where (is_own, score_row, zero)
    selected = NonMaxSuppression (all_boxes, by_class, limit, iou, zero)
    survivors = Gather <axis = 1> (selected, outer)
    survivor_scores = GatherND (passed, survivors)
    shape = Shape (passed)
    zeros = ConstantOfShape (shape)
    kept = ScatterND (zeros, survivors, survivor_scores)
    candidates = Shape <start = 1> (passed)
    wanted = Min (candidates, limit)
    scores, order = TopK (kept, wanted)
    ordered_labels = GatherElements <axis = 1> (all_labels, order)
    real = Greater (scores, zero)
    labels = Where (real, ordered_labels, none)
    order_column = Unsqueeze (order, last)
    kept_boxes = GatherND <batch_dims = 1> (all_boxes, order_column)
    %(final_boxes)s
}"""
_VOTING = """
    kept_x1, kept_y1, kept_x2, kept_y2 = Split <axis = 2, num_outputs = 4> (kept_boxes)
    sides = Transpose <perm = [0, 2, 1]> (all_boxes)
    all_x1, all_y1, all_x2, all_y2 = Split <axis = 1, num_outputs = 4> (sides)
    left = Max (kept_x1, all_x1)  right = Min (kept_x2, all_x2)  span_x = Sub (right, left)  across = Relu (span_x)
    top = Max (kept_y1, all_y1)  bottom = Min (kept_y2, all_y2)  down = Sub (bottom, top)
    overlap = Mul (across, down)  # negative for some that do not meet, which then get no vote either
    kept_width = Sub (kept_x2, kept_x1)  kept_height = Sub (kept_y2, kept_y1)  kept_area = Mul (kept_width, kept_height)
    all_width = Sub (all_x2, all_x1)  all_height = Sub (all_y2, all_y1)  all_area = Mul (all_width, all_height)
    areas = Add (kept_area, all_area)  union = Sub (areas, overlap)  ious = Div (overlap, union)
    nearness = Sub (ious, voter_iou)  is_near = Greater (nearness, zero)
    score_column = Unsqueeze (scores, last)  bar = Mul (score_column, voter_score)
    lead = Sub (score_row, bar)  strength = Relu (lead)  product = Mul (nearness, strength)
    label_column = Unsqueeze (labels, last)  is_alike = Equal (label_column, label_row)  votes = And (is_near, is_alike)
    weights = Where (votes, product, zero)
    total = ReduceSum (weights, last)  divisor = Max (total, tiny)  sums = MatMul (weights, all_boxes)
    boxes = Div (sums, divisor)"""
_BETWEEN = ["any_boxes", "ranks", "any_scores", "any_labels"]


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
    _verify(replace(detector, card=unfloored), _assemble(traced, unfloored))
    contents = _assemble(traced, card)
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
                input_names=["padded", "limits"],
                output_names=_BETWEEN,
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


def _assemble(traced: Any, card: Card) -> bytes:
    onnx, suppression = optional("onnx"), card.suppression
    values = {
        "mean": ", ".join(map(str, card.preprocessing.mean)),
        "std": ", ".join(map(str, card.preprocessing.std)),
        "multiple": SIZE_MULTIPLE,
        "min_score": suppression.min_score,
        "iou": suppression.iou,
        "limit": suppression.max_detections,
        "classes": len(card.classes),
        "voter_iou": VOTER_IOU,
        "voter_score": VOTER_SCORE,
        "final_boxes": _VOTING if suppression.vote else "boxes = Identity (kept_boxes)",
    }
    opsets = {"ir_version": traced.ir_version, "opset_imports": traced.opset_import}
    before, after = (
        onnx.helper.make_model(onnx.parser.parse_graph(text % values), **opsets) for text in (_BEFORE, _AFTER)
    )
    joints = [(name, name) for name in ("padded", "limits")]
    whole = onnx.compose.merge_models(before, traced, joints, prefix2="network/")
    whole = onnx.compose.merge_models(whole, after, [(f"network/{name}", name) for name in _BETWEEN])
    onnx.helper.set_model_props(whole, {header.KEY: header.encode("export", {"card": card})})
    return whole.SerializeToString()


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
