"""FCOS (Tian et al., 2019): every point in a box predicts it, and centerness lowers the outer ones' scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.contract import Diagnostics, Predictions
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads.assignment import Assigner, Locations
from varifocal.models.heads.box_losses import BoxLoss
from varifocal.models.heads.building import Parts, dense_builder
from varifocal.models.heads.centerness import centerness_loss, centerness_targets, with_centerness
from varifocal.models.heads.class_losses import ClassLoss
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import Grid, flatten_levels, gather_rows, gather_shared
from varifocal.models.heads.layers import conv, tower
from varifocal.models.heads.positives import Positives, weighted_mean

SHAPES = (64, 1), (128, 2), (256, 4)  # width and depth, for a small, a middling and a large backbone
ANCHOR_SIDE = 8  # in strides; only assigners use these anchors
FIRST_REACH = 25  # pixels to an untrained box's sides. The paper's 1 would spend a short training on growing them.


class HeadOutputs(NamedTuple):
    logits: Tensor  # [B, N, C]
    distances: Tensor  # [B, N, 4], in pixels
    centerness_logits: Tensor | None  # [B, N]
    points: Tensor  # [N, 2]
    grid: Grid
    level_sizes: list[int]


class FCOSHead(DenseHead):
    """The first paper's form."""

    def __init__(
        self, num_classes: int, width: int, depth: int, class_loss: ClassLoss, box_loss: BoxLoss, assigner: Assigner
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.box_loss = box_loss
        self.assigner = assigner
        self.add_layers(width, depth)
        self.centre = None if class_loss.predicts_iou else conv(width, 1)  # the score then does its job

    def add_layers(self, width: int, depth: int) -> None:
        self.class_tower = tower(width, depth)
        self.box_tower = tower(width, depth)
        self.classify = conv(width, self.num_classes, bias=prior_bias())
        self.regress = conv(width, 4, bias=math.log(FIRST_REACH))
        self.scales = nn.Parameter(torch.ones(len(self.strides)))

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        class_maps = [self.class_tower(level) for level in maps]
        logits = flatten_levels([self.classify(level) for level in class_maps], self.num_classes)
        distances = []
        for level, features in enumerate(maps):
            log_distances = upcast(self.regress(self.box_tower(features))) * self.scales[level]
            distances.append(log_distances.exp())
        grid = Grid(maps, self.strides)
        centerness_logits = self.centerness_logits(class_maps)
        return HeadOutputs(
            logits, flatten_levels(distances, 4), centerness_logits, grid.points(0.5), grid, grid.level_sizes()
        )

    def centerness_logits(self, maps: Sequence[Tensor]) -> Tensor | None:
        if self.centre is None:
            return None
        return flatten_levels([self.centre(level) for level in maps], 1)[..., 0]

    def boxes(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        points = gather_shared(outputs.points, flat_indices)
        return boxes.distance2bbox(points, gather_rows(outputs.distances, flat_indices))

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        found, flat_indices = self.candidates(raw, raw.logits, min_score, per_level)
        return with_centerness(found, raw.centerness_logits, flat_indices)

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        def all_boxes() -> Tensor:
            return boxes.distance2bbox(outputs.points, outputs.distances)

        squares = outputs.grid.squares(ANCHOR_SIDE, outputs.points)
        locations = Locations(squares, outputs.level_sizes, outputs.logits, all_boxes)
        return Positives.of(self.assigner(locations, truth), truth, self.num_classes)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        positives = self.match(outputs, truth)
        predicted = self.boxes(outputs, positives.flat_indices)
        centerness = centerness_targets(outputs.points[positives.locations], positives.boxes)
        box_losses = self.box_loss(predicted, positives.boxes)
        ious = boxes.iou(predicted, positives.boxes)
        terms = {
            "class": self.class_loss(outputs.logits, positives, ious, box_losses),
            "box": weighted_mean(box_losses, centerness),
        }
        if outputs.centerness_logits is not None:
            terms["centerness"] = centerness_loss(outputs.centerness_logits, centerness, positives)
        return terms

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        return self.class_diagnostics(outputs, outputs.logits, self.match(outputs, truth), self.class_loss)


@dense_builder(SHAPES, box_loss="iou", assigner="fcos")
def build(parts: Parts) -> DenseDetector:
    network = parts.detector(parts.head(FCOSHead))
    network.nms_iou = 0.5
    return network
