"""The class axis, ignored labels, class weights and smoothing; inputs that can be read two ways; learned options."""

import math
from functools import partial

import pytest
import torch
import torchvision
from helpers import assert_near, random_boxes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from varifocal import kernels, losses, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # its interpreter runs on NumPy
shapes = st.sampled_from([(7, 3), (230, 21), (3, 5, 2), (2, 4, 17, 9), (1, 2, 65, 64), (1, 40, 3, 5, 11), (0, 3, 20)])
layouts = st.sampled_from(["planes", "rows", "reversed", "sliced"])
reductions = st.sampled_from(["none", "sum", "mean"])


def laid_out(x, layout):
    """The same values, with the classes on axis 1, in another order in memory."""
    if layout == "rows":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    return x


def assert_same(ours, oracle, x, tolerance=2e-5):
    results = []
    for function, leaf in (ours, x.detach()), (oracle, x.detach().cpu().double()):
        value = function(leaf.requires_grad_())
        upstream = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
        results.append([value, *torch.autograd.grad(value, leaf, upstream)])
    for found, expected in zip(*results):
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(shapes, layouts, reductions, st.sampled_from([-100, 255, 0]), st.booleans(), st.sampled_from([0, 0.2]))
def test_cross_entropy_takes_pytorchs_options(dtype, shape, layout, reduction, ignore_index, weighted, smoothing):
    torch.manual_seed(0)
    x = laid_out(torch.randn(shape, dtype=dtype) * (30 if ignore_index else 3), layout)
    labels = torch.randint(shape[1], x[:, 0].shape)
    labels.view(-1)[::3] = ignore_index
    class_weight = torch.rand(shape[1], dtype=torch.float64) if weighted else None
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}

    def oracle(x):
        return functional.cross_entropy(x, labels, class_weight, **options).nan_to_num(0)  # for a mean of nothing

    ours = partial(losses.cross_entropy, labels=labels, class_weight=class_weight, **options)
    assert_same(partial(ours, dim=1), oracle, x)
    assert_same(lambda x: ours(x.movedim(1, -1), dim=-1), oracle, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(shapes, layouts, st.sampled_from(["labels", "smoothed", "probabilities"]), st.sampled_from([0, 0.5, 2]))
def test_softmax_focal_sums_a_term_for_each_share(dtype, shape, layout, kind, gamma):
    torch.manual_seed(0)
    x = laid_out(torch.randn(shape, dtype=dtype) * 4, layout)
    targets = torch.randint(shape[1], x[:, 0].shape)
    shares = functional.one_hot(targets, shape[1]).movedim(-1, 1)
    if kind == "probabilities":
        shares = targets = torch.randn(shape).softmax(1)
    smoothing = 0.1 * (kind != "labels")
    alpha, class_weight = torch.rand(2, shape[1])
    weight = torch.rand(x[:, 0].shape)

    def oracle(x):
        log_s = x.log_softmax(1)
        terms = -((1 - smoothing) * shares + smoothing / shape[1]) * (1e-300 - log_s.expm1()) ** gamma * log_s
        return weight * (terms.movedim(1, -1) * alpha * class_weight).sum(-1)

    options = {"weight": weight, "class_weight": class_weight, "label_smoothing": smoothing, "dim": 1}
    assert_same(lambda x: losses.softmax_focal_loss(x, targets, alpha, gamma, **options), oracle, x)


def test_the_mean_over_probabilities_is_pytorchs():
    x, shares = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4, 5).softmax(1)
    class_weight = torch.rand(3)
    expected = functional.cross_entropy(x, shares, class_weight)
    assert_near(losses.cross_entropy(x, shares, "mean", class_weight=class_weight, dim=1), expected, 1e-6)


@pytest.mark.parametrize("shape", [(4, 3), (1, 3, 40), (1, 3, 9000)])
@pytest.mark.parametrize("loss", [losses.cross_entropy, partial(losses.softmax_focal_loss, label_smoothing=0.1)])
@pytest.mark.parametrize("wild", [math.nan, math.inf, -math.inf])
def test_ignored_locations_may_hold_anything(shape, loss, wild):
    x = torch.randn(shape)
    labels = torch.ones(x[:, 0].shape, dtype=torch.long)
    labels.view(-1)[1] = -100
    ignored = (labels == -100).unsqueeze(1)
    ours = partial(loss, labels=labels, reduction="mean", dim=1)
    assert_same(ours, lambda x: ours(x.masked_fill(ignored, 0)), x.masked_fill(ignored, wild))
    assert loss(x, torch.full_like(labels, -100), reduction="mean", dim=1) == 0


@settings(max_examples=15)
@given(shapes, layouts, reductions, st.sampled_from([None, 0, 1, -1, 77]), st.booleans(), st.sampled_from([0, 0.2]))
def test_sigmoid_options(device, shape, layout, reduction, background, dense, smoothing):
    torch.manual_seed(0)
    classes = shape[1]
    x = laid_out(torch.randn(shape) * 3, layout)
    columns = torch.randint(classes + 1, x[:, 0].shape)
    empty = classes if background is None else background
    others = [label for label in range(classes + 1) if label != empty]
    names = torch.tensor([*others[:classes], empty])
    q = functional.one_hot(columns, classes + 1)[..., :-1].movedim(-1, 1).double()
    kept = torch.rand(columns.shape) > 0.2
    targets = q.where(kept[:, None], 255) if dense else names[columns].where(kept, 255)
    weight, class_weight = torch.rand(columns.shape), torch.rand(classes)

    def oracle(x):
        terms = torchvision.ops.sigmoid_focal_loss(x, q * (1 - smoothing) + smoothing / 2)
        terms = (terms.movedim(1, -1) * class_weight).movedim(-1, 1) * (weight * kept)[:, None]
        return {"none": terms, "sum": terms.sum(), "mean": terms.sum() / max(kept.sum() * classes, 1)}[reduction]

    options = {"reduction": reduction, "background": background, "ignore_index": 255, "label_smoothing": smoothing}
    options |= {"weight": weight.to(device), "class_weight": class_weight.tolist(), "dim": 1}
    assert_same(lambda x: losses.sigmoid_focal_loss(x, targets.to(device), **options), oracle, x.to(device))


def test_quality_and_positives_on_planes(device):
    x = torch.randn(2, 3, 8, 9, device=device)
    labels = torch.randint(4, (2, 8, 9), device=device)
    labels[0, 0] = -100
    quality = torch.rand(2, 8, 9, device=device).masked_fill(labels == 3, math.nan)  # never read for the background
    ours = partial(losses.varifocal_loss, targets=labels, quality=quality, reduction="positives", dim=1)
    oracle = partial(losses.varifocal_loss, targets=labels.cpu(), quality=quality.cpu(), reduction="positives")
    assert_same(ours, lambda x: oracle(x.movedim(1, -1)), x)


def test_distribution_focal_on_planes():
    x, y = torch.randn(2, 17, 4, 30), 16 * torch.rand(2, 4, 30)
    shares = (1 - (y[:, None] - torch.arange(17)[:, None, None]).abs()).relu().double()
    ours = partial(losses.distribution_focal_loss, targets=y, reduction="mean", dim=1)
    assert_same(ours, lambda x: functional.cross_entropy(x, shares), x)


@pytest.mark.parametrize("layout", ["planes", "rows"])
@pytest.mark.parametrize("loss", [losses.softmax_focal_loss, losses.sigmoid_focal_loss])
def test_the_gradient_is_the_only_new_buffer(layout, loss):
    x = laid_out(torch.randn(2, 21, 32, 32), layout).requires_grad_()
    labels = torch.randint(21, (2, 32, 32))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss(x, labels, reduction="mean", dim=1).backward()
    # The kernel's buffer is NumPy's, so anything of this size from PyTorch is a copy.
    assert max(event.cpu_memory_usage for event in profile.events()) < x.nbytes / 2
    assert x.grad.stride() == x.stride()


def test_one_class_needs_its_background_named():
    x = torch.tensor([[9.0], [-9.0], [9.0]])
    labels = torch.tensor([1, 0, 1])
    with pytest.raises(ValueError, match="background=0"):
        losses.varifocal_loss(x, labels)
    assert losses.varifocal_loss(x, labels, background=0).max() < 1e-3
    assert losses.varifocal_loss(x, 1 - labels, background=1).max() < 1e-3


CUBE, SQUARE = torch.zeros(2, 4, 4, 4), torch.zeros(2, 4, 4, dtype=torch.long)


@pytest.mark.parametrize(
    "call",
    [
        partial(losses.softmax_focal_loss, CUBE, SQUARE),
        partial(losses.cross_entropy, CUBE[0], SQUARE[0]),
        partial(losses.cross_entropy, CUBE[:, :3], SQUARE),
        partial(losses.cross_entropy, CUBE[:, :3], CUBE[:, :3]),
        partial(losses.balanced_cross_entropy, CUBE, SQUARE, [0.25] * 4),
        partial(losses.distribution_focal_loss, CUBE, SQUARE.float()),
        partial(losses.varifocal_loss, CUBE, SQUARE),
        partial(losses.sigmoid_focal_loss, CUBE, CUBE, weight=SQUARE.float()),
        partial(losses.gaussian_focal_loss, CUBE[:, :, :3], CUBE[:, :, :3], class_weight=[1.0] * 4),
    ],
)
def test_an_axis_in_doubt_is_refused(call):
    with pytest.raises(ValueError, match="dim=1"):
        call()
    assert call(dim=1).isfinite().all()


def test_a_modules_weight_is_not_taken_for_class_weights():
    x, labels, weight = torch.randn(3, 3), torch.tensor([2, 0, 0]), torch.rand(3)
    with pytest.raises(TypeError, match="class_weight"):
        losses.CrossEntropy(weight=weight)
    with pytest.raises(ValueError, match="class_weight"):
        losses.cross_entropy(x[:2], labels[:2], weight=weight)
    assert_near(
        losses.CrossEntropy("mean", class_weight=weight)(x, labels), nn.CrossEntropyLoss(weight)(x, labels), 1e-6
    )


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 2},
        {"dim": 1.0},
        {"ignore_index": None},
        {"label_smoothing": 1.5},
        {"class_weight": [1.0, 1.0]},
        {"class_weight": [1.0, -1.0, 1.0]},
        {"class_weight": torch.tensor([1.0, math.nan, 1.0])},
        {"weight": nn.Parameter(torch.ones(2))},
        {"reduction": torch.ones(3)},
    ],
)
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.sigmoid_focal_loss])
def test_bad_options_are_refused(loss, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        loss(torch.zeros(2, 3), torch.tensor([0, 1]), **options)


@pytest.mark.parametrize("background, label", [(0, -1), (0, 4), (255, 3), (255, 256), (-1, 3), (-100, 0)])
@pytest.mark.parametrize("shape", [(16, 3), (1, 3, 16)])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_labels_that_name_nothing_are_refused(background, label, shape, backend):
    x = torch.zeros(shape)
    with pytest.raises(ValueError, match="background"), kernels.use_backend(backend):
        losses.varifocal_loss(x, torch.full(x[:, 0].shape, label), background=background, dim=1)


def test_targets_a_hair_out_of_range_are_clamped(device):
    x = torch.randn(2, 3, device=device)
    q = torch.tensor([[1 + 1e-6, -1e-6, 0.5], [1.001, -0.001, 1]], device=device)
    for loss in losses.sigmoid_focal_loss, losses.varifocal_loss, losses.gaussian_focal_loss, losses.cross_entropy:
        assert loss(x, q, reduction="positives") == loss(x, q.clamp(0, 1), reduction="positives")
    labels = torch.tensor([0, 1], device=device)
    assert losses.varifocal_loss(x, labels, quality=q[:, 0]).equal(losses.varifocal_loss(x, labels))
    assert losses.distribution_focal_loss(x, 2 * q[0, :2]).equal(losses.distribution_focal_loss(x, 2.0 - 2 * labels))


@pytest.mark.parametrize("target", [1.02, -0.02, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_targets_further_out_are_refused(target, dtype):
    x = torch.zeros(2, 2, dtype=dtype)
    for call in (
        partial(losses.sigmoid_focal_loss, x, torch.full((2, 2), target)),
        partial(losses.cross_entropy, x, torch.full((2, 2), target)),
        partial(losses.distribution_focal_loss, x, torch.full((2,), target)),
    ):
        with pytest.raises(ValueError, match="out of range"):
            call()


def test_alpha_and_gamma_get_torchvisions_gradients():
    x, q = torch.randn(9, 4, requires_grad=True), torch.rand(9, 4).round()
    leaves = x, torch.tensor(0.3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(loss(x, q, *leaves[1:], "sum"), leaves)
        for loss in (losses.sigmoid_focal_loss, torchvision.ops.sigmoid_focal_loss)
    )
    for found, expected in zip(ours, theirs):
        assert_near(found, expected, 1e-5)


@pytest.mark.parametrize(
    "loss, names",
    [
        (losses.varifocal_loss, ["alpha", "gamma", "class_weight"]),
        (partial(losses.varifocal_loss, detach_weight=True), ["alpha", "gamma"]),
        (losses.quality_focal_loss, ["beta"]),
        (partial(losses.matchability_aware_loss, quality=torch.linspace(0.1, 1, 6)), ["alpha", "gamma"]),
        (losses.sigmoid_cross_entropy, ["alpha", "label_smoothing"]),
        (losses.softmax_focal_loss, ["alpha", "gamma", "class_weight", "label_smoothing"]),
        (losses.cross_entropy, ["class_weight"]),
        (losses.balanced_cross_entropy, ["frequencies"]),
    ],
)
def test_every_option_that_needs_a_gradient_gets_it(loss, names):
    x, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 0, -100, 1])
    values = [0.2 + 0.6 * torch.rand(3 if name in ("class_weight", "frequencies") else ()) for name in names]

    def total(x, *values):
        return loss(x, labels, reduction="mean", **dict(zip(names, values)))

    exact = [value.double().requires_grad_() for value in values]
    assert torch.autograd.gradcheck(partial(total, x.double()), exact)
    single = [value.requires_grad_() for value in values]
    for pair in zip(
        torch.autograd.grad(total(x, *single), single), torch.autograd.grad(total(x.double(), *exact), exact)
    ):
        assert_near(*pair, 1e-4)


def test_a_module_learns_its_parameters():
    criterion = losses.VarifocalLoss(gamma=nn.Parameter(torch.tensor(2.0)), reduction="sum")
    criterion(torch.randn(5, 3), torch.tensor([0, 1, 2, 3, 3])).backward()
    assert [parameter.grad < 0 for parameter in criterion.parameters()] == [True]
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        losses.VarifocalLoss(gamma=torch.tensor(2.0, requires_grad=True))


@pytest.mark.parametrize("name", ["giou", "diou", "ciou"])
def test_both_boxes_get_torchvisions_gradients(name):
    peer = {"giou": "generalized", "diou": "distance", "ciou": "complete"}[name]
    a = random_boxes(50, 20, 40).requires_grad_()
    b = (a.detach() + torch.randn(50, 4)).requires_grad_()
    ours, theirs = (
        torch.stack(torch.autograd.grad(loss(a, b, "mean", eps=1e-7), (a, b)))
        for loss in (getattr(losses, f"{name}_loss"), getattr(torchvision.ops, f"{peer}_box_iou_loss"))
    )
    assert_near(ours, theirs, 1e-4)


def test_boxes_may_be_integers_or_one_pair():
    assert losses.giou_loss(torch.tensor([0, 0, 1, 1]), torch.tensor([3, 0, 4, 1])) == 1.5


def test_new_scores_pass_gradients_to_the_old():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6]])
    scores = torch.tensor([0.9, 0.8], requires_grad=True)
    _, lowered = ops.soft_nms(boxes, scores, method="linear")
    assert_near(torch.autograd.grad(lowered.sum(), scores)[0], [1, 0.4], 1e-6)
    _, raised = ops.iou_guided_nms(boxes, scores, torch.tensor([0.1, 0.7]), 0.5)
    assert torch.autograd.grad(raised.sum(), scores)[0].tolist() == [1, 0]
