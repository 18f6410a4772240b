"""ATSS (Zhang et al., 2020): one anchor to a cell, with each object setting its own IoU threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from varifocal import assign, boxes
from varifocal.assign import Truth
from varifocal.losses import giou_loss, prior_bias, sigmoid_cross_entropy
from varifocal.models.heads import anchors
from varifocal.models.heads.dense import DenseHead, Grid, at, conv, joined, tower
from varifocal.models.heads.objective import ClassLoss, Positives, centerness, weighted_mean

CODE_SCALE = 0.1, 0.1, 0.2, 0.2


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    codes: Tensor  # [B, N, 4]
    centre_logits: Tensor | None  # [B, N]
    anchors: Tensor  # [N, 4]
    level_sizes: list[int]


class ATSSHead(DenseHead):
    def __init__(self, classes: int, width: int, depth: int, class_loss: ClassLoss, cover: bool) -> None:
        super().__init__()
        self.class_loss, self.cover = class_loss, cover
        self.class_tower = tower(width, depth)
        self.box_tower = tower(width, depth)
        self.classify = conv(width, classes, bias=prior_bias())
        self.regress = conv(width, 4)
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.centre = None if class_loss.predicts_iou else conv(width, 1)  # the score then does its job

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        grid, for_boxes = Grid(maps, self.strides), [self.box_tower(level) for level in maps]
        return Raw(
            joined([self.classify(self.class_tower(level)) for level in maps], self.classify.out_channels),
            joined([self.regress(features) * self.scales[level] for level, features in enumerate(for_boxes)], 4),
            None if self.centre is None else joined([self.centre(level) for level in for_boxes], 1)[..., 0],
            grid.squares(8),
            grid.level_sizes(),
        )

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        codes = at(raw.codes, places) * raw.codes.new_tensor(CODE_SCALE)
        return anchors.decode(raw.anchors[places % raw.anchors.shape[0]], codes)

    def rescore(self, raw: Raw, places: Tensor, scores: Tensor) -> Tensor:
        return scores if raw.centre_logits is None else scores * at(raw.centre_logits, places).sigmoid()

    def match(self, raw: Raw, truth: Truth) -> Tensor:
        return assign.atss(raw.anchors, raw.level_sizes, truth, cover=self.cover)

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, raw.logits.shape[2])
        predicted, points = self.boxes(raw, positives.places), boxes.centres(raw.anchors[positives.locations])
        central = centerness(boxes.distances_to_sides(points, positives.boxes))
        box_losses = giou_loss(predicted, positives.boxes)
        terms = {
            "class": self.class_loss(raw.logits, positives, boxes.iou(predicted, positives.boxes), box_losses),
            "box": 2 * weighted_mean(box_losses, central),
        }
        if raw.centre_logits is not None:
            guesses = at(raw.centre_logits, positives.places)
            terms["centerness"] = sigmoid_cross_entropy(guesses, central, reduction="sum") / positives.total
        return terms
