"""ATSS (Zhang et al., 2020): one anchor to a cell, with each object setting its own IoU threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.models.contract import Diagnostics, Predictions
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads import anchors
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
ANCHOR_SIDE = 8  # in strides
CENTRE_DELTA_SCALE = 0.1
SIZE_DELTA_SCALE = 0.2
BOX_WEIGHT = 2


class HeadOutputs(NamedTuple):
    logits: Tensor  # [B, N, C]
    deltas: Tensor  # [B, N, 4]
    centerness_logits: Tensor | None  # [B, N]
    anchors: Tensor  # [N, 4]
    level_sizes: list[int]


class ATSSHead(DenseHead):
    def __init__(
        self,
        num_classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        box_loss: BoxLoss,
        assigner: Assigner,
        *,
        centerness: bool = True,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.box_loss = box_loss
        self.assigner = assigner
        self.class_tower = tower(width, depth)
        self.box_tower = tower(width, depth)
        self.classify = conv(width, num_classes, bias=prior_bias())
        self.regress = conv(width, 4)
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.centre = conv(width, 1) if centerness else None

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        box_maps = [self.box_tower(level) for level in maps]
        logits = flatten_levels([self.classify(self.class_tower(level)) for level in maps], self.num_classes)
        deltas = [self.regress(features) * self.scales[level] for level, features in enumerate(box_maps)]
        centerness_logits = None
        if self.centre is not None:
            centerness_logits = flatten_levels([self.centre(level) for level in box_maps], 1)[..., 0]
        grid = Grid(maps, self.strides)
        return HeadOutputs(
            logits, flatten_levels(deltas, 4), centerness_logits, grid.squares(ANCHOR_SIDE), grid.level_sizes()
        )

    def boxes(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        return _decode(gather_shared(outputs.anchors, flat_indices), gather_rows(outputs.deltas, flat_indices))

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        found, flat_indices = self.candidates(raw, raw.logits, min_score, per_level)
        return with_centerness(found, raw.centerness_logits, flat_indices)

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        locations = Locations(
            outputs.anchors, outputs.level_sizes, outputs.logits, lambda: _decode(outputs.anchors, outputs.deltas)
        )
        return Positives.of(self.assigner(locations, truth), truth, self.num_classes)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        positives = self.match(outputs, truth)
        predicted = self.boxes(outputs, positives.flat_indices)
        points = boxes.centres(outputs.anchors[positives.locations])
        centerness = centerness_targets(points, positives.boxes)
        box_losses = self.box_loss(predicted, positives.boxes)
        ious = boxes.iou(predicted, positives.boxes)
        terms = {
            "class": self.class_loss(outputs.logits, positives, ious, box_losses),
            "box": BOX_WEIGHT * weighted_mean(box_losses, centerness),
        }
        if outputs.centerness_logits is not None:
            terms["centerness"] = centerness_loss(outputs.centerness_logits, centerness, positives)
        return terms

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        return self.class_diagnostics(outputs, outputs.logits, self.match(outputs, truth), self.class_loss)


def _decode(anchor_boxes: Tensor, deltas: Tensor) -> Tensor:
    scaled = torch.cat([CENTRE_DELTA_SCALE * deltas[..., :2], SIZE_DELTA_SCALE * deltas[..., 2:]], -1)
    return anchors.decode(anchor_boxes, scaled)


@dense_builder(SHAPES, box_loss="giou", assigner="atss")
def build(parts: Parts, *, centerness: bool = True) -> DenseDetector:
    """Centerness stays beside an IoU-aware score too, as in the Varifocal authors' own ATSS."""
    return parts.detector(parts.head(ATSSHead, centerness=centerness))
