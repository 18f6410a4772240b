import pytest
import torch
from helpers import assert_near
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.ops import sigmoid_focal_loss

from varifocal.assign import Truth
from varifocal.models.heads import centernet
from varifocal.models.heads.class_losses import CLASS_LOSSES
from varifocal.models.heads.positives import Positives

TRUTH = Truth.of([torch.tensor([[0.0, 0, 9, 9]] * 2)], [torch.tensor([1, 0])])
POSITIVES = Positives.of(torch.tensor([[0, 0, 1, -1, -1, -1, -1, -2]]), TRUTH, 2)
TARGETS = one_hot(torch.tensor([1, 1, 0, 2, 2, 2, 2]), 3)[:, :2].float()
IOUS = torch.tensor([0.9, 0.6, 0.7])


def test_balanced_cross_entropy_weights_locations_by_their_class():
    logits = torch.randn(1, 8, 2)
    weights = torch.tensor([1 / 2, 1 / 2, 1] + [1 / 4] * 4)
    terms = binary_cross_entropy_with_logits(logits[0, :7], TARGETS, reduction="none").sum(1)
    assert_near(
        CLASS_LOSSES["balanced-ce"](logits, POSITIVES, IOUS, IOUS), (terms * weights / weights.mean()).sum() / 3, 1e-5
    )


@pytest.mark.parametrize("name, emphasis", [("iou-balanced", IOUS**1.5), ("pisa", torch.tensor([1, 0.25, 1]))])
def test_reweighting_moves_gradient_between_true_classes_only(name, emphasis):
    logits = torch.randn(1, 8, 2, requires_grad=True)
    terms = sigmoid_focal_loss(logits[0, :7], TARGETS)
    true = terms[TARGETS == 1]
    expected = terms[TARGETS == 0].sum() + (true * emphasis * (true.sum() / (true * emphasis).sum()).detach()).sum()
    found = CLASS_LOSSES[name](logits, POSITIVES, IOUS, torch.zeros(3))
    assert_near(*(torch.autograd.grad(loss, logits)[0] for loss in (found, expected / 3)), 1e-4)


def test_centernet_heatmaps_are_cut_gaussians_merged_by_maximum():
    cells = torch.tensor([[1, 1], [3, 2]])
    radii = centernet._radii(torch.tensor([[10.0, 10], [12, 20]]))
    assert radii.tolist() == [2, 4]
    y, x = torch.meshgrid(torch.arange(6), torch.arange(9), indexing="ij")
    bumps = [
        torch.exp(-((x - cx) ** 2 + (y - cy) ** 2) / (2 * ((2 * r + 1) / 6) ** 2))
        * (torch.maximum(abs(x - cx), abs(y - cy)) <= r)
        for (cx, cy), r in zip(cells, radii)
    ]
    heatmap = centernet._heatmap((1, 6, 9, 1), TRUTH._replace(labels=torch.tensor([0, 0])), cells, radii, 6)
    assert_near(heatmap.view(6, 9), torch.maximum(*bumps), 1e-6)
