import statistics
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, plain_iou, python, random_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from varifocal import assign, boxes
from varifocal.assign import BACKGROUND, IGNORED, Truth, matching
from varifocal.models.heads.grid import Grid

STRIDES = 8, 16, 32, 64
GRID = Grid([torch.empty(1, 1, 64 // s, -(-96 // s)) for s in STRIDES], STRIDES)  # its last level has two cells
ANCHORS, POINTS = GRID.squares(8), GRID.points().tolist()
RANGES = GRID.per_location([(-1, 16), (16, 32), (32, 64), (64, 1e9)])
LOGITS = torch.randn(2, len(POINTS), 3, generator=torch.Generator().manual_seed(0))
PREDICTED = boxes.distance2bbox(GRID.points(), 5 + 20 * LOGITS.sigmoid()[..., [0, 1, 2, 0]])
RULES = {
    "atss": lambda truth, cover: assign.atss(ANCHORS, GRID.level_sizes(), truth, cover=cover),
    "max_iou": lambda truth, cover: assign.max_iou(GRID.squares(3), truth, cover=cover),
    "fcos": lambda truth, cover: assign.fcos(ANCHORS, RANGES, truth, cover=cover),
    "task_aligned": lambda truth, cover: assign.task_aligned(ANCHORS, LOGITS, PREDICTED, truth, cover=cover),
}


def sides(location, box):
    x, y = POINTS[location]
    return x - box[0], y - box[1], box[2] - x, box[3] - y


def claims_of(rule, box, label, image):
    """One object's claims, {location: strength}, straight from the papers."""
    everywhere = range(len(POINTS))
    if rule == "atss":
        near, start = [], 0
        for size in GRID.level_sizes():
            level = sorted(
                range(start, start + size), key=lambda i: np.hypot(*np.subtract(*np.split(np.array(sides(i, box)), 2)))
            )
            near, start = near + level[:9], start + size
        ious = {i: plain_iou(ANCHORS[i].tolist(), box) for i in near}
        bar = statistics.mean(ious.values()) + statistics.stdev(ious.values())
        return {i: iou for i, iou in ious.items() if iou >= bar and min(sides(i, box)) > 0.01}
    if rule == "fcos":
        fitting = [
            i for i in everywhere if min(sides(i, box)) > 0 and RANGES[i, 0] <= max(sides(i, box)) <= RANGES[i, 1]
        ]
        return dict.fromkeys(fitting, -(box[2] - box[0]) * (box[3] - box[1]))
    if rule == "max_iou":
        ious = [plain_iou(anchor, box) for anchor in GRID.squares(3).tolist()]
        best = max(ious) - 1e-9
        return {i: iou + (iou >= best) for i, iou in enumerate(ious) if iou >= min(0.4, best)}
    ious = [plain_iou(guess, box) for guess in PREDICTED[image].tolist()]
    best = sorted(everywhere, key=lambda i: -LOGITS[image, i, label].sigmoid().item() * ious[i] ** 6)[:13]
    return {i: ious[i] for i in best if ious[i] > 0 and min(sides(i, box)) > 0}


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=10)
@given(counts=st.tuples(st.integers(0, 6), st.integers(0, 6)), pairs=st.sampled_from([300, 10**6]))
def test_follows_the_published_rule(monkeypatch, rule, counts, pairs):
    monkeypatch.setattr(matching, "PAIRS_AT_ONCE", pairs)
    torch.manual_seed(counts[0] * 7 + counts[1])
    truth = Truth.of([random_boxes(n, 40, 6, 50) for n in counts], [torch.randint(3, (n,)) for n in counts])
    expected, strongest = torch.full((2, len(POINTS)), BACKGROUND), {}
    for index, (box, label, image) in enumerate(zip(*(column.tolist() for column in truth[:3]))):
        for location, strength in claims_of(rule, box, label, image).items():
            if strength > strongest.get((image, location), -1e9):
                strongest[image, location] = strength
                expected[image, location] = IGNORED if rule == "max_iou" and strength < 0.5 else index
    assert torch.equal(RULES[rule](truth, False), expected)


@pytest.mark.parametrize("rule", RULES)
def test_every_object_gets_a_positive(rule):
    hard = torch.tensor(
        [[5, 5, 11, 11], [1, 1, 3, 3], [20, 20, 60, 60], [20, 20, 60, 60.1], [2, 41, 90, 43]] + [[70, 9, 75, 14]] * 20
    )
    matched = RULES[rule](Truth.of([hard[:0], hard], [torch.zeros(0), torch.zeros(25)]), True)
    assert set(matched[0].tolist()) == {BACKGROUND} and set(matched[1].tolist()) >= set(range(25))
    assert min(sides((matched[1] == 0).nonzero()[0].item(), hard[0].tolist())) > -8


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_refused(label):
    truth = Truth.of([random_boxes(1), random_boxes(1)], [torch.tensor([0]), torch.tensor([label])])
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        RULES["task_aligned"](truth, True)


def test_a_crowd_is_neither_object_nor_background():
    box, crowd = torch.tensor([[10.0, 10, 40, 40]]), torch.tensor([[0.0, 0, 50, 60]])
    plain, matched = (RULES["atss"](Truth.of([box], [torch.zeros(1)], crowds=c), True)[0] for c in (None, [crowd]))
    within = torch.tensor([min(sides(i, crowd[0])) > 0 for i in range(len(POINTS))])
    assert torch.equal(matched, torch.where(within & (plain < 0), IGNORED, plain))


def test_atss_matches_mmdetection():
    saved = np.load(ROOT / "tests/reference/atss.npz")
    cases = [key.split(".")[0] for key in saved if key.endswith("order_independent") and saved[key]]
    truth = Truth.of(*([torch.from_numpy(saved[f"{case}.{key}"]) for case in cases] for key in ("boxes", "labels")))
    matched = assign.atss(torch.from_numpy(saved["anchors"]), saved["level_hw"].prod(1).tolist(), truth, cover=False)
    assert len(cases) == 10
    for image, case in enumerate(cases):
        own = torch.where(matched[image] < 0, -1, matched[image] - (truth.images < image).sum())
        assert own.tolist() == saved[f"{case}.matched_gt"].tolist(), case


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of kilobytes")
def test_a_thousand_objects_take_little_memory():
    script = """
import resource, torch
from varifocal import assign
from varifocal.models.heads.anchors import nine_per_cell
from varifocal.models.heads.grid import Grid
strides = 8, 16, 32, 64, 128
grid = Grid([torch.empty(1, 1, -(-800 // s), -(-1344 // s)) for s in strides], strides)
corners, anchors = torch.rand(1000, 2) * 700, grid.squares(8)
truth = assign.Truth.of([torch.cat([corners, corners + 2 + torch.rand(1000, 2) ** 3 * 600], 1)], [torch.zeros(1000)])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assign.atss(anchors, grid.level_sizes(), truth)
assign.max_iou(nine_per_cell(grid), truth)
assign.fcos(anchors, grid.per_location([(0, 1e9)] * 5), truth)
assign.task_aligned(anchors, torch.zeros(1, len(anchors), 1), anchors[None], truth)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""
    assert int(python("-c", script).stdout) < 1000
