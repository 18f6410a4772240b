"""VarifocalNet (Zhang et al., 2021): a first box, star-shaped features on it, a refined box, an IoU-aware score."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import assign, boxes
from varifocal.assign import Truth
from varifocal.losses import giou_loss, prior_bias
from varifocal.losses.arguments import widened
from varifocal.models.heads.dense import Candidates, DenseHead, Grid, GroupNorm, at, conv, joined, select, tower
from varifocal.models.heads.objective import ClassLoss, Positives, weighted_mean
from varifocal.ops import star_conv2d, star_conv2d_at

STAR_GRADIENT = 0.1  # the share of the star's gradient that reaches the first box
LITE_CLASS_WEIGHT = 3  # in one shared tower, the box losses would crowd out the class loss


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    distances: Tensor  # [B, N, 4], of the first box, in pixels
    stars: list[Tensor]  # per level [B, 4, H, W], in cells
    grid: Grid  # of the box tower's maps, which the refinement reads
    level_sizes: list[int]


class VarifocalHead(DenseHead):
    """As published; or, if `lite`, with one tower, 1x1 outputs, four levels and balanced, task-aligned positives."""

    def __init__(
        self,
        classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        cover: bool,
        *,
        lite: bool = False,
        star: bool = True,
        refine: bool = True,
    ) -> None:
        super().__init__()
        self.class_loss, self.cover, self.lite, self.star, self.refines = class_loss, cover, lite, star, refine
        self.strides = (8, 16, 32, 64) if lite else DenseHead.strides
        self.reach = 2.5 if lite else 8  # of an untrained box, in strides
        kernel = 1 if lite else 3
        self.box_tower = tower(width, depth)
        self.class_tower = None if lite else tower(width, depth)
        self.box_block = tower(width, 0 if lite else 1)
        self.regress = conv(width, 4)
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.class_star = conv(width, width, bias=None)
        self.class_norm = GroupNorm(math.gcd(8, width), width) if lite else nn.Identity()
        self.classify = conv(width, classes, kernel, bias=prior_bias())
        if refine:
            self.refine_star = conv(width, width, bias=None)
            self.refine = conv(width, 4, kernel)
            self.refine_scales = nn.Parameter(torch.ones(len(self.strides)))

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        logits, distances, stars, box_maps = [], [], [], []
        for level, (features, stride) in enumerate(zip(maps, self.strides)):
            for_boxes = self.box_tower(features)
            for_classes = for_boxes if self.class_tower is None else self.class_tower(features)
            cells = self.reach * (self.scales[level] * widened(self.regress(self.box_block(for_boxes)))).exp()
            if self.star:
                star = cells.detach().lerp(cells, STAR_GRADIENT) if cells.requires_grad else cells
                sampled = star_conv2d(for_classes, star, self.class_star.weight)
            else:
                star, sampled = torch.ones_like(cells), self.class_star(for_classes)
            logits.append(self.classify(self.class_norm(sampled).relu()))
            distances.append(cells * stride)
            stars.append(star)
            box_maps.append(for_boxes)
        grid = Grid(box_maps, self.strides)
        classes = self.classify.out_channels
        return Raw(joined(logits, classes), joined(distances, 4), stars, grid, grid.level_sizes())

    def refined_distances(self, raw: Raw, places: Tensor) -> Tensor:
        """Only positives and candidates are ever refined, so this branch runs at those places alone."""
        first = at(raw.distances, places)
        if not self.refines:
            return first
        if torch.compiler.is_exporting():  # a graph of fixed shape is simpler there
            return first * at(self._refinement_everywhere(raw), places).exp()
        images, locations = places // raw.logits.shape[1], places % raw.logits.shape[1]
        change, start = torch.zeros_like(first), 0
        for level, size in enumerate(raw.level_sizes):
            rows = ((locations >= start) & (locations < start + size)).nonzero()[:, 0]
            if len(rows) or torch.is_grad_enabled():  # every parameter needs a gradient
                cells = images[rows] * size + locations[rows] - start
                change = change.index_copy(0, rows, self.refine_scales[level] * self._refinement(raw, level, cells))
            start += size
        return first.detach() * change.exp()

    def _refinement(self, raw: Raw, level: int, cells: Tensor) -> Tensor:
        """conv(ReLU(star(features))) at `cells`, from the star at the neighbours that the conv reads."""
        operands = raw.grid.maps[level], raw.stars[level], self.refine_star.weight
        if self.lite:
            hidden = star_conv2d_at(*operands, cells).relu()
        else:
            height, width = raw.stars[level].shape[2:]
            taps = torch.arange(9, device=cells.device)
            down, across = taps // 3 - 1, taps % 3 - 1
            y, x = cells[:, None] // width % height + down, cells[:, None] % width + across
            on_map = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            needed, slots = (cells[:, None] + on_map * (down * width + across)).unique(return_inverse=True)
            hidden = star_conv2d_at(*operands, needed).relu().index_select(0, slots.flatten())
            hidden = (hidden * on_map.view(-1, 1)).view(-1, 9 * hidden.shape[1])
        return widened(functional.linear(hidden, self.refine.weight.permute(0, 2, 3, 1).flatten(1), self.refine.bias))

    def _refinement_everywhere(self, raw: Raw) -> Tensor:
        hidden = [star_conv2d(*pair, self.refine_star.weight).relu() for pair in zip(raw.grid.maps, raw.stars)]
        return joined([self.refine_scales[level] * self.refine(h) for level, h in enumerate(hidden)], 4)

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        points = raw.grid.points()[places % raw.logits.shape[1]]
        return boxes.around(points, self.refined_distances(raw, places))

    def decode(self, raw: Raw, min_score: float, per_level: int) -> Candidates:
        places, labels, scores = select(raw.logits, raw.level_sizes, min_score, per_level)
        distinct, slots = places.unique(return_inverse=True)  # a place's classes share one refinement
        return Candidates(places // raw.logits.shape[1], self.boxes(raw, distinct)[slots], scores, labels)

    def match(self, raw: Raw, truth: Truth) -> Tensor:
        anchors = raw.grid.squares(8)
        if not self.lite:
            return assign.atss(anchors, raw.level_sizes, truth, cover=self.cover)
        first = boxes.around(raw.grid.points(), raw.distances.detach())
        return assign.task_aligned(
            anchors, raw.logits, first, truth, top_k=10, alpha=0.5, inside_first=True, cover=self.cover
        )

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, raw.logits.shape[2])
        if self.lite:  # small and rare objects have few positives, and a short training would never get to them
            positives = positives.balanced(truth, raw.logits.shape[2])
        points = raw.grid.points()[positives.locations]
        stages = {"box": (1.5, at(raw.distances, positives.places))}
        if self.refines:
            stages["refined_box"] = 2.0, self.refined_distances(raw, positives.places)
        terms = {}
        for name, (weight, distances) in stages.items():
            predicted = boxes.around(points, distances)
            ious = boxes.iou(predicted.detach(), positives.boxes).clamp(min=boxes.EPS)
            box_losses = giou_loss(predicted, positives.boxes)
            terms[name] = weight * weighted_mean(
                box_losses, ious if positives.weights is None else ious * positives.weights
            )
        class_weight = LITE_CLASS_WEIGHT if self.lite else 1
        return {"class": class_weight * self.class_loss(raw.logits, positives, ious, box_losses)} | terms
