"""RetinaNet and FCOS as torchvision has them, so that its weights give its detections."""

from collections.abc import Sequence

from torch import Tensor

from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.contract import Predictions
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.heads import anchors
from varifocal.models.heads.building import Parts, dense_builder
from varifocal.models.heads.fcos import SHAPES, FCOSHead, HeadOutputs
from varifocal.models.heads.grid import Grid, flatten_levels
from varifocal.models.heads.layers import conv, tower
from varifocal.models.heads.retinanet import RetinaHead


def _points(grid: Grid) -> Tensor:
    """torchvision steps by image size // map size, which is not the stride on its two coarsest levels."""
    height = grid.maps[0].shape[2] * grid.strides[0]
    width = grid.maps[0].shape[3] * grid.strides[0]
    return grid.points(steps=[(width // level.shape[3], height // level.shape[2]) for level in grid.maps])


class TorchvisionRetinaHead(RetinaHead):
    def make_anchors(self, grid: Grid) -> Tensor:
        """Rounded to whole pixels."""
        per_level = []
        for stride in grid.strides:
            whole_sides = [int(side) for side in anchors.sides(stride)]
            per_level.append([(round(x), round(y)) for x, y in anchors.half_sizes(whole_sides)])
        return anchors.around_points(_points(grid), grid.per_location(per_level))


class TorchvisionFCOSHead(FCOSHead):
    """Distances come from a ReLU, centerness from the box tower, and the score is a geometric mean."""

    def add_layers(self, width: int, depth: int) -> None:
        self.class_tower = tower(width, depth, bias=True)
        self.box_tower = tower(width, depth, bias=True)
        self.classify = conv(width, self.num_classes, bias=prior_bias())
        self.regress = conv(width, 4, bias=1.0)

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        box_maps = [self.box_tower(level) for level in maps]
        logits = flatten_levels([self.classify(self.class_tower(level)) for level in maps], self.num_classes)
        distances = [upcast(self.regress(level)).relu() * stride for level, stride in zip(box_maps, self.strides)]
        grid = Grid(maps, self.strides)
        centerness_logits = self.centerness_logits(box_maps)
        return HeadOutputs(
            logits, flatten_levels(distances, 4), centerness_logits, _points(grid), grid, grid.level_sizes()
        )

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        logits = raw.logits
        if raw.centerness_logits is not None:
            scores = logits.sigmoid() * raw.centerness_logits.sigmoid()[..., None]
            logits = scores.sqrt().logit()
        return self.candidates(raw, logits, min_score, per_level)[0]


@dense_builder(SHAPES, assigner="max-iou")
def build_retinanet(parts: Parts, *, norm: bool = False) -> DenseDetector:
    """With `norm`, it is the second version, which also takes P6 from the backbone."""
    network = parts.detector(parts.head(TorchvisionRetinaHead, norm=norm), p6_from_backbone=norm)
    network.nms_iou = 0.5
    return network


@dense_builder(SHAPES, box_loss="giou", assigner="fcos")
def build_fcos(parts: Parts) -> DenseDetector:
    network = parts.detector(parts.head(TorchvisionFCOSHead))
    network.nms_iou = 0.5
    return network
