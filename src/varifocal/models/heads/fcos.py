"""FCOS (Tian et al., 2019): every point in a box predicts it, and centerness lowers the outer ones' scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from varifocal import assign, boxes
from varifocal.assign import Truth
from varifocal.losses import giou_loss, iou_loss, prior_bias, sigmoid_cross_entropy
from varifocal.losses.arguments import widened
from varifocal.models.heads.dense import DenseHead, Grid, at, conv, joined, tower
from varifocal.models.heads.objective import ClassLoss, Positives, centerness, weighted_mean

RANGES = (-1, 64), (64, 128), (128, 256), (256, 512), (512, math.inf)  # of the farthest side, per level


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    distances: Tensor  # [B, N, 4], in pixels
    centre_logits: Tensor | None  # [B, N]
    points: Tensor  # [N, 2]
    grid: Grid
    level_sizes: list[int]


class FCOSHead(DenseHead):
    """The first paper's form, or `torchvision`'s: ReLU distances, centerness on the box tower, and GIoU."""

    def __init__(
        self, classes: int, width: int, depth: int, class_loss: ClassLoss, cover: bool, *, torchvision: bool = False
    ) -> None:
        super().__init__()
        self.class_loss, self.cover, self.torchvision = class_loss, cover, torchvision
        self.class_tower = tower(width, depth, bias=torchvision)
        self.box_tower = tower(width, depth, bias=torchvision)
        self.classify = conv(width, classes, bias=prior_bias())
        # Boxes start some 50 px wide, not 2: a short training would be spent growing them.
        self.regress = conv(width, 4, bias=1.0 if torchvision else math.log(25))
        self.scales = None if torchvision else nn.Parameter(torch.ones(len(self.strides)))
        self.centre = None if class_loss.predicts_iou else conv(width, 1)  # the score then does its job

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        for_classes, for_boxes = [self.class_tower(m) for m in maps], [self.box_tower(m) for m in maps]
        outputs = [widened(self.regress(level)) for level in for_boxes]
        if self.scales is None:
            distances = [output.relu() * stride for output, stride in zip(outputs, self.strides)]
        else:
            distances = [(output * self.scales[level]).exp() for level, output in enumerate(outputs)]
        for_centres, grid = for_boxes if self.torchvision else for_classes, Grid(maps, self.strides)
        return Raw(
            joined([self.classify(level) for level in for_classes], self.classify.out_channels),
            joined(distances, 4),
            None if self.centre is None else joined([self.centre(level) for level in for_centres], 1)[..., 0],
            grid.torchvision_points() if self.torchvision else grid.points(0.5),
            grid,
            grid.level_sizes(),
        )

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        return boxes.around(raw.points[places % raw.points.shape[0]], at(raw.distances, places))

    def ranking(self, raw: Raw) -> Tensor:
        if raw.centre_logits is None or not self.torchvision:
            return raw.logits
        return (raw.logits.sigmoid() * raw.centre_logits.sigmoid()[..., None]).sqrt().logit()

    def rescore(self, raw: Raw, places: Tensor, scores: Tensor) -> Tensor:
        if raw.centre_logits is None or self.torchvision:
            return scores
        return scores * at(raw.centre_logits, places).sigmoid()

    def match(self, raw: Raw, truth: Truth) -> Tensor:
        anchors = boxes.around(raw.points, raw.grid.per_location([[4 * s] * 4 for s in self.strides]))
        return assign.fcos(anchors, raw.grid.per_location(RANGES), truth, cover=self.cover)

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, raw.logits.shape[2])
        predicted = self.boxes(raw, positives.places)
        central = centerness(boxes.distances_to_sides(raw.points[positives.locations], positives.boxes))
        box_losses = (giou_loss if self.torchvision else iou_loss)(predicted, positives.boxes)
        terms = {
            "class": self.class_loss(raw.logits, positives, boxes.iou(predicted, positives.boxes), box_losses),
            "box": weighted_mean(box_losses, central),
        }
        if raw.centre_logits is not None:
            guesses = at(raw.centre_logits, positives.places)
            terms["centerness"] = sigmoid_cross_entropy(guesses, central, reduction="sum") / positives.total
        return terms
