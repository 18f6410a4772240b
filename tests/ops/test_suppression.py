import math

import pytest
import torch
import torchvision
from helpers import assert_near, plain_iou, random_boxes
from hypothesis import given
from hypothesis import strategies as st

from varifocal import ops


@given(st.integers(0, 600), st.integers(1, 5), st.sampled_from([0, 0.2, 1 / 3, 0.5, 0.6, 1]), st.booleans())
def test_keeps_what_torchvision_keeps(count, classes, threshold, double):
    torch.manual_seed(count)
    boxes = random_boxes(count, 30, 1, 9).round()  # whole numbers put many IoUs right on the threshold
    boxes, scores, idxs = boxes, torch.randperm(count) - count / 2, torch.randint(classes, (count,))
    boxes, scores = (boxes.double(), scores.double()) if double else (boxes, scores)
    assert torch.equal(ops.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))
    expected = torchvision.ops.batched_nms(boxes, scores, idxs, threshold)
    assert torch.equal(ops.batched_nms(boxes, scores, idxs, threshold), expected)
    assert torch.equal(ops.batched_nms(boxes, scores, idxs, threshold, max_detections=7), expected[:7])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_lowest_index_wins_a_tie_and_nan_never_does(dtype):
    boxes, scores = torch.tensor([[0, 0, 400, 400]] * 40, dtype=dtype), torch.full((40,), 0.5, dtype=dtype)
    assert ops.nms(boxes, scores, 0.5).tolist() == [0]
    scores[0] = math.nan
    assert ops.nms(boxes, scores, 0.5).tolist() == [1]


@pytest.mark.parametrize("wild", [math.nan, math.inf, 1e9, -1e9])
def test_one_wild_box_affects_no_other(wild):
    boxes = torch.tensor(
        [[0, 0, wild, wild], [-9, -9, -1, -1], [-9, -9, -1, -1], [0, 0, 9, 9], [0, 0, 9, 9], [0, 0, 9, 9]]
    )
    idxs = torch.tensor([3, -4, -4, 10**6, 10**6, 3])
    assert ops.batched_nms(boxes, torch.linspace(1, 0.5, 6), idxs, 0.5).tolist() == [0, 1, 3, 5]


@pytest.mark.parametrize("method", ["linear", "gaussian"])
@pytest.mark.parametrize("count", [0, 80])
def test_soft_nms(method, count):
    boxes, scores, idxs = random_boxes(count, 40).double(), torch.rand(count).double(), torch.randint(2, (count,))
    waiting, expected = dict(enumerate(scores.tolist())), {}
    while waiting and max(waiting.values()) >= 0.05:
        best = max(waiting, key=waiting.get)
        expected[best] = waiting.pop(best)
        for other in waiting:
            iou = plain_iou(boxes[best].tolist(), boxes[other].tolist()) * bool(idxs[best] == idxs[other])
            waiting[other] *= math.exp(-(iou**2) / 0.5) if method == "gaussian" else 1 - iou * (iou >= 0.3)
    before = scores.clone()
    kept, decayed = ops.soft_nms(boxes, scores, idxs, method=method, min_score=0.05)
    assert kept.tolist() == list(expected) and torch.equal(scores, before)
    assert_near(decayed, torch.tensor(list(expected.values()), dtype=torch.float64), 1e-12)
    assert torch.equal(ops.soft_nms(boxes, scores, idxs, method=method, min_score=0.05, max_detections=3)[0], kept[:3])


@pytest.mark.parametrize("count", [0, 80])
def test_iou_guided_nms(count):
    boxes, scores, ious, idxs = (
        random_boxes(count, 40),
        torch.rand(count),
        torch.rand(count),
        torch.randint(2, (count,)),
    )
    waiting, expected = ious.argsort(descending=True).tolist(), {}
    while waiting:
        best = waiting[0]
        group = [i for i in waiting if idxs[i] == idxs[best] and plain_iou(boxes[best], boxes[i]) > 0.4]
        expected[best], waiting = scores[group].max().item(), [i for i in waiting if i not in group]
    kept, raised = ops.iou_guided_nms(boxes, scores, ious, 0.4, idxs)
    assert list(zip(kept.tolist(), raised.tolist())) == sorted(expected.items(), key=lambda pair: -pair[1])


def test_bad_arguments_are_refused():
    boxes, scores = random_boxes(3), torch.rand(3)
    for arguments in (boxes[:, :3], scores, 0.5), (boxes, scores[:2], 0.5), (boxes, scores, math.nan):
        with pytest.raises(ValueError):
            ops.nms(*arguments)
