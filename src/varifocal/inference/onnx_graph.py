"""What an exported file holds before and after the network, which is shorter in ONNX's own syntax than traced."""

from typing import Any

from varifocal.inference import header
from varifocal.inference.card import VOTER_IOU, VOTER_SCORE, Card
from varifocal.inference.onnx_runner import optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE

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
after (float[B, K, 4] any_boxes, float[B, K] any_scores, int64[B, K] any_labels)
    => (float[batch, count, 4] boxes, float[batch, count] scores, int64[batch, count] labels)
<float min_score = {%(min_score)r}, float[1] iou = {%(iou)r}, int64[1] max_detections = {%(limit)d}, float zero = {0},
 int64 none = {-1}, int64 first = {0}, int64 one = {1}, int64 classes = {%(classes)d},
 int64[1] front = {0}, int64[1] middle = {1}, int64[1] last = {2}, int64[2] outer = {0, 2},
 float voter_iou = {%(voter_iou)r}, float voter_score = {%(voter_score)r}, float tiny = {1e-30}>
{
    passes = Greater (any_scores, min_score)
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
    label_row = Unsqueeze (all_labels, middle)
    score_row = Unsqueeze (passed, middle)
    %(kept_scores)s
    candidates = Shape <start = 1> (passed)
    wanted = Min (candidates, max_detections)
    scores, order = TopK (kept, wanted)
    ordered_labels = GatherElements <axis = 1> (all_labels, order)
    real = Greater (scores, zero)
    labels = Where (real, ordered_labels, none)
    order_column = Unsqueeze (order, last)
    kept_boxes = GatherND <batch_dims = 1> (all_boxes, order_column)
    %(final_boxes)s
}"""
_NMS = """
    class_range = Range (first, classes, one)
    class_column = Unsqueeze (class_range, middle)
    is_own = Equal (label_row, class_column)
    by_class = Where (is_own, score_row, zero)
    selected = NonMaxSuppression (all_boxes, by_class, max_detections, iou, zero)
    survivors = Gather <axis = 1> (selected, outer)
    survivor_scores = GatherND (passed, survivors)
    shape = Shape (passed)
    zeros = ConstantOfShape (shape)
    kept = ScatterND (zeros, survivors, survivor_scores)"""
_VOTING = """
    kept_x1, kept_y1, kept_x2, kept_y2 = Split <axis = 2, num_outputs = 4> (kept_boxes)
    sides = Transpose <perm = [0, 2, 1]> (all_boxes)
    all_x1, all_y1, all_x2, all_y2 = Split <axis = 1, num_outputs = 4> (sides)
    left = Max (kept_x1, all_x1)
    right = Min (kept_x2, all_x2)
    span_x = Sub (right, left)
    across = Relu (span_x)
    top = Max (kept_y1, all_y1)
    bottom = Min (kept_y2, all_y2)
    down = Sub (bottom, top)
    overlap = Mul (across, down)  # negative for some that do not meet, which then get no vote either
    kept_width = Sub (kept_x2, kept_x1)
    kept_height = Sub (kept_y2, kept_y1)
    kept_area = Mul (kept_width, kept_height)
    all_width = Sub (all_x2, all_x1)
    all_height = Sub (all_y2, all_y1)
    all_area = Mul (all_width, all_height)
    areas = Add (kept_area, all_area)
    union = Sub (areas, overlap)
    ious = Div (overlap, union)
    nearness = Sub (ious, voter_iou)
    is_near = Greater (nearness, zero)
    score_column = Unsqueeze (scores, last)
    bar = Mul (score_column, voter_score)
    lead = Sub (score_row, bar)
    strength = Relu (lead)
    product = Mul (nearness, strength)
    label_column = Unsqueeze (labels, last)
    is_alike = Equal (label_column, label_row)
    votes = And (is_near, is_alike)
    weights = Where (votes, product, zero)
    total = ReduceSum (weights, last)
    divisor = Max (total, tiny)
    sums = MatMul (weights, all_boxes)
    boxes = Div (sums, divisor)"""
INPUTS = ["padded", "limits"]  # of the traced network
OUTPUTS = ["any_boxes", "any_scores", "any_labels"]


def assemble(traced: Any, card: Card) -> bytes:
    """Join the traced network to what comes before and after it."""
    onnx = optional("onnx")
    suppression = card.suppression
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
        "kept_scores": _NMS if suppression.method == "greedy" else "kept = Identity (passed)",
        "final_boxes": _VOTING if suppression.vote else "boxes = Identity (kept_boxes)",
    }
    opsets = {"ir_version": traced.ir_version, "opset_imports": traced.opset_import}
    before = onnx.helper.make_model(onnx.parser.parse_graph(_BEFORE % values), **opsets)
    after = onnx.helper.make_model(onnx.parser.parse_graph(_AFTER % values), **opsets)
    joints = [(name, name) for name in INPUTS]
    whole = onnx.compose.merge_models(before, traced, joints, prefix2="network/")
    whole = onnx.compose.merge_models(whole, after, [(f"network/{name}", name) for name in OUTPUTS])
    # An initializer that is also an input is a default, which a caller may replace.
    whole.graph.input.append(onnx.helper.make_tensor_value_info("min_score", onnx.TensorProto.FLOAT, []))
    whole.graph.input.append(onnx.helper.make_tensor_value_info("max_detections", onnx.TensorProto.INT64, [1]))
    onnx.helper.set_model_props(whole, {header.KEY: header.encode("export", {"card": card})})
    return header.with_checksum(whole.SerializeToString())
