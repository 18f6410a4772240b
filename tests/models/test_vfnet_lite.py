import numpy as np
import pytest
import torch
from helpers import assert_near

import varifocal
from varifocal import boxes
from varifocal.assign import Truth
from varifocal.models.heads import star_sampling, vfnet_lite
from varifocal.models.heads.star_sampling import cells_of, sample_stars
from varifocal.ops import star_conv2d


@pytest.mark.parametrize("farthest", [0.5, 3, 40])
@pytest.mark.parametrize("as_exported", [False, True])
def test_sampled_stars_are_those_of_the_star_convolution(farthest, as_exported, monkeypatch):
    if as_exported:
        monkeypatch.setattr(star_sampling, "_sum_in_bags", star_sampling._sum_by_products)
    maps = [torch.randn(2, 6, 12 >> level, 8 >> level, requires_grad=True) for level in range(3)]
    reaches = [(torch.rand(2, 4, *level.shape[2:]) * farthest).requires_grad_() for level in maps]
    weight = torch.randn(5, 6, 3, 3)

    def flat(levels):
        return torch.cat([level.flatten(2).mT for level in levels], 1)

    images = torch.randint(2, (200,))
    locations = torch.randint(96 + 24 + 6, (200,))
    expected = flat(star_conv2d(level, reach, weight) for level, reach in zip(maps, reaches))[images, locations]
    taps = sample_stars(flat(maps), cells_of(maps, (8, 16, 32)), images, locations, flat(reaches)[images, locations])
    actual = taps @ weight.permute(0, 2, 3, 1).flatten(1).T
    assert_near(actual, expected, 1e-5)
    grads = (torch.autograd.grad(result.square().sum(), maps + reaches) for result in (actual, expected))
    for ours, theirs in zip(*grads):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("weight", [0, 0.2])
def test_a_score_blends_the_logits_of_the_star_and_the_gate(weight):
    network = varifocal.create(num_classes=2, backbone="test_resnet", pretrained=False, gate_weight=weight).eval()
    torch.nn.init.normal_(network.head.propose.weight[4], std=10)
    images = torch.randn(1, 3, 64, 64)  # so few locations that all pass the gate
    truth = Truth.of([torch.tensor([[8.0, 8, 40, 40]])], [torch.tensor([0])])
    logits = torch.lerp(network.diagnose(images, truth).logits, network(images).gate, weight)
    scores = network.detect(images, 0.0, 1000).scores
    assert_near(scores.flatten().sort().values, logits.sigmoid().flatten().sort().values, 1e-5)


def dots(cells, share, rng):
    """A square image with a small bright object in that share of its 16 px cells."""
    pixels = rng.integers(0, 60, (16 * cells, 16 * cells, 3), np.uint8)
    corners = 16 * np.argwhere(rng.random((cells, cells)) < share)
    corners += rng.integers(1, 6, corners.shape)
    for left, top in corners:
        pixels[top : top + 10, left : left + 10] = 230
    return pixels, torch.from_numpy(np.hstack([corners, corners + 10])).float()


def test_a_thousand_small_objects_all_pass_the_gate(monkeypatch):
    rng = np.random.default_rng(0)
    network = varifocal.create(num_classes=1, backbone="test_resnet", pretrained=False, width=16)
    network.mean = (128,) * 3
    network.std = (64,) * 3
    optimizer = torch.optim.Adam(network.parameters(), 4e-3, fused=True)
    for step in range(120):
        pixels, true_boxes = zip(*(dots(4, share, rng) for share in (0.3, 0.6, 1, 1)))
        images = (torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) - 128.0) / 64
        optimizer.zero_grad()
        sum(network.loss(images, Truth.of(true_boxes, [each[:, 0] * 0 for each in true_boxes])).values()).backward()
        optimizer.param_groups[0]["lr"] = 4e-3 * min(1, (120 - step) / 60)
        optimizer.step()

    pixels, true_boxes = dots(32, 0.97, rng)
    detector = varifocal.Detector.from_network(network, ["dot"], 512)

    def recall():
        found = torch.from_numpy(detector.predict(pixels, threshold=0.3, max_detections=2000).boxes)
        return (boxes.iou(true_boxes[:, None], found).amax(1) > 0.5).float().mean()

    gated = recall()
    monkeypatch.setattr(vfnet_lite, "GATE_SHARE", 1)
    assert len(true_boxes) > 980 and gated >= recall() > 0.95
