"""The `vfnet-lite` that files of format version 1 hold: one tower, four levels, and both stars everywhere."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads.assignment import Assigner
from varifocal.models.heads.box_losses import BoxLoss
from varifocal.models.heads.building import Parts, dense_builder
from varifocal.models.heads.class_losses import ClassLoss
from varifocal.models.heads.grid import Grid, flatten_levels
from varifocal.models.heads.layers import GroupNorm, conv, tower
from varifocal.models.heads.vfnet import HeadOutputs, StarHead
from varifocal.ops import star_conv2d_at

SHAPES = (64, 1), (96, 2), (128, 2)  # width and depth, for a small, a middling and a large backbone
FIRST_REACH = 2.5  # from a point to the sides of an untrained box, in strides
CLASS_WEIGHT = 3  # in one shared tower, the box losses would crowd out the class loss


class LiteHead(StarHead):
    strides = 8, 16, 32, 64

    def __init__(
        self,
        num_classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        box_loss: BoxLoss,
        assigner: Assigner,
        *,
        star: bool = True,
        refine: bool = True,
    ) -> None:
        super().__init__(num_classes, class_loss, box_loss, assigner, star, refine)
        self.box_tower = tower(width, depth)
        self.regress = conv(width, 4)
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.class_star = conv(width, width, bias=None)
        self.class_norm = GroupNorm(math.gcd(8, width), width)
        self.classify = conv(width, num_classes, 1, bias=prior_bias())
        if refine:
            self.refine_star = conv(width, width, bias=None)
            self.refine = conv(width, 4, 1)
            self.refine_scales = nn.Parameter(torch.ones(len(self.strides)))

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        logits = []
        distances = []
        stars = []
        tower_maps = []
        for level, (features, stride) in enumerate(zip(maps, self.strides)):
            features = self.box_tower(features)
            log_reach = self.scales[level] * upcast(self.regress(features))
            reach = FIRST_REACH * log_reach.exp()
            sampled, star = self.sample_star(features, reach, self.class_star)
            logits.append(self.classify(self.class_norm(sampled).relu()))
            distances.append(reach * stride)
            stars.append(star)
            tower_maps.append(features)
        grid = Grid(tower_maps, self.strides)
        return HeadOutputs(
            flatten_levels(logits, self.num_classes), flatten_levels(distances, 4), stars, grid, grid.level_sizes()
        )

    def refinement_at(self, features: Tensor, star: Tensor, cells: Tensor) -> Tensor:
        hidden = star_conv2d_at(features, star, self.refine_star.weight, cells).relu()
        return functional.linear(hidden, self.refine.weight.flatten(1), self.refine.bias)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        # Small and rare objects have few positives, and a short training would never get to them.
        positives = self.match(outputs, truth).balanced(truth, self.num_classes)
        terms = self.loss_at(outputs, positives)
        terms["class"] = CLASS_WEIGHT * terms["class"]
        return terms


@dense_builder(
    SHAPES,
    predicts_iou=True,
    backbone="mobilenetv4_conv_small",
    loss="varifocal",
    box_loss="giou",
    assigner="task-aligned-inside",
)
def build(parts: Parts, *, star: bool = True, refine: bool = True) -> DenseDetector:
    network = parts.detector(parts.head(LiteHead, star=star, refine=refine))
    network.nms_iou = 0.55
    network.min_score = 0.02
    network.vote = True
    return network
