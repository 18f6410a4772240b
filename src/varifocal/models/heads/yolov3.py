"""YOLOv3 (Redmon and Farhadi, 2018): one anchor for each object, and objectness apart from the classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from varifocal import boxes
from varifocal.assign import BACKGROUND, IGNORED, Truth
from varifocal.assign.claims import chunks, ignore_crowds, settle
from varifocal.losses import IGNORE, prior_bias, sigmoid_cross_entropy, sigmoid_focal_loss
from varifocal.models.heads.dense import Candidates, DenseHead, Grid, at, conv, joined
from varifocal.models.heads.objective import ClassLoss, Positives

SHAPES = (  # width and height, per level
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
IGNORE_IOU = 0.7


class Raw(NamedTuple):
    logits: Tensor  # [B, N, C]
    codes: Tensor  # [B, N, 4]
    objectness: Tensor  # [B, N, 1]
    priors: Tensor  # [N, 5]: the cell's corner, the anchor's size, and the stride
    grid: Grid
    level_sizes: list[int]


class YOLOv3Head(DenseHead):
    strides = 8, 16, 32

    def __init__(self, classes: int, width: int, depth: int, class_loss: ClassLoss, cover: bool) -> None:
        super().__init__()
        self.classes, self.class_loss = classes, class_loss

        def block() -> nn.Module:
            layer = nn.Conv2d(width, width, 3, padding=1, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(width), nn.LeakyReLU(0.1, inplace=True))

        self.towers = nn.ModuleList(nn.Sequential(*(block() for _ in range(depth))) for _ in self.strides)
        self.outputs = nn.ModuleList(conv(width, 3 * (5 + classes), 1) for _ in self.strides)
        for layer, _ in self.class_layers():
            layer.get_parameter("bias").data.view(3, -1)[:, 4] = prior_bias()

    def class_layers(self) -> list[tuple[nn.Conv2d, int]]:
        return [(layer, 5) for layer in self.outputs]  # type: ignore[misc]

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        levels = [output(tower(level)) for output, tower, level in zip(self.outputs, self.towers, maps)]
        codes, objectness, logits = joined(levels, 5 + self.classes).split([4, 1, self.classes], -1)
        grid = Grid(maps, self.strides)
        shapes = grid.per_location([[(*shape, s) for shape in level] for level, s in zip(SHAPES, self.strides)])
        priors = torch.cat([grid.points()[:, None].expand(-1, 3, -1), shapes], -1).flatten(0, 1)
        return Raw(logits, codes, objectness, priors, grid, [3 * size for size in grid.level_sizes()])

    def boxes(self, raw: Raw, places: Tensor) -> Tensor:
        return _decode(raw.priors[places % raw.priors.shape[0]], at(raw.codes, places))

    def ranking(self, raw: Raw) -> Tensor:
        return (raw.objectness.sigmoid() * raw.logits.sigmoid()).logit()

    def decode(self, raw: Raw, min_score: float, per_level: int) -> Candidates:
        likely = (raw.objectness[..., 0].sigmoid() >= min_score).any(0)  # no score exceeds its objectness
        logits, codes, objectness = (values[:, likely] for values in raw[:3])
        sizes = [int(level.sum()) for level in likely.split(raw.level_sizes)]
        return super().decode(Raw(logits, codes, objectness, raw.priors[likely], raw.grid, sizes), min_score, per_level)

    @torch.no_grad()
    def match(self, raw: Raw, truth: Truth) -> Tensor:
        shapes = truth.boxes.new_tensor(SHAPES).view(9, 2)
        sizes = truth.images.new_tensor(raw.level_sizes)
        starts = sizes.cumsum(0) - sizes
        extents = truth.images.new_tensor([[level.shape[3], level.shape[2]] for level in raw.grid.maps])

        def claim(chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
            own = truth.boxes[chunk]
            overlap = torch.minimum(boxes.sizes(own)[:, None], shapes).prod(-1)
            iou, shape = (overlap / (boxes.area(own)[:, None] + shapes.prod(-1) - overlap)).max(1)
            level = shape // 3
            cell = (boxes.centres(own) / own.new_tensor(self.strides)[level, None]).long()
            x, y = torch.minimum(cell.clamp(min=0), extents[level] - 1).T
            location = starts[level] + (y * extents[level, 0] + x) * 3 + shape % 3
            return torch.arange(len(own), device=own.device), location, iou

        matched = settle(claim, truth, len(raw.priors))
        for image, predicted in enumerate(_decode(raw.priors, raw.codes)):
            own = truth.boxes[truth.images == image]
            for chunk in chunks(len(own), len(predicted)):
                close = (boxes.iou(own[chunk, None], predicted) > IGNORE_IOU).any(0)
                matched[image, close & (matched[image] == BACKGROUND)] = IGNORED
        return ignore_crowds(matched, raw.priors[:, :2] + raw.priors[:, 4:] / 2, truth)

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        positives = Positives.of(self.match(raw, truth), truth, self.classes)
        corner, size, stride = raw.priors[positives.locations].split([2, 2, 1], 1)
        codes, true = at(raw.codes, positives.places), positives.boxes
        place = sigmoid_cross_entropy(codes[:, :2], ((boxes.centres(true) - corner) / stride).clamp(0, 1))
        scale = (codes[:, 2:] - (boxes.sizes(true) / size).log()).square() / 2
        image_area = raw.grid.level_sizes()[0] * self.strides[0] ** 2
        small_first = 2 - (boxes.area(true) / image_area).clamp(max=1)
        # As labels of one class: 0 is an object and 1 is background.
        is_object = torch.where(positives.labels == IGNORE, IGNORE, (positives.labels == self.classes).long())
        classes = one_hot(truth.labels[positives.objects], self.classes)
        focus = self.class_loss.alpha, self.class_loss.gamma, "sum"
        terms = {
            "objectness": sigmoid_focal_loss(raw.objectness, is_object, *focus),
            "class": sigmoid_focal_loss(at(raw.logits, positives.places), classes, *focus),
            "box": (small_first * (place + scale).sum(1)).sum(),
        }
        return {name: total / positives.total for name, total in terms.items()}


def _decode(priors: Tensor, codes: Tensor) -> Tensor:
    centre = priors[..., :2] + codes[..., :2].sigmoid() * priors[..., 4:]
    half = priors[..., 2:4] * codes[..., 2:].exp() / 2
    return torch.cat([centre - half, centre + half], -1)
