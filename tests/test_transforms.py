"""Every loss and operator under PyTorch's transforms and tracers, against its own eager result."""

import pytest
import torch
from helpers import assert_near, random_boxes
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from varifocal import losses, ops

CLASSES = 4
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")


def labelled(rows):
    labels = torch.randint(CLASSES, (rows,))
    labels[0] = -100
    return torch.randn(rows, CLASSES), labels, torch.rand(rows)


def dense(rows):
    return torch.randn(rows, CLASSES), (3 * torch.rand(rows, CLASSES) - 1).clamp(0, 1)


def maps(rows):
    return torch.randn(2, CLASSES, rows, 3), torch.randint(CLASSES + 1, (2, rows, 3)), torch.rand(CLASSES)


def box_pairs(rows):
    return random_boxes(rows, 10, 20, 30), random_boxes(rows, 10, 20, 30)


def positives(rows):
    return torch.randn(rows), torch.rand(rows), torch.randint(3, (rows,))


def stars(rows):
    return torch.randn(2, 2, rows, 3), 3 * torch.rand(2, 4, rows, 3), torch.randn(2, 2, 3, 3), torch.randint(6, (rows,))


def detections(rows):
    return torch.rand(rows), random_boxes(rows, 10, 20, 30), torch.randint(2, (rows,))


# Each is a function of tensors whose first takes the gradient, and a maker of such tensors.
CASES = {
    "focal": (lambda x, q: losses.sigmoid_focal_loss(x, q, gamma=1.5), dense),
    "sigmoid": (lambda x, q: losses.sigmoid_cross_entropy(x, q, reduction="mean", label_smoothing=0.1), dense),
    "gaussian": (lambda x, q: losses.gaussian_focal_loss(x, q, reduction="positives"), dense),
    "varifocal": (lambda x, y, q: losses.varifocal_loss(x, y, quality=q, reduction="positives"), labelled),
    "detached": (lambda x, y, q: losses.varifocal_loss(x, y, quality=q, detach_weight=True), labelled),
    "quality": (lambda x, y, w: losses.quality_focal_loss(x, y, dim=1, class_weight=w), maps),
    "matchability": (lambda x, y, q: losses.matchability_aware_loss(x, y, quality=q, weight=q), labelled),
    "softmax": (lambda x, y, w: losses.softmax_focal_loss(x, y, w, dim=1, ignore_index=CLASSES), maps),
    "smoothed": (lambda x, y, w: losses.cross_entropy(x, y, "mean", weight=w, label_smoothing=0.1), labelled),
    "balanced": (lambda x, y, _: losses.balanced_cross_entropy(x, y, losses.class_frequencies(y, CLASSES)), labelled),
    "distribution": (lambda x, _, y: losses.distribution_focal_loss(x, 3 * y, "mean"), labelled),
    "iou": (lambda a, b: losses.iou_loss(a, b) + losses.giou_loss(b, a), box_pairs),
    "diou": (lambda a, b: losses.diou_loss(a, b, "mean") + losses.ciou_loss(a, b, "sum"), box_pairs),
    "pisa": (lambda x, u, y: losses.pisa_regression_loss(x, u) * losses.pisa_weights(u, y, y % 2, u), positives),
    "weights": (lambda x, u, _: x * losses.iou_balanced_weights(u, u) * losses.iou_balanced_box_weights(u), positives),
    "star": (lambda *tensors: ops.star_conv2d(*tensors[:3]), stars),
    "star_at": (ops.star_conv2d_at, stars),
    "nms": (lambda s, b, y: s[ops.batched_nms(b, s, y, 0.5, max_detections=2)], detections),
    "soft_nms": (lambda s, b, y: ops.soft_nms(b, s, y, min_score=0)[1], detections),
    "guided_nms": (lambda s, b, _: ops.iou_guided_nms(b, s, 1 - s, 0.0)[1], detections),
}
each_case = pytest.mark.parametrize("name", CASES)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def value_and_gradient(function, x, *others):
    x = x.detach().requires_grad_()
    value = function(x, *others)
    return value, torch.autograd.grad(value.sin().sum(), x)[0]


def assert_same(function, eager, tensors):
    for found, expected in zip(value_and_gradient(function, *tensors), value_and_gradient(eager, *tensors)):
        assert_near(found, expected, 1e-4)


@each_case
def test_gradients_of_each_sample(name):
    function, make = CASES[name]
    samples = [make(6) for _ in range(3)]
    gradients = torch.vmap(torch.func.grad(lambda *tensors: function(*tensors).sin().sum()))
    expected = torch.stack([value_and_gradient(function, *sample)[1] for sample in samples])
    assert_near(gradients(*map(torch.stack, zip(*samples))), expected, 1e-4)


@each_case
def test_forward_mode(name):
    function, make = CASES[name]
    x, *others = make(6)
    tangent = torch.randn_like(x)
    _, gradient = value_and_gradient(function, x, *others)
    _, by_transform = torch.func.jvp(lambda x: function(x, *others).sin().sum(), (x,), (tangent,))
    with forward_ad.dual_level():
        by_dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent), *others).sin().sum()).tangent
    assert_near(torch.stack([by_transform, by_dual]), (gradient * tangent).sum().expand(2), 1e-3)


@each_case
def test_batched_backward(name):
    function, make = CASES[name]
    x, *others = make(6)
    looped, batched = (
        torch.autograd.functional.jacobian(lambda x: function(x, *others).flatten()[:3], x, vectorize=vectorize)
        for vectorize in (False, True)
    )
    assert_near(batched, looped, 1e-5)


@each_case
def test_make_fx_freezes_no_values(name):
    function, make = CASES[name]
    traced = make_fx(lambda *tensors: value_and_gradient(function, *tensors))(*make(6))
    others = make(6)
    for found, expected in zip(traced(*others), value_and_gradient(function, *others)):
        assert_near(found, expected, 1e-4)


@each_case
def test_meta_tensors(name):
    function, make = CASES[name]
    tensors = make(6)
    value, gradient = value_and_gradient(function, *(tensor.to("meta") for tensor in tensors))
    assert value.is_meta and gradient.shape == tensors[0].shape
    assert value.shape == function(*tensors).shape or name == "guided_nms"  # which gets room for every box


@each_case
def test_exports_for_any_size(name):
    function, make = CASES[name]
    example = make(6)
    rows = torch.export.Dim.DYNAMIC
    shapes = tuple({axis: rows for axis, size in enumerate(tensor.shape) if size == 6} for tensor in example)
    program = torch.export.export(Wrapped(function), example, dynamic_shapes=(shapes,))
    assert_same(program.module(), function, make(9))
    assert "ops.varifocal" not in program.graph_module.code or name.endswith("nms")


@each_case
def test_compiles_once_for_any_size(name):
    function, make = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, function, make(6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, function, make(9))


def test_a_transform_inside_compiled_code():
    x, labels, _ = labelled(6)
    compiled = torch.compile(torch.func.grad(losses.cross_entropy), fullgraph=True, backend="aot_eager")
    assert_near(compiled(x, labels, "sum"), torch.func.grad(functional.cross_entropy)(x, labels, reduction="sum"), 1e-5)


def test_bad_labels_are_still_refused():
    x, labels, _ = labelled(6)
    with pytest.raises(ValueError, match="labels must be"):
        torch.vmap(losses.cross_entropy)(x, labels + 1)
    traced = make_fx(lambda x, labels: losses.varifocal_loss(x, labels))(x, labels)
    with pytest.raises(RuntimeError, match="out of range"):
        traced(x, labels + 9)


def operator_calls():
    x, labels, class_weight = maps(6)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    operands = x, labels, None, class_weight, None, None
    yield "loss", (*operands, "pointwise", "focal", [2.0, 0.25, 0.75], "none", 1, -100, CLASSES)
    yield "loss", (*operands, "softmax", "softmax_focal", [2.0, 1.0, 0.0], "mean", 1, CLASSES, -1)
    a, b = box_pairs(6)
    yield "loss", (a.requires_grad_(), b, None, None, None, None, "boxes", "giou", [1e-6], "none", 1, -100, -1)
    features, distances, weight = (torch.rand(shape, requires_grad=True) for shape in ((1, 3, 3, 2), (2, 4), (3, 18)))
    yield "star_forward", ("numba", features, torch.tensor([1, 7]), distances, weight)
    scores, boxes, labels = detections(6)
    yield "nms", (boxes, scores, labels, 3, 0.5)
    yield "soft_nms", (boxes, scores, None, None, 0.3, True, 0.5, 0.01)
    yield "iou_guided_nms", (boxes, scores, labels, None, 0.5, 1 - scores)


@pytest.mark.parametrize("name, arguments", list(operator_calls()))
def test_operators_pass_opcheck(name, arguments):
    assert set(torch.library.opcheck(getattr(torch.ops.varifocal, name).default, arguments).values()) == {"SUCCESS"}
