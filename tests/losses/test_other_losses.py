import math
from functools import partial

import pytest
import torch
import torchvision
from helpers import assert_near, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from varifocal import losses


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_is_pytorchs(reduction):
    x, labels = torch.randn(20, 4), torch.tensor([0, 1, 2, 3, -100] * 4)
    expected = functional.cross_entropy(x, labels, reduction=reduction)
    assert_near(losses.cross_entropy(x, labels, reduction), expected, 1e-6)


@given(st.integers(0, 700), st.integers(1, 1300), st.sampled_from([1, 30]), st.sampled_from([0, 1.5]))
def test_softmax_kernel_matches_float64_to_the_second_derivative(rows, classes, spread, gamma):
    x, labels = (spread * torch.randn(classes, rows)).T.requires_grad_(), torch.randint(classes, (rows,))
    labels[::5], weight, exact = -100, torch.rand(rows), x.detach().double().requires_grad_()
    entropy = functional.cross_entropy(exact, labels, reduction="none")
    expected = weight * entropy * (1e-300 - (-entropy).expm1()) ** gamma
    found = losses.softmax_focal_loss(x, labels, gamma=gamma, weight=weight)
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=1e-5)
    (slope,) = torch.autograd.grad(expected.sum(), exact, create_graph=True)
    for twice in False, True:
        (ours,) = torch.autograd.grad(found.sum(), x, retain_graph=True, create_graph=twice)
        torch.testing.assert_close(ours, slope.float(), atol=1e-5, rtol=1e-5)
    if rows and spread == 1:
        second = (torch.autograd.grad(s.square().sum(), leaf)[0].float() for s, leaf in ((ours, x), (slope, exact)))
        torch.testing.assert_close(*second, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("nan", [math.nan, -math.nan])
def test_softmax_keeps_a_nan_in_its_row(nan):
    loss = losses.cross_entropy(torch.tensor([[0, nan, -3], [-1, -2, -3]]), torch.tensor([0, 0]))
    assert loss.isnan().tolist() == [True, False]


def test_balanced_and_focal_forms():
    x, labels = torch.randn(30, 3, dtype=torch.float64, requires_grad=True), torch.arange(30) % 7 % 3
    s, frequencies = x.softmax(1)[range(30), labels], losses.class_frequencies(labels, 3).double()
    assert_near(frequencies, labels.bincount() / 30, 1e-7)
    assert_near(losses.balanced_cross_entropy(x, labels, frequencies), -s.log() / (frequencies[labels] + 1e-6), 1e-12)
    alpha = x.new_tensor([0.2, 0.3, 0.5])
    assert_near(losses.softmax_focal_loss(x, labels, alpha, 1.5), -alpha[labels] * (1 - s) ** 1.5 * s.log(), 1e-12)
    assert torch.autograd.gradgradcheck(lambda x: losses.softmax_focal_loss(x, labels, 0.5, 1.5), x)
    with pytest.raises(ValueError, match="not counts"):
        losses.balanced_cross_entropy(x, labels, [10, 10, 10])
    with pytest.raises(ValueError, match="labels must be"):
        losses.cross_entropy(x, labels + 1)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_softmax_focal_stays_finite(gamma):
    x = torch.tensor([[1e4, -1e4], [17, 0], [0, -math.inf], [-math.inf, -math.inf], [-1e4, 1e4]], requires_grad=True)
    loss = losses.softmax_focal_loss(x, torch.tensor([0, 0, 0, -100, 0]), gamma=gamma)
    loss.sum().backward()
    assert_near(loss, [0, 0, 0, 0, 2e4], 1e-6)
    assert_near(x.grad, [[0, 0]] * 4 + [[-1, 1]], 1e-6)


def test_distribution_focal_is_cross_entropy_to_two_bins():
    x, y = torch.randn(3, 5), torch.tensor([0.0, 2.25, 4.0])
    shares = torch.tensor([[1, 0, 0, 0, 0], [0, 0, 0.75, 0.25, 0], [0, 0, 0, 0, 1]])
    assert_near(losses.distribution_focal_loss(x, y), functional.cross_entropy(x, shares, reduction="none"), 1e-6)
    with pytest.raises(ValueError):
        losses.distribution_focal_loss(x, y + 0.5)


@given(st.integers(1, 900), st.integers(2, 33), st.sampled_from([1, 30]))
def test_distribution_kernel_matches_float64(rows, bins, spread):
    x, y = (spread * torch.randn(rows, 2, bins)).requires_grad_(), ((bins - 1) * torch.rand(rows, 2)).round(decimals=1)
    shares, weight = (1 - (y[..., None].double() - torch.arange(bins)).abs()).relu(), torch.rand(rows, 2)
    expected = -weight * (shares * x.double().log_softmax(-1)).sum(-1)
    found = losses.distribution_focal_loss(x, y, weight=weight)
    assert_near(found, expected, 1e-5)
    assert_near(*(torch.autograd.grad(value.sum(), x)[0] for value in (found, expected)), 1e-5)


def test_distribution_focal_with_masked_bins():
    x = torch.tensor([[-math.inf, 0, 0]]).expand(4, 3)
    loss = losses.distribution_focal_loss(x, torch.tensor([1, 1.5, 0.75, 0.25]))
    assert loss[:2].tolist() == pytest.approx([math.log(2)] * 2) and (loss[2:] > 1e38).all()


BOX_LOSSES = [
    losses.iou_loss,
    partial(losses.iou_loss, log=False),
    losses.giou_loss,
    losses.diou_loss,
    losses.ciou_loss,
]


@pytest.mark.parametrize("loss", BOX_LOSSES)
@given(count=st.sampled_from([1, 37, 25_000]), whole=st.booleans(), reduction=st.sampled_from(["sum", "mean"]))
def test_box_kernels_match_autograd_in_float64(loss, count, whole, reduction):
    torch.manual_seed(count)
    a, b = (random_boxes(count, 4, 1, 9) for _ in range(2))
    a, b = (a.round(), b.round()) if whole else (a, b)  # whole numbers give ties, and boxes that just touch
    x = a.T.contiguous().T.requires_grad_()
    assert_near(loss(x[None], b[None])[0], loss(x.double(), b), 1e-5)
    found, expected = (loss(each, b, reduction) for each in (x, x.double()))
    (slope,) = torch.autograd.grad(expected, x, create_graph=True)
    for twice in False, False, True:
        (ours,) = torch.autograd.grad(found, x, retain_graph=True, create_graph=twice)
        assert_near(ours, slope, 1e-5)
    assert_near(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, slope)), 1e-3)


@pytest.mark.parametrize("loss", BOX_LOSSES)
def test_a_nan_in_any_side_shows_in_its_box_loss(loss):
    sound = torch.tensor([[0.0, 0, 5, 5]]).repeat(5, 1)
    broken = sound.clone().fill_diagonal_(math.nan)
    for pair in (broken, sound), (sound, broken):
        assert loss(*pair).isnan().tolist() == [True] * 4 + [False]


def test_box_losses_are_torchvisions():
    a = random_boxes(200, 20, 20).double()
    b = a + torch.randn(200, 4) * 3
    iou = torchvision.ops.box_iou(a, b).diagonal()
    assert_near(losses.iou_loss(a, b, log=False), 1 - iou, 1e-9)
    assert_near(losses.giou_loss(a, b), torchvision.ops.generalized_box_iou_loss(a, b), 1e-6)
    assert_near(losses.diou_loss(a, b), torchvision.ops.distance_box_iou_loss(a, b), 1e-6)
    assert_near(losses.ciou_loss(a, b)[iou > 0.5], torchvision.ops.complete_box_iou_loss(a, b)[iou > 0.5], 1e-6)


@pytest.mark.parametrize("loss", BOX_LOSSES)
def test_box_losses_survive_points_and_half_precision(loss):
    a = torch.tensor([[5, 5, 5, 5], [5, 5, 5, 5], [0, 0, 300, 300]], dtype=torch.float16, requires_grad=True)
    b = torch.tensor([[0, 0, 9, 9], [5, 5, 5, 5], [0, 0, 300, 300]], dtype=torch.float16, requires_grad=True)
    value = loss(a, b)
    value.sum().backward()
    assert value.isfinite().all() and value[2] == 0 and a.grad.isfinite().all() and b.grad.isfinite().all()
    assert loss(a[:0], b[:0], "mean") == 0


def test_pisa_ranks_within_objects_and_then_classes():
    ious, objects, terms = torch.rand(40), torch.randint(6, (40,)), torch.rand(40)
    labels = objects % 2
    within = [sum(objects[j] == objects[i] and ious[j] > ious[i] for j in range(40)) for i in range(40)]
    keys = [(int(rank), -iou) for rank, iou in zip(within, ious.tolist())]
    ranks = torch.tensor([sum(labels[j] == labels[i] and keys[j] < keys[i] for j in range(40)) for i in range(40)])
    weights = (0.1 + 0.9 * (1 - ranks / labels.bincount().max())) ** 2
    expected = weights * terms.sum() / (weights * terms).sum()
    assert_near(losses.pisa_weights(ious, objects, labels, terms, bias=0.1), expected, 1e-5)


def test_iou_balanced_weights_keep_the_total():
    ious, terms = torch.rand(20, requires_grad=True), torch.rand(20)
    weights = losses.iou_balanced_weights(ious, terms)
    assert_near((weights * terms).sum(), terms.sum(), 1e-5)
    assert_near(weights / weights[0], (ious / ious[0]) ** 1.5, 1e-5)
    assert not weights.requires_grad


def test_carl_lowers_the_score_of_the_worse_box():
    x = torch.zeros(2, requires_grad=True)
    losses.pisa_regression_loss(x, torch.tensor([0.1, 0.9]), reduction="sum").backward()
    assert x.grad[0] < 0 < x.grad[1]


def test_modules_hold_their_functions_options():
    x, labels, quality = torch.randn(6, 3), torch.randint(3, (6,)), torch.rand(6)
    expected = losses.varifocal_loss(x, labels, 0.5, 1.0, "sum", quality=quality)
    assert losses.VarifocalLoss(0.5, gamma=1.0, reduction="sum")(x, labels, quality=quality) == expected
    balanced = losses.BalancedCrossEntropy(torch.tensor([0.5, 0.25, 0.25])).double()
    assert balanced.frequencies.dtype == torch.float64
    assert_near(balanced(x, labels), losses.balanced_cross_entropy(x, labels, [0.5, 0.25, 0.25]), 1e-6)
    with pytest.raises(TypeError):
        losses.GIoULoss(gamma=2)
