"""The published head against MMDetection's numbers."""

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_near

import varifocal
from varifocal.assign import Truth
from varifocal.inference.importing import rename_mmdetection
from varifocal.inference.metadata import PostprocessConfig
from varifocal.inference.preprocessing import Prepared
from varifocal.inference.torch_runner import per_image, suppress
from varifocal.losses import giou_loss
from varifocal.models.heads.assignment import choose_assigner
from varifocal.models.heads.class_losses import CLASS_LOSSES
from varifocal.models.heads.grid import flatten_levels
from varifocal.models.heads.vfnet import VarifocalHead


@pytest.fixture(scope="module")
def saved():
    return {key: torch.from_numpy(value) for key, value in np.load(ROOT / "tests/reference/vfnet_head.npz").items()}


def under_our_names(saved, prefix):
    theirs = {key.replace(prefix, "bbox_head."): value for key, value in saved.items() if key.startswith(prefix)}
    return {name.removeprefix("head."): value for name, value in rename_mmdetection(theirs)[0].items()}


def forward(saved, dtype=torch.float32):
    head = VarifocalHead(5, 32, 3, CLASS_LOSSES["varifocal"], giou_loss, choose_assigner("atss", cover=False)).to(dtype)
    head.load_state_dict(under_our_names(saved, "state."))
    maps = [saved[f"feat.{level}"].to(dtype, copy=True).requires_grad_() for level in range(5)]
    return head, maps, head(maps)


def truth_of(saved, scenario):
    columns = [[saved[f"gt.{image}.{key}"] for image in range(2)] for key in ("boxes", "labels")]
    for column, key in zip(columns, ("boxes", "labels")):
        column[0] = saved[f"oversize.gt_{key}"] if scenario == "oversize" else column[0]
        for image in {"last_empty": [1], "all_empty": [0, 1]}.get(scenario, []):
            column[image] = column[image][:0]
    return Truth.of(*columns, padded_sizes=saved["padded.pad_hw"].flip(1) if scenario == "padded" else None)


def test_outputs(saved):
    head, _, raw = forward(saved)
    refined = head.refined_distances(raw, torch.arange(2 * 1706)).view(2, -1, 4)
    for name, ours in {"cls_logits": raw.logits, "dist_init": raw.distances, "dist_refined": refined}.items():
        for level, part in enumerate(ours.split(raw.level_sizes, 1)):
            assert_near(part, flatten_levels([saved[f"{name}.{level}"]], ours.shape[2]), 1e-4)


@pytest.mark.parametrize("scenario", ["main", "padded", "last_empty", "all_empty", "oversize"])
def test_losses(saved, scenario):
    (head, _, raw) = forward(saved)
    truth = truth_of(saved, scenario)
    assert torch.equal(head.match(raw, truth).labels, saved[f"{scenario}.labels"])
    for ours, theirs in zip(head.loss(raw, truth).values(), ("cls", "bbox", "bbox_rf"), strict=True):
        assert_near(ours, saved[f"{scenario}.loss_{theirs}"], 1e-4)


def test_gradients(saved):
    # One ReLU's input is within float32 rounding of 0, so in float32 its gradient depends on the CPU.
    head, maps, raw = forward(saved, torch.float64)
    sum(head.loss(raw, truth_of(saved, "main")).values()).backward()
    for level, features in enumerate(maps):
        assert_near(features.grad, saved[f"grad.feat.{level}"], 1e-4)
    expected = under_our_names(saved, "grad.state.")
    for name, parameter in head.named_parameters():
        assert_near(parameter.grad, expected[name], 1e-4)


@pytest.mark.parametrize("case", ["det", "det_tight"])
@torch.no_grad()
def test_detections(saved, case):
    head, _, raw = forward(saved)
    settings = PostprocessConfig(
        "greedy", *(saved[f"{case}.{k}"].item() for k in ("iou_thr", "score_thr", "max_per_img", "nms_pre"))
    )
    batch = [Prepared(np.empty((*size, 3)), size[::-1]) for size in saved["image_hw"].tolist()]
    predictions = head.decode(raw, settings.min_score, settings.per_level)
    for image, own in enumerate(per_image(predictions, batch, settings, settings.min_score)):
        _, (our_boxes, scores, our_labels) = suppress(own, settings)
        boxes = saved[f"{case}.{image}.boxes"]
        labels = saved[f"{case}.{image}.labels"]
        gaps = (torch.tensor(our_boxes)[:, None] - boxes).abs().amax(2) + (torch.tensor(our_labels)[:, None] != labels)
        assert gaps.amin(0).max() < 0.01 and gaps.amin(1).max() < 0.01
        assert_near(scores, saved[f"{case}.{image}.scores"], 1e-4)


def test_has_the_published_number_of_parameters():
    network = varifocal.create("vfnet", backbone="resnet50", num_classes=80, pretrained=False)
    assert sum(parameter.numel() for parameter in network.parameters()) == 32_891_554
