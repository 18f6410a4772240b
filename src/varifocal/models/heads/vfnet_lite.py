"""The default detector: a VarifocalNet that runs its star only where a gate expects an object.

Every location gives a gate score and a first box. At the best locations, one star of features on that box gives both
the IoU-aware class scores and the refined box.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.backbone import Backbone
from varifocal.models.contract import Diagnostics, Predictions, RunFacts, StarExample
from varifocal.models.dense_detector import DenseDetector, choose_shape
from varifocal.models.heads.assignment import Assigner, Locations, choose_assigner
from varifocal.models.heads.box_losses import BoxLoss, choose_box_loss
from varifocal.models.heads.class_losses import ClassLoss, ClassLossChoice, choose_class_loss
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import gather_rows
from varifocal.models.heads.positives import Positives, weighted_mean
from varifocal.models.heads.selection import select
from varifocal.models.heads.star_sampling import TAPS, Cells, cells_of, sample_stars
from varifocal.models.light_fpn import LightFPN

SHAPES = (64, 1), (96, 2), (128, 2)  # width and depth, for a small, a middling and a large backbone
ANCHOR_SIDE = 8  # in strides, for the assigners that need anchors
FIRST_REACH = 2.5  # from a point to the sides of an untrained box, in strides
MAX_LOG_REACH = 5.0
GATE_SHARE = 8  # in prediction, one location in this many passes the gate,
CANDIDATES_PER_STAR = 3  # or one for this many of the candidates asked for, if that is more
GATE_WEIGHT = 0.2  # in the final logit: the gate predicts the IoU too, and errs in other places than the star
NEGATIVE_SHARE = 0.12  # of the locations, for which the star is trained beside the positives
ROW_MULTIPLE = 256  # PyTorch's CPU kernels keep a plan for each shape that they meet
STAR_GRADIENT = 0.3  # the share of the star's gradient that reaches the first box
CLASS_RATE = 1.5  # of the learning rate, for the class layer,
BOX_RATE = 0.2  # and for the box layers, whose every step moves the boxes
CLASS_WEIGHT = 3.0  # with shared features, the box losses would crowd out the class loss
FIRST_BOX_WEIGHT = 1.5
REFINED_BOX_WEIGHT = 2.0
MIN_L1_SIDE = 4  # pixels


class HeadOutputs(NamedTuple):
    features: Tensor  # [B, N, width]
    gate: Tensor  # [B, N, 1], a logit for an object of any class
    reach: Tensor  # [B, N, 4], from each point to the sides of its first box, in cells
    cells: Cells
    level_sizes: list[int]

    @property
    def first_boxes(self) -> Tensor:
        return boxes.distance2bbox(self.cells.points, self.reach * self.cells.strides)

    @property
    def anchors(self) -> Tensor:
        return boxes.distance2bbox(self.cells.points, self.cells.strides.expand(-1, 4) * (ANCHOR_SIDE / 2))


class GatedStarHead(DenseHead):
    strides = 8, 16, 32

    def __init__(
        self,
        num_classes: int,
        width: int,
        class_loss: ClassLoss,
        box_loss: BoxLoss,
        assigner: Assigner,
        *,
        star: bool = True,
        refine: bool = True,
        gate_weight: float = GATE_WEIGHT,
    ) -> None:
        super().__init__()
        if not 0 <= gate_weight < 1:
            raise ValueError(f"gate_weight must be at least 0 and below 1, not {gate_weight}")
        self.gate_weight = gate_weight
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.box_loss = box_loss
        self.assigner = assigner
        self.has_star = star
        hidden = 3 * width // 2
        self.propose = _output_layer(width, 5)  # a first box and the gate
        nn.init.constant_(self.propose.bias[4:], prior_bias())
        self.star = nn.Sequential(nn.Linear(TAPS * width, hidden), nn.LayerNorm(hidden), nn.ReLU())
        self.classify = _output_layer(hidden, num_classes)
        nn.init.constant_(self.classify.bias, prior_bias())
        self.refine = _output_layer(hidden, 4) if refine else None

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        levels = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps]
        features = torch.cat(levels, 1)
        log_reach, gate = upcast(self.propose(features)).split(4, 2)
        reach = FIRST_REACH * log_reach.clamp(max=MAX_LOG_REACH).exp()
        return HeadOutputs(features, gate, reach, cells_of(maps, self.strides), [level.shape[1] for level in levels])

    def score_and_refine(self, outputs: HeadOutputs, images: Tensor, locations: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits [K, C] and final boxes [K, 4], at K locations."""
        cells = outputs.cells
        flat_indices = images * outputs.gate.shape[1] + locations
        reach = gather_rows(outputs.reach, flat_indices)
        star = reach.detach().lerp(reach, STAR_GRADIENT) if self.has_star else torch.ones_like(reach)
        hidden = self.star(sample_stars(outputs.features, cells, images, locations, star))
        logits = upcast(self.classify(hidden))
        if self.refine is not None:
            reach = reach.detach() * upcast(self.refine(hidden)).exp()
        distances = reach * cells.strides.index_select(0, locations)
        return logits, boxes.distance2bbox(cells.points.index_select(0, locations), distances)

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        batch_size, num_locations, _ = raw.gate.shape
        wanted = torch.sym_max(num_locations // GATE_SHARE, -(-per_level // CANDIDATES_PER_STAR))
        count: Any = torch.sym_min(wanted, num_locations)  # symbolic during export
        gate, locations = raw.gate[..., 0].topk(count, sorted=False)
        images = torch.arange(batch_size, device=locations.device)[:, None].expand_as(locations)
        logits, found = self.score_and_refine(raw, images.flatten(), locations.flatten())
        logits = logits.view(batch_size, -1, self.num_classes)
        logits = (1 - self.gate_weight) * logits + self.gate_weight * gate[..., None]

        rows, labels, scores = select(logits, [count], min_score, per_level)
        return Predictions(found.index_select(0, rows).view(*labels.shape, 4), scores, labels)

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        """The class scores do not exist yet, so the gate stands in for them."""
        logits = outputs.gate.expand(-1, -1, self.num_classes)
        locations = Locations(outputs.anchors, outputs.level_sizes, logits, lambda: outputs.first_boxes)
        return Positives.of(self.assigner(locations, truth), truth, self.num_classes)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        # Small and rare objects have few positives, and a short training would never get to them.
        positives = self.match(outputs, truth).balanced(truth, self.num_classes)
        num_positives = len(positives.flat_indices)

        first_boxes = gather_rows(outputs.first_boxes, positives.flat_indices)
        first_term, ious, box_losses = self._box_term(first_boxes, positives)
        any_class = positives.labels.where(positives.labels < 0, positives.labels == self.num_classes)
        gate_term = self.class_loss(outputs.gate, positives._replace(labels=any_class), ious, box_losses)
        terms = {"gate": gate_term, "box": FIRST_BOX_WEIGHT * first_term}

        rows = torch.cat([positives.flat_indices, self._hard_negatives(outputs, positives)])
        num_locations = outputs.gate.shape[1]
        logits, refined_boxes = self.score_and_refine(outputs, rows // num_locations, rows % num_locations)
        if self.refine is not None:
            refined_term, ious, box_losses = self._box_term(refined_boxes[:num_positives], positives)
            terms["refined_box"] = REFINED_BOX_WEIGHT * refined_term
        among_rows = positives._replace(
            flat_indices=torch.arange(num_positives, device=rows.device),
            labels=gather_rows(positives.labels, rows)[None],
        )
        return {"class": CLASS_WEIGHT * self.class_loss(logits[None], among_rows, ious, box_losses)} | terms

    def _box_term(self, predicted: Tensor, positives: Positives) -> tuple[Tensor, Tensor, Tensor]:
        """The mean box loss, weighted by IoU; then each positive's IoU and loss."""
        assert positives.weights is not None
        ious = boxes.iou(predicted.detach(), positives.boxes).clamp(min=boxes.EPS)
        sides = boxes.sizes(positives.boxes).clamp(min=MIN_L1_SIDE).repeat(1, 2)
        relative_l1 = ((predicted - positives.boxes).abs() / sides).mean(1)
        box_losses = self.box_loss(predicted, positives.boxes) + relative_l1
        return weighted_mean(box_losses, ious * positives.weights), ious, box_losses

    def _hard_negatives(self, outputs: HeadOutputs, positives: Positives) -> Tensor:
        """Flat indices of the other locations that the gate likes best: those that the star will meet in prediction."""
        num_positives = len(positives.flat_indices)
        num_rows = ROW_MULTIPLE * math.ceil((num_positives + NEGATIVE_SHARE * outputs.gate.numel()) / ROW_MULTIPLE)
        return positives.hard_negatives(outputs.gate[..., 0], num_rows - num_positives)

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        """With the star at every location."""
        positives = self.match(outputs, truth)
        batch_size, num_locations, _ = outputs.gate.shape
        rows = torch.arange(batch_size * num_locations, device=outputs.gate.device)
        logits, final_boxes = self.score_and_refine(outputs, rows // num_locations, rows % num_locations)
        ious = boxes.iou(final_boxes[positives.flat_indices], positives.boxes).nan_to_num(0).clamp(0, 1)
        dense_logits = logits.view(batch_size, num_locations, -1)
        class_losses = self.class_loss.elementwise(dense_logits, positives, ious, "none").sum(2)
        diagnostics = Diagnostics(dense_logits, positives.labels, class_losses, self.class_loss.name)
        if not self.has_star or not len(positives.flat_indices):
            return diagnostics
        best = positives.flat_indices[logits[positives.flat_indices].amax(1).argmax()]
        point = outputs.cells.points[best % num_locations]
        return diagnostics._replace(star=StarExample(point, outputs.first_boxes.flatten(0, 1)[best], final_boxes[best]))


def _output_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)
    return layer


class VFNetLite(DenseDetector):
    head: GatedStarHead
    nms_iou = 0.55
    min_score = 0.02
    vote = True

    def recipe(self, facts: RunFacts) -> Mapping[str, Any]:
        return {**super().recipe(facts), "mix": True}

    def rate_multipliers(self, backbone_rate: float) -> dict[nn.Module, float]:
        rates = super().rate_multipliers(backbone_rate)
        rates[self.head.classify] = CLASS_RATE
        rates[self.head.propose] = BOX_RATE
        if self.head.refine is not None:
            rates[self.head.refine] = BOX_RATE
        return rates


def build(
    num_classes: int,
    *,
    pretrained: bool | Path = False,
    backbone: str = "mobilenetv4_conv_small",
    width: int | None = None,
    depth: int | None = None,
    loss: ClassLossChoice = "varifocal",
    alpha: float | None = None,
    gamma: float | None = None,
    box_loss: str | BoxLoss = "giou",
    assigner: str | Assigner = "task-aligned-inside",
    cover: bool = True,
    star: bool = True,
    refine: bool = True,
    gate_weight: float = GATE_WEIGHT,
) -> VFNetLite:
    class_loss = choose_class_loss(loss, alpha, gamma, predicts_iou=True)
    body = Backbone(backbone, pretrained=pretrained)
    body.drop_last_expansion()
    width, depth, _ = choose_shape(body, SHAPES, width, depth, norm=True)
    head = GatedStarHead(
        num_classes,
        width,
        class_loss,
        choose_box_loss(box_loss),
        choose_assigner(assigner, cover),
        star=star,
        refine=refine,
        gate_weight=gate_weight,
    )
    neck = LightFPN(body.channels, width, depth)
    return VFNetLite(body, neck, head, {"width": width, "depth": depth} | class_loss.saved_options())
