"""The other losses, NMS variants and assigners, small and large, each beside its peer or its plain formula.

python benchmarks/other_operators.py
"""

from functools import partial
from itertools import accumulate

import torch
import torchvision
from timing import describe, heading, race, ratio, row
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchvision.models.detection._utils import Matcher

from varifocal import assign, boxes, losses, ops
from varifocal.models.heads.anchors import nine_per_cell
from varifocal.models.heads.grid import Grid

entropy = partial(binary_cross_entropy_with_logits, reduction="none")


def random_boxes(count, extent=(1333, 800)):
    corners = torch.rand(count, 2) * (torch.tensor(extent) - 120)
    return torch.cat([corners, corners + 10 + 110 * torch.rand(count, 2)], 1)


def class_losses(rows, classes):
    x, labels = (torch.randn(rows, classes) - 3).requires_grad_(), torch.randint(classes, (rows,))
    q = one_hot(labels, classes) * torch.rand(rows, 1) * (torch.rand(rows, 1) < 0.02)
    shares = losses.class_frequencies(labels, classes)

    def plain_gaussian():
        p = x.sigmoid()
        return -torch.where(q == 1, (1 - p) ** 2 * p.log(), (1 - q) ** 4 * p**2 * (1 - p).log())

    def plain_softmax_focal():
        loss = cross_entropy(x, labels, reduction="none")
        return (1 - (-loss).exp()) ** 2 * loss

    return x, {
        "sigmoid_cross_entropy": ((x, q), "PyTorch", lambda: entropy(x, q)),
        "quality_focal_loss": ((x, q), "formula", lambda: (q - x.sigmoid()) ** 2 * entropy(x, q)),
        "matchability_aware_loss": (
            (x, q),
            "formula",
            lambda: torch.where(q > 0, 1, x.detach().sigmoid() ** 1.5) * entropy(x, q**1.5),
        ),
        "gaussian_focal_loss": ((x, q), "formula", plain_gaussian),
        "cross_entropy": ((x, labels), "PyTorch", lambda: cross_entropy(x, labels, reduction="sum")),
        "balanced_cross_entropy": (
            (x, labels, shares),
            "PyTorch",
            lambda: cross_entropy(x, labels, 1 / (shares + 1e-6), reduction="sum"),
        ),
        "softmax_focal_loss": ((x, labels), "formula", plain_softmax_focal),
    }


def box_losses(count):
    true = random_boxes(count)
    x, bins, y = (true + 3 * torch.rand(count, 4)).requires_grad_(), torch.randn(count, 17), 16 * torch.rand(count)
    peers = {"giou_loss": "generalized", "diou_loss": "distance", "ciou_loss": "complete"}
    yield (
        x,
        {
            name: ((x, true), "torchvision", partial(getattr(torchvision.ops, f"{peer}_box_iou_loss"), x, true))
            for name, peer in peers.items()
        },
    )

    def plain_distribution():
        below = y.long()
        return sum(cross_entropy(bins, below + i, reduction="none") * (1 - (y - below - i).abs()) for i in (0, 1))

    yield bins.requires_grad_(), {"distribution_focal_loss": ((bins, y), "formula", plain_distribution)}


def loss_pairs(large):
    for x, cases in class_losses(*((3_001, 1203) if large else (8_400, 20))), *box_losses(200_000 if large else 500):
        for name, (arguments, peer, theirs) in cases.items():
            calls = partial(getattr(losses, name), *arguments, reduction="sum"), theirs
            yield name, peer, [lambda call=call, x=x: torch.autograd.grad(call().sum(), x) for call in calls]


def plain_soft_nms(corners, scores):
    while len(scores):
        best = scores.argmax()
        scores = scores * (-(torchvision.ops.box_iou(corners[best, None], corners)[0] ** 2) / 0.5).exp()
        scores[best] = 0
        corners, scores = corners[scores >= 0.001], scores[scores >= 0.001]


def other_pairs(large):
    count = 5000 if large else 300
    corners, scores, ious = random_boxes(count), torch.rand(count), torch.rand(count)
    yield "soft_nms", "formula", [partial(soften, corners, scores) for soften in (ops.soft_nms, plain_soft_nms)]
    guided = partial(ops.iou_guided_nms, corners, scores, ious, 0.5)
    yield "iou_guided_nms", "torchvision's plain NMS", [guided, partial(torchvision.ops.nms, corners, ious, 0.5)]

    strides, objects = (8, 16, 32, 64, 128), random_boxes(1000 if large else 10)
    grid = Grid([torch.empty(1, 1, -(-800 // s), -(-1344 // s)) for s in strides], strides)
    truth, squares, nine = assign.Truth.of([objects], [torch.zeros(len(objects))]), grid.squares(8), nine_per_cell(grid)
    match = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    calls = [partial(assign.max_iou, nine, truth), lambda: match(torchvision.ops.box_iou(objects, nine))]
    yield "assign.max_iou", "torchvision", calls
    ranges = grid.per_location([(0, 64), (64, 128), (128, 256), (256, 512), (512, 1e9)])
    predicted = boxes.distance2bbox(grid.points(), 40 * torch.rand(1, len(squares), 4))
    logits, points, sizes = torch.randn(1, len(squares), 1), grid.points(), grid.level_sizes()

    def sides():
        return boxes.distances_to_sides(points, objects[:, None])

    def strongest(claims):
        strength, winner = claims.max(0)
        return winner.where(strength > 0, -1)

    def plain_atss():
        iou, distance = torchvision.ops.box_iou(objects, squares), torch.cdist(boxes.centres(objects), points)
        levels = zip(distance.split(sizes, 1), accumulate(sizes, initial=0))
        near = torch.cat([level.topk(9, largest=False).indices + start for level, start in levels], 1)
        own, within = iou.gather(1, near), boxes.distances_to_sides(points[near], objects[:, None]).amin(2) > 0.01
        passes = within & (own >= (own.mean(1) + own.std(1))[:, None])
        return strongest(torch.zeros_like(iou).scatter_(1, near, own * passes))

    def plain_fcos():
        reach = (distances := sides()).amax(2)
        fits = (distances.amin(2) > 0) & (reach >= ranges[:, 0]) & (reach <= ranges[:, 1])
        return strongest(fits / boxes.area(objects)[:, None])

    def plain_task_aligned():
        iou = torchvision.ops.box_iou(objects, predicted[0])
        best = (logits[0].T[truth.labels].sigmoid() * iou**6).topk(13).indices
        within = boxes.distances_to_sides(points[best], objects[:, None]).amin(2) > 0
        return strongest(torch.zeros_like(iou).scatter_(1, best, iou.gather(1, best) * within))

    for ours, plain in (
        (partial(assign.atss, squares, sizes, truth), plain_atss),
        (partial(assign.fcos, squares, ranges, truth), plain_fcos),
        (partial(assign.task_aligned, squares, logits, predicted, truth), plain_task_aligned),
    ):
        assert (ours(cover=False)[0] != plain()).float().mean() < 0.01  # they break ties differently
        yield f"assign.{ours.func.__name__}", "formula", [ours, plain]


if __name__ == "__main__":
    torch.manual_seed(0)
    describe("cpu")
    heading("Other operators", "Function", "Beside", "Small, ms", "Ratio", "Large, ms", "Ratio")
    for pairs in loss_pairs, other_pairs:
        for (name, peer, small), (_, _, large) in zip(pairs(False), pairs(True)):
            times = race(small, "cpu", rounds=15), race(large, "cpu", seconds=0.3, rounds=3)
            row(f"`{name}`", peer, *(cell for ours, theirs in times for cell in (ours, ratio(theirs, ours))))
