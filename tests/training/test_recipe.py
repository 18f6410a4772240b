"""The parts that make a short training go far."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_near, batches_of, plain_iou, random_boxes, write, write_image
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import varifocal
from varifocal.data.sizing import suitable_size
from varifocal.kernels.nms_numba import voted
from varifocal.models.depthwise import Depthwise, speed_up_depthwise
from varifocal.training.muon import Muon

CPU = torch.device("cpu")


@given(st.sampled_from([1, 3, 4, 7]), st.integers(1, 3), st.integers(0, 4), st.integers(7, 12), st.booleans())
def test_depthwise_gradients_are_pytorchs(kernel, stride, padding, width, half):
    layer = nn.Conv2d(19, 19, kernel, stride, padding, groups=19)
    plain, features = copy.deepcopy(layer).double(), torch.randn(3, 19, 8, width, requires_grad=True)
    speed_up_depthwise(layer)
    with torch.autocast("cpu", torch.bfloat16, enabled=half), torch.backends.mkldnn.flags(enabled=not half):
        out = layer(features)
        grad = torch.randn_like(out)
        ours = torch.autograd.grad(out, [features, *layer.parameters()], grad)
    theirs = torch.autograd.grad(plain(features.double()), [features, *plain.parameters()], grad.double())
    assert isinstance(layer, Depthwise)
    for pair in zip(ours, theirs):
        assert_near(*pair, 2e-2 if half else 1e-5)


@pytest.mark.parametrize("shape", [(32, 64), (96, 40), (48, 32, 3, 3)])
def test_muon_steps_against_the_gradients_singular_vectors(shape):
    weights = [nn.Parameter(torch.zeros(shape)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.randn(shape) * torch.linspace(0.2, 5, shape[0]).view(-1, *[1] * (len(shape) - 1))
    Muon([{"params": weights, "lr": 1, "weight_decay": 0}]).step()
    for weight in weights:
        left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        assert torch.cosine_similarity(-weight.flatten(), (left @ right).flatten(), 0) > 0.97
        assert 0.15 < weight.square().mean().sqrt() < 0.25


def test_votes_follow_their_formula():
    boxes, scores, labels = random_boxes(200, 30, 30, 50).numpy(), torch.rand(200).numpy(), np.arange(200) % 2
    for index, mean in enumerate(voted(boxes, scores, labels, np.arange(20), 0.5, 0.5)):
        nearness = np.array([max(plain_iou(boxes[index], box) - 0.5, 0) for box in boxes])
        weights = nearness * (scores - scores[index] / 2).clip(0) * (labels == labels[index])
        assert mean == pytest.approx(np.average(boxes, 0, weights), abs=1e-3)


def split_of(folder, size, rows):
    for name in {row.split(",")[0] for row in rows}:
        write_image(folder / name, size)
    write(folder / "labels.csv", "\n".join(["file,class,xmin,ymin,xmax,ymax", *rows]))
    return varifocal.load_dataset(folder).splits["train"]


@pytest.mark.parametrize(("box", "size", "crops"), [("700,300,708,308", 1024, {128}), ("10,10,1010,760", 256, {256})])
def test_tiny_and_huge_objects_are_both_taught(tmp_path, box, size, crops):
    split = split_of(tmp_path, (1024, 768), [f"{i}.jpg,a,{box}" for i in range(2)])
    assert abs(suitable_size(split) - size) <= 128
    batches = batches_of(split, size, batch_size=8, crop=128)
    seen = [batches.get(step, range(8)) for step in range(10)]
    assert {batch.pixels.shape[2] for batch in seen} == crops
    assert sum(len(batch.truth.boxes) for batch in seen) >= 64


def test_a_device_gets_the_same_images_as_a_cpu(tmp_path):
    split = split_of(tmp_path, (100, 70), [f"{i}.jpg,a,5,5,30,30" for i in range(2)])
    batch = batches_of(split, 96, batch_size=8, crop=96).get(0, range(8))
    assert batch.pixels.dtype == torch.uint8 and batch.regions[:, :2].any()
    assert torch.equal(batch._looked_up_on(CPU), batch._looked_up_by_opencv())


def test_rare_classes_are_shown_more_and_processes_share_one_batch(tmp_path):
    rows = [f"{i}.jpg,common,{x},0,{x + 9},9" for i in range(20) for x in range(0, 200, 10)]
    split = split_of(tmp_path, (256, 64), [*rows, *(f"20.jpg,rare,{x},0,{x + 9},9" for x in range(0, 200, 10))])
    batches = batches_of(split, 256, batch_size=8, crop=64)
    paths = [path for step in range(60) for path in batches.get(step, range(8)).paths]
    assert len(set(paths)) == 21 and paths.count(str(tmp_path / "20.jpg")) > 1.7 * len(paths) / 21
    halves = [batches.get(5, slots).images(CPU) for slots in (range(4), range(4, 8))]
    assert torch.equal(torch.cat(halves), batches.get(5, range(8)).images(CPU))
