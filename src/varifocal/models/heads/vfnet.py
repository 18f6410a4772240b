"""VarifocalNet (Zhang et al., 2021): a first box, star-shaped features on it, a refined box, an IoU-aware score."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.contract import Diagnostics, StarExample
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads.assignment import Assigner, Locations
from varifocal.models.heads.box_losses import BoxLoss
from varifocal.models.heads.building import Parts, dense_builder
from varifocal.models.heads.class_losses import ClassLoss
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import Grid, flatten_levels, gather_rows, gather_shared
from varifocal.models.heads.layers import conv, tower
from varifocal.models.heads.positives import Positives, weighted_mean
from varifocal.ops import star_conv2d, star_conv2d_at

SHAPES = (64, 1), (128, 2), (256, 3)  # width and depth, for a small, a middling and a large backbone
ANCHOR_SIDE = 8  # in strides
FIRST_REACH = 8  # from a point to the sides of an untrained box, in strides
STAR_GRADIENT = 0.1  # the share of the star's gradient that reaches the first box
FIRST_BOX_WEIGHT = 1.5
REFINED_BOX_WEIGHT = 2.0


class HeadOutputs(NamedTuple):
    logits: Tensor  # [B, N, C]
    distances: Tensor  # [B, N, 4], of the first box, in pixels
    stars: list[Tensor]  # per level [B, 4, H, W], in cells
    grid: Grid  # of the box tower's maps, which the refinement reads
    level_sizes: list[int]


class StarHead(DenseHead):
    """What every VarifocalNet does with its first boxes. A subclass has the layers, and writes `refinement_at`."""

    refine_star: nn.Conv2d
    refine: nn.Conv2d
    refine_scales: nn.Parameter

    def __init__(
        self, num_classes: int, class_loss: ClassLoss, box_loss: BoxLoss, assigner: Assigner, star: bool, refine: bool
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_loss = class_loss
        self.box_loss = box_loss
        self.assigner = assigner
        self.has_star = star
        self.has_refinement = refine

    def sample_star(self, features: Tensor, reach: Tensor, layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
        """`layer` with its nine taps on each cell's first box, and the star that it used."""
        if not self.has_star:
            return layer(features), torch.ones_like(reach)
        star = reach
        if reach.requires_grad:
            star = reach.detach().lerp(reach, STAR_GRADIENT)
        return star_conv2d(features, star, layer.weight), star

    def refinement_at(self, features: Tensor, star: Tensor, cells: Tensor) -> Tensor:
        """[len(cells), 4]: refine(ReLU(star(features))) at some cells of one level."""
        raise NotImplementedError

    def refined_distances(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        """Only positives and candidates are ever refined, so this branch runs at those locations alone."""
        first = gather_rows(outputs.distances, flat_indices)
        if not self.has_refinement:
            return first
        if torch.compiler.is_exporting():  # a graph of fixed shape is simpler there
            return first * gather_rows(self._refinement_everywhere(outputs), flat_indices).exp()

        images = flat_indices // outputs.logits.shape[1]
        locations = flat_indices % outputs.logits.shape[1]
        log_change = torch.zeros_like(first)
        start = 0
        for level, size in enumerate(outputs.level_sizes):
            rows = ((locations >= start) & (locations < start + size)).nonzero()[:, 0]
            if len(rows) or torch.is_grad_enabled():  # every parameter needs a gradient
                cells = images[rows] * size + locations[rows] - start
                refinement = self.refinement_at(outputs.grid.maps[level], outputs.stars[level], cells)
                log_change = log_change.index_copy(0, rows, self.refine_scales[level] * upcast(refinement))
            start += size
        return first.detach() * log_change.exp()

    def _refinement_everywhere(self, outputs: HeadOutputs) -> Tensor:
        levels = []
        for level, (features, star) in enumerate(zip(outputs.grid.maps, outputs.stars)):
            hidden = star_conv2d(features, star, self.refine_star.weight).relu()
            levels.append(self.refine_scales[level] * self.refine(hidden))
        return flatten_levels(levels, 4)

    def boxes(self, outputs: HeadOutputs, flat_indices: Tensor) -> Tensor:
        points = gather_shared(outputs.grid.points(), flat_indices)
        if torch.compiler.is_exporting():
            return boxes.distance2bbox(points, self.refined_distances(outputs, flat_indices))
        distinct, inverse = flat_indices.unique(return_inverse=True)  # a location's classes share one refinement
        return boxes.distance2bbox(points, self.refined_distances(outputs, distinct)[inverse])

    def match(self, outputs: HeadOutputs, truth: Truth) -> Positives:
        def first_boxes() -> Tensor:
            return boxes.distance2bbox(outputs.grid.points(), outputs.distances)

        locations = Locations(outputs.grid.squares(ANCHOR_SIDE), outputs.level_sizes, outputs.logits, first_boxes)
        return Positives.of(self.assigner(locations, truth), truth, self.num_classes)

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        return self.loss_at(outputs, self.match(outputs, truth))

    def loss_at(self, outputs: HeadOutputs, positives: Positives) -> dict[str, Tensor]:
        """Each box's loss is weighted by its IoU. The last box's IoU is also the target of the score."""
        points = outputs.grid.points()[positives.locations]
        stages = [("box", FIRST_BOX_WEIGHT, gather_rows(outputs.distances, positives.flat_indices))]
        if self.has_refinement:
            stages.append(("refined_box", REFINED_BOX_WEIGHT, self.refined_distances(outputs, positives.flat_indices)))
        terms = {}
        for name, stage_weight, distances in stages:
            predicted = boxes.distance2bbox(points, distances)
            ious = boxes.iou(predicted.detach(), positives.boxes).clamp(min=boxes.EPS)
            box_losses = self.box_loss(predicted, positives.boxes)
            weights = ious if positives.weights is None else ious * positives.weights
            terms[name] = stage_weight * weighted_mean(box_losses, weights)
        return {"class": self.class_loss(outputs.logits, positives, ious, box_losses)} | terms

    def diagnose(self, outputs: HeadOutputs, truth: Truth) -> Diagnostics:
        positives = self.match(outputs, truth)
        diagnostics = self.class_diagnostics(outputs, outputs.logits, positives, self.class_loss)
        if not self.has_star or not len(positives.flat_indices):
            return diagnostics
        best_logits = gather_rows(outputs.logits, positives.flat_indices).amax(1)
        best = positives.flat_indices[best_logits.argmax()][None]
        point = gather_shared(outputs.grid.points(), best)
        first = boxes.distance2bbox(point, gather_rows(outputs.distances, best))
        return diagnostics._replace(star=StarExample(point[0], first[0], self.boxes(outputs, best)[0]))


class VarifocalHead(StarHead):
    """As published."""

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
        self.class_tower = tower(width, depth)
        self.box_block = tower(width, 1)
        self.regress = conv(width, 4)
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.class_star = conv(width, width, bias=None)
        self.classify = conv(width, num_classes, bias=prior_bias())
        if refine:
            self.refine_star = conv(width, width, bias=None)
            self.refine = conv(width, 4)
            self.refine_scales = nn.Parameter(torch.ones(len(self.strides)))

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        logits = []
        distances = []
        stars = []
        box_maps = []
        for level, (features, stride) in enumerate(zip(maps, self.strides)):
            box_features = self.box_tower(features)
            class_features = self.class_tower(features)
            log_reach = self.scales[level] * upcast(self.regress(self.box_block(box_features)))
            reach = FIRST_REACH * log_reach.exp()
            sampled, star = self.sample_star(class_features, reach, self.class_star)
            logits.append(self.classify(sampled.relu()))
            distances.append(reach * stride)
            stars.append(star)
            box_maps.append(box_features)
        grid = Grid(box_maps, self.strides)
        return HeadOutputs(
            flatten_levels(logits, self.num_classes), flatten_levels(distances, 4), stars, grid, grid.level_sizes()
        )

    def refinement_at(self, features: Tensor, star: Tensor, cells: Tensor) -> Tensor:
        """`refine` is 3x3, so the star is needed at each cell's neighbours too."""
        height, width = star.shape[2:]
        taps = torch.arange(9, device=cells.device)
        down = taps // 3 - 1
        across = taps % 3 - 1
        y = cells[:, None] // width % height + down
        x = cells[:, None] % width + across
        on_map = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        neighbours = cells[:, None] + on_map * (down * width + across)
        distinct, inverse = neighbours.unique(return_inverse=True)

        hidden = star_conv2d_at(features, star, self.refine_star.weight, distinct).relu()
        hidden = hidden.index_select(0, inverse.flatten()) * on_map.view(-1, 1)
        patches = hidden.view(-1, 9 * hidden.shape[1])
        return functional.linear(patches, self.refine.weight.permute(0, 2, 3, 1).flatten(1), self.refine.bias)


@dense_builder(SHAPES, predicts_iou=True, loss="varifocal", box_loss="giou", assigner="atss")
def build(parts: Parts, *, star: bool = True, refine: bool = True) -> DenseDetector:
    return parts.detector(parts.head(VarifocalHead, star=star, refine=refine))
