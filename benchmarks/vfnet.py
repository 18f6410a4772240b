"""`vfnet` on ResNet-50 and one image, beside the same weights run with the usual parts.

The usual parts are `deform_conv2d` at every cell, eager losses on dense targets and torchvision's NMS.

python benchmarks/vfnet.py [--height 800] [--width 1088]
"""

import argparse

import numpy as np
import torch
import torchvision
from operators import deformable_star, eager_varifocal
from timing import describe, heading, race, ratio, row

import varifocal
from varifocal import assign, boxes
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig, Preprocessing
from varifocal.inference.preprocessing import to_batch
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.heads.grid import Grid, flatten_levels


def usual_forward(network, images):
    head = network.head
    maps = network.neck(network.backbone(images))
    outputs = []
    for level, (features, stride) in enumerate(zip(maps, head.strides)):
        for_boxes = head.box_tower(features)
        first = 8 * stride * (head.scales[level] * head.regress(head.box_block(for_boxes))).exp()
        star = (0.9 * first.detach() + 0.1 * first) / stride
        change = head.refine(deformable_star(for_boxes, star, head.refine_star.weight).relu())
        logits = head.classify(deformable_star(head.class_tower(features), star, head.class_star.weight).relu())
        outputs.append((logits, first, first.detach() * (head.refine_scales[level] * change).exp()))
    grid = Grid(maps, head.strides)
    logits, first, refined = (flatten_levels(levels, levels[0].shape[1])[0] for levels in zip(*outputs))
    return grid, logits, boxes.distance2bbox(grid.points(), first), boxes.distance2bbox(grid.points(), refined)


def usual_loss(network, images, truth):
    grid, logits, first, refined = usual_forward(network, images)
    matched = assign.atss(grid.squares(8), grid.level_sizes(), truth)[0]
    positive = matched >= 0
    total = 0
    wanted = truth.boxes[matched[positive]]
    for weight, predicted in (1.5, first[positive]), (2.0, refined[positive]):
        iou = boxes.iou(predicted.detach(), wanted).clamp(min=1e-6)
        total += (
            weight * (iou * torchvision.ops.generalized_box_iou_loss(predicted, wanted)).sum() / iou.sum().clamp(min=1)
        )
    targets = torch.zeros_like(logits)
    targets[positive, truth.labels[matched[positive]]] = iou
    return total + eager_varifocal(logits, targets, 2) / positive.sum()


@torch.inference_mode()
def usual_predict(network, pixels, preprocessing):
    grid, logits, _, refined = usual_forward(network, torch.from_numpy(to_batch([pixels], preprocessing)))
    levels = []
    for scores, corners in zip(logits.sigmoid().split(grid.level_sizes()), refined.split(grid.level_sizes())):
        pairs = (scores > 0.05).nonzero()
        best, order = scores[scores > 0.05].topk(min(1000, len(pairs)))
        levels.append((corners[pairs[order, 0]], best, pairs[order, 1]))
    corners, scores, labels = map(torch.cat, zip(*levels))
    corners = torchvision.ops.clip_boxes_to_image(corners, pixels.shape[:2])
    return corners[torchvision.ops.batched_nms(corners, scores, labels, 0.6)[:100]]


def report(job, calls):
    ours, usual = race(calls, "cpu", rounds=3)
    row(job, ours / 1000, usual / 1000, ratio(usual, ours))


def time_training(network, pixels, preprocessing):
    images = torch.from_numpy(to_batch([pixels], preprocessing))
    side = min(pixels.shape[:2])
    corners = 0.6 * side * torch.rand(10, 2)
    sizes = 20 + 0.35 * side * torch.rand(10, 2)
    truth = assign.Truth.of([torch.cat([corners, corners + sizes], 1)], [torch.arange(10)])
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    steps = [
        lambda: torch.autograd.grad(sum(network(images, truth).values()), trained),
        lambda: torch.autograd.grad(usual_loss(network, images, truth), trained),
    ]
    ours, usual = (torch.cat([grad.flatten() for grad in step()]) for step in steps)
    assert (ours - usual).norm() < 1e-3 * usual.norm()
    report("Forward and backward", steps)


def time_prediction(network, pixels, preprocessing):
    metadata = ModelMetadata(
        [str(i) for i in range(80)], list(range(80)), preprocessing, PostprocessConfig("greedy", 0.6, 0.05)
    )
    detector = varifocal.Detector(TorchRunner(network.eval()), metadata)
    calls = [lambda: detector.predict(pixels, threshold=0).boxes, lambda: usual_predict(network, pixels, preprocessing)]
    ours, usual = (np.asarray(call()) for call in calls)
    assert len(ours) == len(usual) > 0
    assert abs(ours[:, None] - usual).max(2).min(1).max() < 0.01
    report("Predict", calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=800)
    parser.add_argument("--width", type=int, default=1088)
    options = parser.parse_args()
    torch.manual_seed(0)
    describe("cpu")
    network = varifocal.create("vfnet", backbone="resnet50", num_classes=80, pretrained=False)
    network.backbone.freeze(trained=True)
    network.head.classify.weight.data *= 6  # so that some thousands of candidates pass the threshold
    pixels = np.random.default_rng(0).integers(0, 256, (options.height, options.width, 3), np.uint8)
    preprocessing = Preprocessing(max(pixels.shape), network.backbone.mean, network.backbone.std)
    heading(
        f"vfnet, ResNet-50, one {options.height}x{options.width} image", "Job", "Ours, s", "Usual parts, s", "Ratio"
    )
    time_training(network, pixels, preprocessing)
    time_prediction(network, pixels, preprocessing)
