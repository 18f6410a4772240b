import math
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT, assert_near
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import logsigmoid, one_hot

from varifocal import kernels, losses


# The oracles follow the papers in float64, and leave the gradient to autograd.
def bce(x, q):
    return -q * logsigmoid(x) - (1 - q) * logsigmoid(-x)


def p_to(x, gamma):
    return (gamma * logsigmoid(x)).exp()


def missed(x, q, miss, gamma):
    """miss^gamma BCE. For a hard target the power is taken in logarithms, as the miss can underflow."""
    soft = torch.where((q > 0) & (q < 1), miss, 1) ** gamma
    return torch.where(q == 0, p_to(x, gamma), torch.where(q == 1, p_to(-x, gamma), soft)) * bce(x, q)


def focal(x, q, gamma, alpha=0.25):
    return (alpha * q + (1 - alpha) * (1 - q)) * missed(x, q, q * (-x).sigmoid() + (1 - q) * x.sigmoid(), gamma)


def varifocal(x, q, gamma, iou_weighted=True, detach_weight=False):
    weight = 0.75 * p_to(x.detach() if detach_weight else x, gamma)
    return torch.where(q > 0, q if iou_weighted else 1, weight) * bce(x, q)


def quality_focal(x, q, gamma):
    return missed(x, q, (q - x.sigmoid()).abs(), gamma)


def matchability(x, q, gamma):
    return torch.where(q > 0, bce(x, q**gamma), p_to(x.detach(), gamma) * bce(x, 0))


def gaussian(x, q, gamma):
    return torch.where(q == 1, p_to(-x, gamma) * bce(x, 1), (1 - q) ** 4 * p_to(x, gamma) * bce(x, 0))


def with_gamma(function, name="gamma", **fixed):
    return lambda x, q, gamma=2.0, **options: function(x, q, **{name: gamma}, **fixed, **options)


CASES = {
    "focal": (with_gamma(losses.sigmoid_focal_loss), focal),
    "varifocal": (with_gamma(losses.varifocal_loss), varifocal),
    "unweighted": (with_gamma(losses.varifocal_loss, iou_weighted=False), partial(varifocal, iou_weighted=False)),
    "detached": (with_gamma(losses.varifocal_loss, detach_weight=True), partial(varifocal, detach_weight=True)),
    "quality": (with_gamma(losses.quality_focal_loss, "beta"), quality_focal),
    "matchability": (with_gamma(losses.matchability_aware_loss), matchability),
    "gaussian": (with_gamma(losses.gaussian_focal_loss, "alpha"), gaussian),
}
each_loss = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # its interpreter runs on NumPy


def value_and_gradient(function, x, *arguments, **options):
    x = x.detach().requires_grad_()
    value = function(x, *arguments, **options)
    return value.detach().cpu(), torch.autograd.grad(value.sum(), x)[0].cpu()


def batch(rows=37, classes=5):
    labels, quality = torch.randint(classes + 1, (rows,)), torch.rand(rows)
    return torch.randn(rows, classes) * 3, labels, quality, one_hot(labels, classes + 1)[:, :-1] * quality[:, None]


@each_loss
@given(
    logits=st.lists(st.floats(-20, 20, width=32) | st.floats(-1e4, 1e4, width=32), min_size=1, max_size=40),
    target=st.sampled_from([0.0, 1.0, 0.03125, 0.4, 0.9]),
    gamma=st.sampled_from([0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 5.0]),
)
def test_each_element_matches_the_oracle(device, name, logits, target, gamma):
    ours, oracle = CASES[name]
    x, q = torch.tensor(logits), torch.full((len(logits),), target)
    found = value_and_gradient(ours, x.to(device), q.to(device), gamma)
    for actual, expected in zip(found, value_and_gradient(oracle, x.double(), q.double(), gamma)):
        torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=2e-6 if 0 < target < 1 else 1e-30)


@pytest.mark.parametrize("name", ["focal", "varifocal", "quality", "matchability"])
@pytest.mark.parametrize("shape", [(37, 5), (9000, 1), (7, 1203), (2, 5000), (1601, 80)])
def test_labels_weights_and_reductions(device, name, shape):
    ours, oracle = CASES[name]
    x, labels, quality, q = batch(*shape)
    if device == "cpu" and kernels.backend_for(x) == "triton":  # the interpreter is slow, and two blocks are enough
        x, labels, quality, q = batch(min(shape[0], 2 + 1024 // shape[1]), shape[1])
    labels[1::7], weight = losses.IGNORE, torch.rand(len(x))
    extra = {} if name == "focal" else {"quality": quality.to(device)}
    kept = (labels != losses.IGNORE)[:, None]

    def expected(x):
        return oracle(x, (q if extra else q > 0).double(), 2.0) * kept * weight[:, None]

    value, gradient = value_and_gradient(expected, x.double())
    positives = max(1, ((labels >= 0) & (labels < shape[1])).sum())
    for reduction, count in {"none": 1, "sum": 1, "mean": kept.sum() * shape[1], "positives": positives}.items():
        options = {"reduction": reduction, "weight": weight.to(device), "background": shape[1]} | extra
        found = value_and_gradient(ours, x.to(device), labels.to(device), **options)
        assert_near(found[0], value if reduction == "none" else value.sum() / count, 1e-5)
        assert_near(found[1], gradient / count, 1e-5)


def test_dense_positives_and_weights(device):
    x, _, _, q = (tensor.to(device) for tensor in batch())
    weight = torch.rand(len(x), device=device)
    expected = (varifocal(x, q, 2) * weight[:, None]).sum().cpu() / (q > 0).sum().cpu()
    assert_near(losses.varifocal_loss(x, q, reduction="positives", weight=weight), expected, 1e-5)
    q[:3, 0] = 1
    assert_near(losses.gaussian_focal_loss(x, q, reduction="positives"), gaussian(x, q, 2).sum().cpu() / 3, 1e-5)


@pytest.mark.parametrize("alpha", [-1, 0.25, 0.9])
def test_focal_is_torchvisions(alpha):
    x, q = torch.randn(4, 6, 3), torch.rand(4, 6, 3)
    assert_near(losses.sigmoid_focal_loss(x, q, alpha, 1.5), torchvision.ops.sigmoid_focal_loss(x, q, alpha, 1.5), 1e-6)
    assert_near(losses.sigmoid_cross_entropy(x, q, alpha), torchvision.ops.sigmoid_focal_loss(x, q, alpha, 0), 1e-6)


@each_loss
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_masked_classes_cost_nothing_and_nan_shows(device, name, gamma):
    x = torch.tensor([-math.inf, math.nan, math.nan, math.inf], device=device)
    value, gradient = value_and_gradient(CASES[name][0], x, x.new_tensor([0, 0, 1, 1]), gamma)
    assert value[[0, 3]].tolist() == gradient[[0, 3]].tolist() == [0, 0]
    assert value[1:3].isnan().all() and gradient[1:3].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(device, dtype):
    x, q = torch.full((200, 80), -4.6, dtype=dtype, device=device), torch.zeros(200, 80, device=device)
    x[100:] = 30  # so that the sum passes float16's largest value
    with torch.autocast(device, dtype):
        value, gradient = value_and_gradient(losses.varifocal_loss, x, q, reduction="sum")
    expected = value_and_gradient(varifocal, x.cpu().double(), q.cpu().double(), 2)
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    assert_near(value, expected[0].sum(), 1e-5)
    torch.testing.assert_close(gradient, expected[1].to(dtype), rtol=0.01, atol=1e-7)


@pytest.mark.parametrize("reduction", ["sum", "mean", "positives"])
def test_empty_input_gives_an_attached_zero(device, reduction):
    x = torch.zeros(0, 3, device=device)
    for targets in x, torch.zeros(0, dtype=torch.long, device=device):
        value, gradient = value_and_gradient(losses.varifocal_loss, x, targets, reduction=reduction)
        assert value == 0 and gradient.shape == (0, 3)


def test_strided_inputs_are_read_and_left_alone(device):
    x, q = torch.randn(5, 6, 8, device=device).permute(2, 1, 0)[::2], torch.rand(5, device=device).expand(4, 6, 5)
    before = x.clone()
    found, expected = value_and_gradient(losses.varifocal_loss, x, q), value_and_gradient(varifocal, x, q, 2)
    assert_near(torch.stack(found), torch.stack(expected), 1e-5)
    assert torch.equal(x, before)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_retained_graph_gives_the_same_gradient_again(device, reduction):
    x, labels, quality, _ = (tensor.to(device) for tensor in batch())
    loss = 3 * losses.varifocal_loss(x.requires_grad_(), labels, reduction=reduction, quality=quality).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("name", ["focal", "varifocal", "quality", "gaussian"])
@pytest.mark.parametrize("gamma", [0.5, 2.0])
def test_double_backward(name, gamma):
    (ours, oracle), (x, _, _, q) = CASES[name], batch(12, 3)
    x[0], x[1], q[2] = 0, -60, 1

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x.requires_grad_(), q.to(x.dtype), gamma).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    assert_near(curvature(ours, x.double()), curvature(oracle, x.double()), 1e-9)
    assert_near(curvature(ours, x.clone()), curvature(oracle, x.double()), 1e-4)


def test_no_gradient_reaches_the_targets():
    x, labels, quality, q = batch()
    weight = torch.rand(len(x))
    for leaf in x, quality, q, weight:
        leaf.requires_grad_()
    (losses.varifocal_loss(x, q) + losses.varifocal_loss(x, labels, quality=quality, weight=weight)).sum().backward()
    assert x.grad is not None and q.grad is quality.grad is weight.grad is None


@pytest.mark.parametrize(
    "targets, options",
    [
        (torch.tensor([0, -1]), {}),
        (torch.tensor([0, 4]), {}),
        (torch.tensor([0, 1]), {"quality": torch.tensor([0.5, 1.5])}),
        (torch.tensor([0, 1]), {"quality": torch.ones(3)}),
        (torch.full((2, 3), 2.0), {}),
        (torch.full((2, 3), -1.0), {}),
        (torch.full((2, 3), math.nan), {}),
        (torch.zeros(2, 3), {"quality": torch.ones(2)}),
        (torch.zeros(2, 3), {"reduction": "average"}),
        (torch.zeros(2, 3), {"gamma": -1}),
        (torch.zeros(3, 2), {}),
        (torch.zeros(2), {}),
        ([0, 1], {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_arguments_are_refused(targets, options, dtype):
    with pytest.raises((ValueError, TypeError)):
        losses.varifocal_loss(torch.zeros(2, 3, dtype=dtype), targets, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiles_as_one_graph(dtype):
    def total(x, labels, quality, q):
        by_label = losses.varifocal_loss(x, labels, reduction="positives", quality=quality)
        return by_label + (losses.sigmoid_focal_loss(x, q, gamma=1.5) * 2).mean() + module(x, q)

    module = losses.QualityFocalLoss(reduction="sum")
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    for rows in 37, 50:
        x, *targets = batch(rows)
        for pair in zip(*(value_and_gradient(f, x.to(dtype), *targets) for f in (compiled, total))):
            assert_near(*pair, 1e-6)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 1e-6)])
def test_matches_mmdetection(dtype, tolerance):
    saved = np.load(ROOT / "tests/reference/losses.npz")
    cases = [(name, losses.varifocal_loss, "logits", "soft_targets") for name in ("vfl", "vfl_unweighted", "vfl_alt")]
    cases += [(name, losses.sigmoid_focal_loss, "logits", "onehot") for name in ("focal", "focal_alt")]
    cases += [(name, losses.quality_focal_loss, "logits", "soft_targets") for name in ("qfl", "qfl_alt")]
    cases += [("gaussian", losses.gaussian_focal_loss, "gaussian.logits", "gaussian.heatmap")]
    cases += [("dfl", losses.distribution_focal_loss, "dfl.logits", "dfl.target")]
    cases += [
        (name, getattr(losses, f"{name}_loss"), "boxes.pred", "boxes.target") for name in ("giou", "diou", "ciou")
    ]
    cases += [("iou_log", losses.iou_loss, "boxes.pred", "boxes.target")]
    for name, function, *operands in cases:
        keys = [key for key in ("alpha", "beta", "gamma", "iou_weighted") if f"{name}.{key}" in saved]
        tensors = (torch.from_numpy(saved[operand]).to(dtype) for operand in operands)
        value, gradient = value_and_gradient(function, *tensors, **{key: saved[f"{name}.{key}"].item() for key in keys})
        allowed = max(
            tolerance, 1e-6 * (name in ("diou", "ciou")), 1e-5 * ("boxes" in operands[0] and tolerance > 1e-9)
        )
        assert_near(value.sum(1) if name.startswith("qfl") else value, saved[f"{name}.loss"], allowed)
        assert_near(gradient, saved[f"{name}.grad"], allowed)
