"""IoU-aware RetinaNet (Wu et al., 2020): each anchor also predicts its box's IoU, which joins the score."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from varifocal import assign, boxes
from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.models.heads import anchors
from varifocal.models.heads.dense import Candidates, DenseHead, Grid, at, conv, joined, select, tower
from varifocal.models.heads.objective import ClassLoss, Positives


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    codes: Tensor  # [B, N, 4]
    iou_logits: Tensor  # [B, N]
    anchors: Tensor  # [N, 4]
    level_sizes: list[int]


class IoUAwareRetinaHead(DenseHead):
    raises_scores = True

    def __init__(self, classes: int, width: int, depth: int, class_loss: ClassLoss, cover: bool) -> None:
        super().__init__()
        self.classes, self.class_loss, self.cover = classes, class_loss, cover
        self.class_tower = tower(width, depth, norm=False)
        self.box_tower = tower(width, depth, norm=False)
        self.classify = conv(width, anchors.PER_CELL * classes, bias=prior_bias())
        self.regress = conv(width, anchors.PER_CELL * 4)
        self.predict_iou = conv(width, anchors.PER_CELL)

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        grid, for_boxes = Grid(maps, self.strides), [self.box_tower(level) for level in maps]
        return Raw(
            joined([self.classify(self.class_tower(level)) for level in maps], self.classes),
            joined([self.regress(level) for level in for_boxes], 4),
            joined([self.predict_iou(level) for level in for_boxes], 1)[..., 0],
            anchors.nine_per_cell(grid),
            [anchors.PER_CELL * size for size in grid.level_sizes()],
        )

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        return anchors.decode(raw.anchors[places % raw.anchors.shape[0]], at(raw.codes, places))

    def rescore(self, raw: Raw, places: Tensor, scores: Tensor) -> Tensor:
        return (scores * at(raw.iou_logits, places).sigmoid()).sqrt()

    def decode(self, raw: Raw, min_score: float, per_level: int) -> Candidates:
        places, labels, scores = select(raw.logits, raw.level_sizes, min_score, per_level)
        found = places // len(raw.anchors), self.boxes(raw, places), self.rescore(raw, places, scores), labels
        return Candidates(*found, at(raw.iou_logits, places).sigmoid())

    def match(self, raw: Raw, truth: Truth) -> Tensor:
        return assign.max_iou(raw.anchors, truth, cover=self.cover)

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, self.classes)
        wanted = anchors.encode(raw.anchors[positives.locations], positives.boxes)
        box_losses = (at(raw.codes, positives.places) - wanted).abs().sum(1)
        ious = boxes.iou(self.boxes(raw, positives.places), positives.boxes)
        # PyTorch's loss and not ours, because the authors let the gradient reach the box through the target.
        iou_loss = binary_cross_entropy_with_logits(at(raw.iou_logits, positives.places), ious, reduction="sum")
        return {
            "class": self.class_loss(raw.logits, positives, ious, box_losses),
            "box": box_losses.sum() / positives.total,
            "iou": iou_loss / positives.total,
        }
