"""RetinaNet (Lin et al., 2017): nine anchors to a cell, matched by IoU."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from varifocal import assign, boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.models.heads import anchors
from varifocal.models.heads.dense import DenseHead, Grid, at, conv, joined, tower
from varifocal.models.heads.objective import ClassLoss, Positives


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    codes: Tensor  # [B, N, 4]
    anchors: Tensor  # [N, 4]
    level_sizes: list[int]


class RetinaHead(DenseHead):
    def __init__(
        self,
        classes: int,
        width: int,
        depth: int,
        class_loss: ClassLoss,
        cover: bool,
        *,
        torchvision: bool = False,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.classes, self.class_loss, self.cover, self.torchvision = classes, class_loss, cover, torchvision
        self.class_tower = tower(width, depth, norm=norm)
        self.box_tower = tower(width, depth, norm=norm)
        self.classify = conv(width, anchors.PER_CELL * classes, bias=prior_bias())
        self.regress = conv(width, anchors.PER_CELL * 4)

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        grid = Grid(maps, self.strides)
        return Raw(
            joined([self.classify(self.class_tower(level)) for level in maps], self.classes),
            joined([self.regress(self.box_tower(level)) for level in maps], 4),
            anchors.nine_per_cell(grid, torchvision=self.torchvision),
            [anchors.PER_CELL * size for size in grid.level_sizes()],
        )

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        return anchors.decode(raw.anchors[places % raw.anchors.shape[0]], at(raw.codes, places))

    def match(self, raw: Raw, truth: Truth) -> Tensor:
        return assign.max_iou(raw.anchors, truth, cover=self.cover)

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, self.classes)
        wanted = anchors.encode(raw.anchors[positives.locations], positives.boxes)
        box_losses = (at(raw.codes, positives.places) - wanted).abs().sum(1)
        ious = boxes.iou(self.boxes(raw, positives.places), positives.boxes)
        return {
            "class": self.class_loss(raw.logits, positives, ious, box_losses),
            "box": box_losses.sum() / positives.total,
        }
