"""What an exported file holds before and after the network, which is shorter in ONNX's own syntax than traced.

B is the batch, C the classes, K the candidates and N the detections.
"""

from typing import Any

import numpy as np

from varifocal.exporting import tracing
from varifocal.exporting.layers import names_read
from varifocal.inference.metadata import VOTER_IOU, VOTER_SCORE, ModelMetadata
from varifocal.inference.numpy_nms import SOFT_NMS_SIGMA
from varifocal.inference.onnx_runner import optional
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Size

NETWORK = "network/"  # starts the name of all that was traced

_CONSTANTS = {
    "zero": np.array(0, np.float32),
    "tiny": np.array(1e-20, np.float32),
    "voter_iou": np.array(VOTER_IOU, np.float32),
    "voter_score": np.array(VOTER_SCORE, np.float32),
    "negated_sigma": np.array(-SOFT_NMS_SIGMA, np.float32),
    "go": np.array(True),
    "none": np.array(-1),
    "one": np.array([1]),
    "multiple": np.array([SIZE_MULTIPLE]),
    "no_pads": np.zeros(6, np.int64),
    "front": np.array([0]),
    "middle": np.array([1]),
    "last": np.array([2]),
    "outer": np.array([0, 2]),
    "swap": np.array([1, 0]),
    "xyxy": np.array([[[0], [1], [0], [1]]]),
    "halves": np.array([2, 2]),
    "quarters": np.array([1, 1, 1, 1]),
}

_MEASURE = """
    height_and_width = Shape <start = 2> (images)
    negated = Neg (height_and_width)
    missing = Mod (negated, multiple)
    pads = Concat <axis = 0> (no_pads, missing)
    width_and_height = Gather (height_and_width, swap)
    image_size = Cast <to = 1> (width_and_height)"""

_CLIP = """
    limits = Gather (image_size, xyxy)
    raw_sides = Transpose <perm = [0, 2, 1]> (raw_boxes)
    positive_sides = Relu (raw_sides)
    clipped_sides = Min (positive_sides, limits)
    passes = Greater (raw_scores, min_score)
    passed = Where (passes, raw_scores, zero)"""

_DROP_EMPTY = """
    near_corners, far_corners = Split <axis = 1> (clipped_sides, halves)
    extents = Sub (far_corners, near_corners)
    least_extent = ReduceMin <keepdims = 0> (extents, middle)
    has_area = Greater (least_extent, zero)
    valid_scores = Where (has_area, passed, zero)"""

# A graph for any size can leave out the candidates that pass in no image. One stays, as NMS cannot take none.
_PASSING_CANDIDATES = """
    column_best = ReduceMax <keepdims = 0> (valid_scores, front)
    overall_best = ReduceMax (column_best)
    above_zero = Greater (column_best, zero)
    best_place = ArgMax (column_best)
    is_some = GreaterOrEqual (overall_best, zero)
    in_use = ScatterElements (above_zero, best_place, is_some)
    all_scores = Compress <axis = 1> (valid_scores, in_use)
    all_labels = Compress <axis = 1> (raw_labels, in_use)
    clipped_boxes = Transpose <perm = [0, 2, 1]> (clipped_sides)
    all_boxes = Compress <axis = 1> (clipped_boxes, in_use)
    all_sides = Transpose <perm = [0, 2, 1]> (all_boxes)"""

_ALL_CANDIDATES = """
    all_scores = Identity (valid_scores)
    all_labels = Identity (raw_labels)
    all_sides = Identity (clipped_sides)
    all_boxes = Transpose <perm = [0, 2, 1]> (clipped_sides)"""

# [B, C, K]: each candidate's score in the row of its class, and zeros elsewhere.
_BY_CLASS = """
    label_row = Unsqueeze (all_labels, middle)
    score_row = Unsqueeze (all_scores, middle)
    is_own = Equal (label_row, class_column)
    own = Cast <to = 1> (is_own)
    by_class = Mul (own, score_row)"""

_MEASURE_CANDIDATES = """
    all_x1, all_y1, all_x2, all_y2 = Split <axis = 1> (all_sides, quarters)
    all_width = Sub (all_x2, all_x1)
    all_height = Sub (all_y2, all_y1)
    all_area = Mul (all_width, all_height)"""

# [B, N, K]: the boxes `{0}_boxes` against all candidates. It is negative for some that do not meet.
_IOUS = """
    {0}_x1, {0}_y1, {0}_x2, {0}_y2 = Split <axis = 2> ({0}_boxes, quarters)
    {0}_left = Max ({0}_x1, all_x1)
    {0}_right = Min ({0}_x2, all_x2)
    {0}_span = Sub ({0}_right, {0}_left)
    {0}_across = Relu ({0}_span)
    {0}_top = Max ({0}_y1, all_y1)
    {0}_bottom = Min ({0}_y2, all_y2)
    {0}_down = Sub ({0}_bottom, {0}_top)
    {0}_overlap = Mul ({0}_across, {0}_down)
    {0}_width = Sub ({0}_x2, {0}_x1)
    {0}_height = Sub ({0}_y2, {0}_y1)
    {0}_area = Mul ({0}_width, {0}_height)
    {0}_some_area = Max ({0}_area, tiny)
    {0}_areas = Add ({0}_some_area, all_area)
    {0}_union = Sub ({0}_areas, {0}_overlap)
    {0}_ious = Div ({0}_overlap, {0}_union)"""

# Each turn emits each image's best waiting candidate, and lowers the scores of those like it.
_SOFT_NMS = f"""
    zeros = Sub (all_scores, all_scores)
    never_emitted, kept_scores = Loop (num_rows, go, all_scores, zeros) <
        body = soft_nms (int64 turn, bool going, float[?, ?] waiting, float[?, ?] emitted)
            => (bool goes_on, float[?, ?] still_waiting, float[?, ?] now_emitted) {{
        best_score, best = TopK (waiting, one)
        earlier_score = GatherElements <axis = 1> (emitted, best)
        final_score = Max (best_score, earlier_score)  # an image with none waiting must not lose one
        now_emitted = ScatterElements <axis = 1> (emitted, best, final_score)
        best_column = Unsqueeze (best, last)
        best_boxes = GatherND <batch_dims = 1> (all_boxes, best_column)
        {_IOUS.format("best")}
        signed_ious = Squeeze (best_ious, middle)
        ious = Relu (signed_ious)
        best_label = GatherElements <axis = 1> (all_labels, best)
        is_rival = Equal (all_labels, best_label)
        rival_ious = Where (is_rival, ious, zero)
        squares = Mul (rival_ious, rival_ious)
        exponents = Div (squares, negated_sigma)
        decay = Exp (exponents)
        lowered = Mul (waiting, decay)
        no_score = Sub (best_score, best_score)
        others = ScatterElements <axis = 1> (lowered, best, no_score)
        stays = GreaterOrEqual (others, min_score)
        still_waiting = Where (stays, others, zero)
        highest = ReduceMax <keepdims = 0> (still_waiting)
        goes_on = Greater (highest, zero)
    }}>"""

_GREEDY_NMS = """
    selected = NonMaxSuppression (all_boxes, by_class, max_detections, iou, zero)
    survivors = Gather <axis = 1> (selected, outer)
    survivor_scores = GatherND (all_scores, survivors)
    zeros = Sub (all_scores, all_scores)
    kept_scores = ScatterND (zeros, survivors, survivor_scores)"""

# Voting takes time for each row, so there are no more rows than survivors.
_COUNT_SURVIVORS = """
    num_selected = Shape <end = 1> (selected)
    num_useful = Max (num_selected, one)
    num_candidates = Shape <start = 1> (all_scores)
    num_rows = Min (num_useful, num_candidates, max_detections)"""

_COUNT_CANDIDATES = """
    num_candidates = Shape <start = 1> (all_scores)
    num_rows = Min (num_candidates, max_detections)"""

_ORDER = """
    scores, order = TopK (kept_scores, num_rows)
    kept_labels = GatherElements <axis = 1> (all_labels, order)
    is_used = Greater (scores, zero)
    labels = Where (is_used, kept_labels, none)
    order_column = Unsqueeze (order, last)
    kept_boxes = GatherND <batch_dims = 1> (all_boxes, order_column)"""

# On [B, N, K], in floats alone: masks are several times slower. The mean is no MatMul, because OpenVINO may run
# all that comes before a graph's last MatMul in bfloat16, which holds a coordinate only to a few pixels.
_VOTE = """
    excess = Sub (kept_ious, voter_iou)
    nearness = Relu (excess)
    label_column = Unsqueeze (kept_labels, last)
    alike_scores = GatherND <batch_dims = 1> (by_class, label_column)
    first_scores = GatherElements <axis = 1> (all_scores, order)  # before Soft-NMS lowered them
    score_column = Unsqueeze (first_scores, last)
    bar = Mul (score_column, voter_score)
    lead = Sub (alike_scores, bar)
    strength = Relu (lead)
    weights = Mul (nearness, strength)
    total = ReduceSum (weights, last)
    divisor = Max (total, tiny)
    x1_votes = Mul (weights, all_x1)
    x1_sum = ReduceSum (x1_votes, last)
    y1_votes = Mul (weights, all_y1)
    y1_sum = ReduceSum (y1_votes, last)
    x2_votes = Mul (weights, all_x2)
    x2_sum = ReduceSum (x2_votes, last)
    y2_votes = Mul (weights, all_y2)
    y2_sum = ReduceSum (y2_votes, last)
    sums = Concat <axis = 2> (x1_sum, y1_sum, x2_sum, y2_sum)
    boxes = Div (sums, divisor)"""


def assemble(traced: Any, metadata: ModelMetadata, size: Size | None, *, nms: bool) -> Any:
    """Join the traced network to what comes before and after it."""
    onnx = optional("onnx")
    network = onnx.compose.add_prefix_graph(traced.graph, NETWORK)
    is_scaled = _fold_scale(network, metadata.preprocessing.std)
    before = _parse(_before(size, is_scaled=is_scaled), {tracing.INPUT: NETWORK + tracing.INPUT})
    after = _parse(_after(metadata, size, nms=nms), {name: NETWORK + name for name in tracing.OUTPUTS})
    nodes = [*before, *network.node, *after]

    values = _CONSTANTS | _settings(metadata, size)
    rows = None
    if size is not None:
        rows = network.output[1].type.tensor_type.shape.dim[1].dim_value
        if nms:
            rows = min(rows, metadata.postprocess.max_detections)
        values["num_rows"] = np.array([rows])
    read = names_read(nodes)
    initializers = [onnx.numpy_helper.from_array(value, name) for name, value in values.items() if name in read]

    graph = onnx.parser.parse_graph(_signature(size, rows, nms=nms))
    graph.node.extend(nodes)
    graph.initializer.extend([*network.initializer, *initializers])
    graph.value_info.extend(network.value_info)
    return onnx.helper.make_model(
        graph, ir_version=traced.ir_version, opset_imports=traced.opset_import, producer_name="varifocal"
    )


def _signature(size: Size | None, rows: int | None, *, nms: bool) -> str:
    """Each input after the first is also an initializer: a default, which a caller may replace."""
    if size is None:
        inputs = "float[batch, 3, height, width] images, float min_score"
        if nms:
            inputs += ", int64[1] max_detections"
        shape = "batch, count"
    else:
        inputs = f"float[1, 3, {size[1]}, {size[0]}] images, float min_score, float[2] image_size"
        shape = f"1, {rows}"
    return f"detector ({inputs}) => (float[{shape}, 4] boxes, float[{shape}] scores, int64[{shape}] labels) {{}}"


def _before(size: Size | None, *, is_scaled: bool) -> list[str]:
    steps = []
    if size is None:
        steps.append(_MEASURE)
    steps.append("centred = Sub (images, mean)")
    if is_scaled:
        steps.append("normalised = Identity (centred)")
    else:
        steps.append("normalised = Div (centred, std)")
    if size is None or any(side % SIZE_MULTIPLE for side in size):
        steps.append("padded = Pad (normalised, pads)")
    else:
        steps.append("padded = Identity (normalised)")
    return steps


def _after(metadata: ModelMetadata, size: Size | None, *, nms: bool) -> list[str]:
    method = metadata.postprocess.method if nms else "none"
    votes = nms and metadata.postprocess.vote
    steps = [_CLIP]
    steps.append(_DROP_EMPTY if metadata.postprocess.drop_empty else "valid_scores = Identity (passed)")
    steps.append(_PASSING_CANDIDATES if size is None and nms else _ALL_CANDIDATES)
    if method == "greedy" or votes:
        steps.append(_BY_CLASS)
    if method == "soft" or votes:
        steps.append(_MEASURE_CANDIDATES)

    if method == "greedy":
        steps.append(_GREEDY_NMS)
    if size is None:
        steps.append(_counting_rows(method, nms=nms))
    if method == "soft":
        steps.append(_SOFT_NMS)
    if method == "none":
        steps.append("kept_scores = Identity (all_scores)")

    steps.append(_ORDER)
    if votes:
        return [*steps, _IOUS.format("kept"), _VOTE]
    return [*steps, "boxes = Identity (kept_boxes)"]


def _counting_rows(method: str, *, nms: bool) -> str:
    if method == "greedy":
        return _COUNT_SURVIVORS
    if nms:
        return _COUNT_CANDIDATES
    return "num_rows = Shape <start = 1> (all_scores)"


def _parse(steps: list[str], renamed: dict[str, str]) -> list[Any]:
    nodes = optional("onnx").parser.parse_graph("part () => () {\n" + "\n".join(steps) + "\n}").node
    for node in nodes:
        node.name = node.output[0]
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return list(nodes)


def _settings(metadata: ModelMetadata, size: Size | None) -> dict[str, Any]:
    settings = {
        "mean": np.array(metadata.preprocessing.mean, np.float32).reshape(1, 3, 1, 1),
        "std": np.array(metadata.preprocessing.std, np.float32).reshape(1, 3, 1, 1),
        "min_score": np.array(metadata.postprocess.min_score, np.float32),
        "iou": np.array([metadata.postprocess.iou], np.float32),
        "max_detections": np.array([metadata.postprocess.max_detections]),
        "class_column": np.arange(len(metadata.classes)).reshape(1, -1, 1),
    }
    if size is not None:
        width, height = size
        settings["image_size"] = np.array(size, np.float32)
        settings["pads"] = np.array([0] * 6 + [-height % SIZE_MULTIPLE, -width % SIZE_MULTIPLE])
    return settings


def _fold_scale(network: Any, std: tuple[float, ...]) -> bool:
    """Divide the first convolution's weights by `std` in place of every pixel, if it alone reads the image."""
    numpy_helper = optional("onnx").numpy_helper
    readers = [node for node in network.node if network.input[0].name in node.input and node.op_type != "Shape"]
    if len(readers) != 1 or readers[0].op_type != "Conv":
        return False
    name = readers[0].input[1]
    weight = next((each for each in network.initializer if each.name == name), None)
    if weight is None or weight.dims[1] != len(std) or sum(name in node.input for node in network.node) > 1:
        return False
    scaled = numpy_helper.to_array(weight) / np.array(std, np.float32)[:, None, None]
    weight.CopyFrom(numpy_helper.from_array(scaled, name))
    return True
