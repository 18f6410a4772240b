"""RetinaNet and FCOS as torchvision has them, so that its weights give its detections."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from varifocal.losses import prior_bias
from varifocal.losses.arguments import upcast
from varifocal.models.backbone import Backbone
from varifocal.models.contract import Predictions
from varifocal.models.dense_detector import DenseDetector, choose_shape
from varifocal.models.fpn import FPN
from varifocal.models.heads import anchors
from varifocal.models.heads.assignment import Assigner, choose_assigner
from varifocal.models.heads.box_losses import BoxLoss, choose_box_loss
from varifocal.models.heads.class_losses import ClassLossChoice, choose_class_loss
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


def build_retinanet(
    num_classes: int,
    *,
    pretrained: bool | Path = False,
    backbone: str = "resnet50",
    width: int | None = None,
    depth: int | None = None,
    neck_norm: bool | None = None,
    loss: ClassLossChoice = "focal",
    alpha: float | None = None,
    gamma: float | None = None,
    box_loss: str | BoxLoss | None = None,
    assigner: str | Assigner = "max-iou",
    cover: bool = True,
    norm: bool = False,
) -> DenseDetector:
    """With `norm`, it is the second version, which also takes P6 from the backbone."""
    class_loss = choose_class_loss(loss, alpha, gamma)
    body = Backbone(backbone, pretrained=pretrained)
    shape = choose_shape(body, SHAPES, width, depth, neck_norm)
    head = TorchvisionRetinaHead(
        num_classes,
        shape.width,
        shape.depth,
        class_loss,
        choose_box_loss(box_loss) if box_loss else None,
        choose_assigner(assigner, cover),
        norm=norm,
    )
    neck = FPN(body.channels, shape.width, len(head.strides), norm=shape.neck_norm, p6_from_backbone=norm)
    network = DenseDetector(body, neck, head, shape._asdict() | class_loss.saved_options())
    network.nms_iou = 0.5
    return network


def build_fcos(
    num_classes: int,
    *,
    pretrained: bool | Path = False,
    backbone: str = "resnet50",
    width: int | None = None,
    depth: int | None = None,
    neck_norm: bool | None = None,
    loss: ClassLossChoice = "focal",
    alpha: float | None = None,
    gamma: float | None = None,
    box_loss: str | BoxLoss = "giou",
    assigner: str | Assigner = "fcos",
    cover: bool = True,
) -> DenseDetector:
    class_loss = choose_class_loss(loss, alpha, gamma)
    body = Backbone(backbone, pretrained=pretrained)
    shape = choose_shape(body, SHAPES, width, depth, neck_norm)
    head = TorchvisionFCOSHead(
        num_classes, shape.width, shape.depth, class_loss, choose_box_loss(box_loss), choose_assigner(assigner, cover)
    )
    neck = FPN(body.channels, shape.width, len(head.strides), norm=shape.neck_norm)
    network = DenseDetector(body, neck, head, shape._asdict() | class_loss.saved_options())
    network.nms_iou = 0.5
    return network
