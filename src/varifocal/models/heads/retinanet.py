"""RetinaNet (Lin et al., 2017): nine anchors to a cell, matched by IoU.

In IoU-aware RetinaNet (Wu et al., 2020), each anchor also predicts its box's IoU, which joins the score.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.assign.matching import chunks, iou_table
from varifocal.losses import prior_bias
from varifocal.models.contract import Diagnostics, Predictions
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads import anchors
from varifocal.models.heads.assignment import Assigner, Locations
from varifocal.models.heads.box_losses import BoxLoss
from varifocal.models.heads.building import Parts, dense_builder
from varifocal.models.heads.class_losses import ClassLoss
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import Grid, flatten_levels, gather_rows, gather_shared
from varifocal.models.heads.layers import conv, tower
from varifocal.models.heads.positives import Positives

SHAPES = (64, 1), (128, 2), (256, 4)  # width and depth, for a small, a middling and a large backbone
RIVALS_PER_POSITIVE = 3
MIN_CLASS_SCORE = 0.05  # for an IoU-aware candidate, whatever its IoU


class HeadOutputs(NamedTuple):
    logits: Tensor  # [B, N, C]
    deltas: Tensor  # [B, N, 4]
    anchors: Tensor  # [N, 4]
    level_sizes: list[int]
    box_maps: list[Tensor]


class RetinaHead(DenseHead):
    """Without a `box_loss`, it takes the L1 loss of the deltas."""

    def __init__(
        self,
        num_classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        box_loss: BoxLoss | None,
        assigner: Assigner,
        *,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.box_loss = box_loss
        self.assigner = assigner
        self.class_tower = tower(width, depth, norm=norm)
        self.box_tower = tower(width, depth, norm=norm)
        self.classify = conv(width, anchors.PER_CELL * num_classes, bias=prior_bias())
        self.regress = conv(width, anchors.PER_CELL * 4)

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        box_maps = [self.box_tower(level) for level in maps]
        logits = flatten_levels([self.classify(self.class_tower(level)) for level in maps], self.num_classes)
        deltas = flatten_levels([self.regress(level) for level in box_maps], 4)
        grid = Grid(maps, self.strides)
        level_sizes = [anchors.PER_CELL * size for size in grid.level_sizes()]
        return HeadOutputs(logits, deltas, self.make_anchors(grid), level_sizes, box_maps)

    def make_anchors(self, grid: Grid) -> Tensor:
        return anchors.nine_per_cell(grid)

    def boxes(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        return anchors.decode(gather_shared(outputs.anchors, flat_indices), gather_rows(outputs.deltas, flat_indices))

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        def all_boxes() -> Tensor:
            return anchors.decode(outputs.anchors, outputs.deltas)

        locations = Locations(outputs.anchors, outputs.level_sizes, outputs.logits, all_boxes)
        return Positives.of(self.assigner(locations, truth), truth, self.num_classes)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        positives = self.match(outputs, truth)
        return self.loss_at(outputs, positives, self.boxes(outputs, positives.flat_indices))

    def loss_at(self, outputs: HeadOutputs, positives: Positives, predicted: Tensor) -> dict[str, Tensor]:
        if self.box_loss is None:
            target_deltas = anchors.encode(outputs.anchors[positives.locations], positives.boxes)
            box_losses = (gather_rows(outputs.deltas, positives.flat_indices) - target_deltas).abs().sum(1)
        else:
            box_losses = self.box_loss(predicted, positives.boxes)
        ious = boxes.iou(predicted, positives.boxes)
        return {
            "class": self.class_loss(outputs.logits, positives, ious, box_losses),
            "box": box_losses.sum() / positives.total,
        }

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        return self.class_diagnostics(outputs, outputs.logits, self.match(outputs, truth), self.class_loss)


class IoUAwareRetinaHead(RetinaHead):
    def __init__(
        self,
        num_classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        box_loss: BoxLoss | None,
        assigner: Assigner,
    ) -> None:
        super().__init__(num_classes, width, depth, class_loss, box_loss, assigner)
        self.predict_iou = conv(width, anchors.PER_CELL)

    def iou_logits(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        logits = flatten_levels([self.predict_iou(level) for level in outputs.box_maps], 1)[..., 0]
        return gather_rows(logits, flat_indices)

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        min_class_score = max(MIN_CLASS_SCORE, min_score**2)
        found, flat_indices = self.candidates(raw, raw.logits, min_class_score, per_level)
        ious = self.iou_logits(raw, flat_indices).sigmoid().view_as(found.scores)
        return found._replace(scores=(found.scores * ious).sqrt(), ious=ious)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        positives = self.match(outputs, truth)
        predicted = self.boxes(outputs, positives.flat_indices)
        ious = boxes.iou(predicted, positives.boxes)  # not detached: the authors let the gradient reach the box

        # The authors teach positives only. NMS sees the other candidates too, and would trust a guess about them.
        # Each counts by its score, or plain background would crowd out the boxes that matter.
        scores = outputs.logits.detach().amax(2).sigmoid()
        rivals = positives.hard_negatives(scores, RIVALS_PER_POSITIVE * len(ious))
        logits = self.iou_logits(outputs, torch.cat([positives.flat_indices, rivals]))
        targets = torch.cat([ious, self._best_ious(outputs, rivals, truth)])
        weights = torch.cat([torch.ones_like(ious), gather_rows(scores, rivals)])
        iou_loss = functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        return self.loss_at(outputs, positives, predicted) | {"iou": iou_loss / positives.total}

    @torch.no_grad()
    def _best_ious(self, outputs: HeadOutputs, flat_indices: Tensor, truth: Truth) -> Tensor:
        """Each of those anchors' boxes, against the object of its image that it fits best."""
        sides = self.boxes(outputs, flat_indices).T.contiguous()
        images = flat_indices // outputs.logits.shape[1]
        best = sides.new_zeros(len(flat_indices))
        for chunk in chunks(truth.boxes, len(flat_indices)):
            ious = iou_table(truth.boxes[chunk], sides).masked_fill_(truth.images[chunk, None] != images, 0)
            best = torch.maximum(best, ious.amax(0))
        return best


@dense_builder(SHAPES, assigner="max-iou")
def build(parts: Parts, *, norm: bool = False) -> DenseDetector:
    return _detector(parts, parts.head(RetinaHead, norm=norm))


@dense_builder(SHAPES, assigner="max-iou")
def build_iou_aware(parts: Parts) -> DenseDetector:
    loss = parts.class_loss
    if loss.predicts_iou:
        raise ValueError(f"iou-aware-retinanet cannot use the loss {loss.name!r}, as a branch predicts its IoU")
    network = _detector(parts, parts.head(IoUAwareRetinaHead))
    network.other_nms = ("iou-guided",)
    return network


def _detector(parts: Parts, head: DenseHead) -> DenseDetector:
    network = parts.detector(head, p6_from_backbone=True, relu_before_p7=False)
    network.nms_iou = 0.5
    return network
