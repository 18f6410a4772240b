"""YOLOv3 (Redmon and Farhadi, 2018): one anchor for each object, and objectness apart from the classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import boxes
from varifocal.assign import BACKGROUND, IGNORED, Truth
from varifocal.assign.matching import Matches, chunks, ignore_crowds, iou_table, resolve_matches
from varifocal.devices import upload
from varifocal.losses import prior_bias, sigmoid_cross_entropy, sigmoid_focal_loss
from varifocal.models.backbone import Backbone
from varifocal.models.contract import ClassLayer, Diagnostics, Predictions
from varifocal.models.dense_detector import DenseDetector, choose_shape
from varifocal.models.fpn import FPN
from varifocal.models.heads.class_losses import Focal, choose_class_loss
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import Grid, flatten_levels, gather_rows, gather_shared
from varifocal.models.heads.layers import conv
from varifocal.models.heads.positives import Positives
from varifocal.models.heads.selection import wants_fixed_shapes

SHAPES = (64, 1), (128, 2), (256, 3)  # width and depth, for a small, a middling and a large backbone
ANCHOR_SIZES = (  # width and height, per level
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
PER_CELL = 3
OTHER_ROWS = 5  # four deltas and the objectness
IGNORE_IOU = 0.7
LOSSES = "ce", "alpha-ce", "focal"


class HeadOutputs(NamedTuple):
    logits: Tensor  # [B, N, C]
    deltas: Tensor  # [B, N, 4]
    objectness: Tensor  # [B, N, 1]
    priors: Tensor  # [N, 5]: the cell's corner, the anchor's size, and the stride
    grid: Grid
    level_sizes: list[int]


class YOLOv3Head(DenseHead):
    strides = 8, 16, 32

    def __init__(self, num_classes: int, width: int, depth: int, class_loss: Focal) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.towers = nn.ModuleList(_tower(width, depth) for _ in self.strides)
        self.outputs = nn.ModuleList(conv(width, PER_CELL * (OTHER_ROWS + num_classes), 1) for _ in self.strides)
        for layer in self.outputs:
            layer.get_parameter("bias").data.view(PER_CELL, -1)[:, 4] = prior_bias()

    def class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(layer, OTHER_ROWS) for layer in self.outputs if isinstance(layer, nn.Conv2d)]

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        levels = [output(tower(level)) for output, tower, level in zip(self.outputs, self.towers, maps)]
        rows = flatten_levels(levels, OTHER_ROWS + self.num_classes)
        deltas, objectness, logits = rows.split([4, 1, self.num_classes], -1)

        grid = Grid(maps, self.strides)
        corners = grid.points()[:, None].expand(-1, PER_CELL, -1)
        per_level = [[(*size, stride) for size in sizes] for sizes, stride in zip(ANCHOR_SIZES, self.strides)]
        priors = torch.cat([corners, grid.per_location(per_level)], -1).flatten(0, 1)
        level_sizes = [PER_CELL * size for size in grid.level_sizes()]
        return HeadOutputs(logits, deltas, objectness, priors, grid, level_sizes)

    def boxes(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        return _decode(gather_shared(outputs.priors, flat_indices), gather_rows(outputs.deltas, flat_indices))

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        if not wants_fixed_shapes(raw.logits):
            raw = _likely_locations(raw, min_score)
        scores = raw.objectness.sigmoid() * raw.logits.sigmoid()
        return self.candidates(raw, scores.logit(), min_score, per_level)[0]

    @torch.no_grad()
    def assign(self, outputs: HeadOutputs, truth: Truth) -> Tensor:
        """Each object takes the anchor of the most like shape, in the cell of its centre."""
        device = truth.boxes.device
        anchor_sizes = upload(torch.tensor(ANCHOR_SIZES, dtype=truth.boxes.dtype), device).view(-1, 2)
        strides = upload(torch.tensor(self.strides), device)
        level_sizes = upload(torch.tensor(outputs.level_sizes), device)
        level_starts = level_sizes.cumsum(0) - level_sizes
        map_sizes = upload(torch.tensor([[level.shape[3], level.shape[2]] for level in outputs.grid.maps]), device)

        def candidate_matches(chunk: slice) -> Matches:
            true_boxes = truth.boxes[chunk]
            overlaps = torch.minimum(boxes.sizes(true_boxes)[:, None], anchor_sizes).prod(-1)
            unions = boxes.area(true_boxes)[:, None] + anchor_sizes.prod(-1) - overlaps
            ious, best_anchors = (overlaps / unions).max(1)
            levels = best_anchors // PER_CELL
            cells = (boxes.centres(true_boxes) / strides[levels, None]).long()
            x, y = torch.minimum(cells.clamp(min=0), map_sizes[levels] - 1).T
            cell_indices = y * map_sizes[levels, 0] + x
            locations = level_starts[levels] + cell_indices * PER_CELL + best_anchors % PER_CELL
            return Matches(torch.arange(len(true_boxes), device=device), locations, ious)

        matched = resolve_matches(candidate_matches, truth, len(outputs.priors))
        sides = _decode(outputs.priors, outputs.deltas).permute(2, 0, 1).contiguous()
        objects_near = torch.zeros_like(matched, dtype=torch.float32)
        for chunk in chunks(truth.boxes, len(outputs.priors)):
            images = truth.images[chunk]
            ious = iou_table(truth.boxes[chunk], sides.index_select(1, images))
            objects_near.index_add_(0, images, (ious > IGNORE_IOU).float())
        matched.masked_fill_((objects_near > 0) & (matched == BACKGROUND), IGNORED)
        cell_centres = outputs.priors[:, :2] + outputs.priors[:, 4:] / 2
        return ignore_crowds(matched, cell_centres, truth)

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        """As for one class, "object"."""
        truth.check_labels(self.num_classes)
        return Positives.of(self.assign(outputs, truth), truth._replace(labels=torch.zeros_like(truth.labels)), 1)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        positives = self.match(outputs, truth)
        corners, anchor_sizes, strides = outputs.priors[positives.locations].split([2, 2, 1], 1)
        deltas = gather_rows(outputs.deltas, positives.flat_indices)
        target_offsets = ((boxes.centres(positives.boxes) - corners) / strides).clamp(0, 1)
        target_log_sizes = (boxes.sizes(positives.boxes) / anchor_sizes).log()
        centre_losses = sigmoid_cross_entropy(deltas[:, :2], target_offsets)
        size_losses = (deltas[:, 2:] - target_log_sizes).square() / 2
        image_area = outputs.grid.level_sizes()[0] * self.strides[0] ** 2
        box_weights = 2 - (boxes.area(positives.boxes) / image_area).clamp(max=1)  # small objects count more

        logits = gather_rows(outputs.logits, positives.flat_indices)
        one_hot = functional.one_hot(truth.labels[positives.objects], self.num_classes)
        terms = {
            "objectness": self.class_loss.elementwise(outputs.objectness, positives, torch.empty(0), "sum"),
            "class": sigmoid_focal_loss(logits, one_hot, self.class_loss.alpha, self.class_loss.gamma, "sum"),
            "box": (box_weights * (centre_losses + size_losses).sum(1)).sum(),
        }
        return {name: total / positives.total for name, total in terms.items()}

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        return self.class_diagnostics(outputs, outputs.objectness, self.match(outputs, truth), self.class_loss)


def _tower(width: int, depth: int) -> nn.Sequential:
    blocks = []
    for _ in range(depth):
        layer = nn.Conv2d(width, width, 3, padding=1, bias=False)
        blocks.append(nn.Sequential(layer, nn.BatchNorm2d(width), nn.LeakyReLU(0.1, inplace=True)))
    return nn.Sequential(*blocks)


def _decode(priors: Tensor, deltas: Tensor) -> Tensor:
    centre = priors[..., :2] + deltas[..., :2].sigmoid() * priors[..., 4:]
    half = priors[..., 2:4] * deltas[..., 2:].exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def _likely_locations(outputs: HeadOutputs, min_score: float) -> HeadOutputs:
    """No score exceeds its objectness, so the other locations need no sigmoid of their classes."""
    likely = (outputs.objectness[..., 0].sigmoid() >= min_score).any(0)
    likely[0] = True  # padding points here
    return outputs._replace(
        logits=outputs.logits[:, likely],
        deltas=outputs.deltas[:, likely],
        objectness=outputs.objectness[:, likely],
        priors=outputs.priors[likely],
        level_sizes=[int(level.sum()) for level in likely.split(outputs.level_sizes)],
    )


def build(
    num_classes: int,
    *,
    pretrained: bool | Path = False,
    backbone: str = "darknet53",
    width: int | None = None,
    depth: int | None = None,
    neck_norm: bool | None = None,
    loss: str = "ce",
    alpha: float | None = None,
    gamma: float | None = None,
) -> DenseDetector:
    if loss not in LOSSES:
        raise ValueError(f"yolov3 cannot use the loss {loss!r}; it takes {', '.join(LOSSES)}")
    class_loss = choose_class_loss(loss, alpha, gamma)
    assert isinstance(class_loss, Focal)
    body = Backbone(backbone, pretrained=pretrained)
    shape = choose_shape(body, SHAPES, width, depth, neck_norm)
    head = YOLOv3Head(num_classes, shape.width, shape.depth, class_loss)
    neck = FPN(body.channels, shape.width, len(head.strides), norm=shape.neck_norm)
    network = DenseDetector(body, neck, head, shape._asdict())
    network.nms_iou = 0.45
    return network
