"""CenterNet (Duan et al., 2019): a box is two corners with like embeddings and a centre between them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.assign.claims import inside
from varifocal.losses import gaussian_focal_loss, prior_bias
from varifocal.models.heads.corner_pooling import CascadeCornerPool, CentrePool
from varifocal.models.heads.dense import Candidates, DenseHead, Grid, at, conv, joined
from varifocal.models.heads.objective import ClassLoss, normaliser

STRIDE = 4
PEAKS = 70
MAX_EMBEDDING_GAP = 0.5
LARGE_AREA = 150**2
SIGMA_DIVISORS = 6, 6, 5  # top left, bottom right, centre


class Keypoints(NamedTuple):
    logits: Tensor  # [B, N, C]
    offsets: Tensor  # [B, N, 2], in cells
    embeddings: Tensor  # [B, N]; not used for centres


class Raw(NamedTuple):
    keypoints: list[Keypoints]  # top left, bottom right, centre
    grid: Grid


class CenterNetHead(DenseHead):
    strides = (STRIDE,)

    def __init__(self, classes: int, width: int, depth: int, class_loss: ClassLoss, cover: bool) -> None:
        super().__init__()
        self.classes = classes
        pools = CascadeCornerPool(width, top_left=True), CascadeCornerPool(width, top_left=False), CentrePool(width)

        def hidden() -> list[nn.Module]:
            return [layer for _ in range(depth) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU(True))]

        self.branches = nn.ModuleList(nn.Sequential(pool, *hidden()) for pool in pools)
        self.outputs = nn.ModuleList(conv(width, 3 + classes, 1) for _ in pools)
        for layer, others in self.class_layers():
            layer.get_parameter("bias").data[others:] = prior_bias()

    def class_layers(self) -> list[tuple[nn.Conv2d, int]]:
        return [(layer, 3) for layer in self.outputs]  # type: ignore[misc]

    def forward(self, maps: Sequence[Tensor]) -> Raw:
        keypoints = []
        for branch, output in zip(self.branches, self.outputs):
            # One split, as each slice's gradient would be as large as all the classes.
            offsets, embeddings, logits = joined([output(branch(maps[0]))], 3 + self.classes).split(
                [2, 1, self.classes], 2
            )
            keypoints.append(Keypoints(logits, offsets, embeddings[..., 0]))
        return Raw(keypoints, Grid(maps, self.strides))

    def loss(self, raw: Raw, truth: Truth) -> dict[str, Tensor]:
        batch, _, height, width = raw.grid.maps[0].shape
        own = truth.boxes / STRIDE
        radii, count = _radii(boxes.sizes(own).ceil()), normaliser(torch.ones_like(truth.labels))
        weight = torch.ones_like(raw.keypoints[0].embeddings)
        crowded = inside(raw.grid.points(0.5), truth.crowds).float()
        weight.index_add_(0, truth.crowd_images, crowded, alpha=-1).clamp_(min=0)
        heat, offset, embeddings = [], [], []
        wanted = own[:, :2], own[:, 2:], boxes.centres(own)
        for predicted, points, divisor in zip(raw.keypoints, wanted, SIGMA_DIVISORS):
            cells = torch.minimum(points.long().clamp(min=0), truth.images.new_tensor([width - 1, height - 1]))
            places = (truth.images * height + cells[:, 1]) * width + cells[:, 0]
            heatmap = _heatmap((batch, height, width, self.classes), truth, cells, radii, divisor)
            counted = weight.flatten().index_fill(0, places, 1).view_as(weight)
            total = gaussian_focal_loss(predicted.logits, heatmap, reduction="sum", weight=counted)
            heat.append(total / normaliser(torch.ones_like((places * self.classes + truth.labels).unique())))
            offset.append(functional.smooth_l1_loss(at(predicted.offsets, places), points - cells, reduction="sum"))
            embeddings.append(at(predicted.embeddings, places))
        pull, push = _grouping(embeddings[0], embeddings[1], truth)
        return {
            "heatmap": torch.stack(heat).sum(),
            "offset": torch.stack(offset).sum() / count,
            "pull": 0.1 * pull,
            "push": 0.1 * push,
        }

    def decode(self, raw: Raw, min_score: float, per_level: int) -> Candidates:
        batch, _, height, width = raw.grid.maps[0].shape
        found = []
        for image in range(batch):
            first, last, centre = (_peaks(keypoints, image, height, width) for keypoints in raw.keypoints)
            paired = (first.labels[:, None] == last.labels) & (first.points[:, None] < last.points).all(-1)
            paired &= (first.embeddings[:, None] - last.embeddings).abs() <= MAX_EMBEDDING_GAP
            a, b = paired.nonzero().T
            corner_scores, best = (first.scores[a] + last.scores[b]).topk(min(per_level, len(a)))
            corners, labels = torch.cat([first.points[a[best]], last.points[b[best]]], 1), first.labels[a[best]]
            half = boxes.sizes(corners) / torch.where(boxes.area(corners) > LARGE_AREA, 10, 6)[:, None]
            middle = boxes.around(boxes.centres(corners), half.repeat(1, 2))
            confirms = inside(centre.points, middle) & (labels[:, None] == centre.labels)
            scores = (corner_scores + (confirms * centre.scores).amax(1)) / 3
            keep = confirms.any(1) & (scores > min_score)
            found.append((torch.full_like(labels, image)[keep], corners[keep], scores[keep], labels[keep]))
        return Candidates(*map(torch.cat, zip(*found)))


class _Peaks(NamedTuple):
    points: Tensor
    scores: Tensor
    labels: Tensor
    embeddings: Tensor


def _peaks(keypoints: Keypoints, image: int, height: int, width: int) -> _Peaks:
    # Each class's highest value is a peak, so only the best classes can have one of the best peaks.
    classes = keypoints.logits[image].amax(0).topk(min(PEAKS, keypoints.logits.shape[2])).indices.sort().values
    maps = keypoints.logits[image].index_select(1, classes).view(1, height, width, -1)
    highest = functional.max_pool2d(maps.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1)  # channels-last is faster
    maxima = maps.masked_fill(maps < highest, -torch.inf).flatten()
    logits, best = maxima.topk(min(PEAKS, len(maxima)))
    cells = best // len(classes)
    points = (torch.stack([cells % width, cells // width], 1) + keypoints.offsets[image, cells]) * STRIDE
    return _Peaks(points, logits.sigmoid(), classes[best % len(classes)], keypoints.embeddings[image, cells])


def _radii(sizes: Tensor, overlap: float = 0.7) -> Tensor:
    """CornerNet's radius, as its code has it: each root is divided by 2, not 2a."""
    span, area = sizes.sum(1), sizes.prod(1)
    cases = [
        (1, span, area * (1 - overlap) / (1 + overlap)),
        (4, 2 * span, (1 - overlap) * area),
        (4 * overlap, -2 * overlap * span, (overlap - 1) * area),
    ]
    return torch.stack([(b + (b * b - 4 * a * c).sqrt()) / 2 for a, b, c in cases]).amin(0).long().clamp(min=0)


def _heatmap(shape: tuple[int, int, int, int], truth: Truth, cells: Tensor, radii: Tensor, divisor: int) -> Tensor:
    """A Gaussian cut at its radius around each cell, merged by maximum."""
    batch, height, width, classes = shape
    sides = 2 * radii + 1
    owner = torch.repeat_interleave(sides * sides)
    slot = torch.arange(len(owner), device=owner.device) - ((sides * sides).cumsum(0) - sides * sides)[owner]
    dx, dy = slot % sides[owner] - radii[owner], slot // sides[owner] - radii[owner]
    values = torch.exp(-(dx * dx + dy * dy) / (2 * (sides[owner] / divisor) ** 2))
    x, y = cells[owner, 0] + dx, cells[owner, 1] + dy
    on_map = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    index = ((truth.images[owner] * height + y) * width + x) * classes + truth.labels[owner]
    heatmap = values.new_zeros(batch * height * width * classes)
    return heatmap.scatter_reduce_(0, index[on_map], values[on_map], "amax").view(batch, -1, classes)


def _grouping(first: Tensor, last: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """Pull each object's two embeddings together and push different objects apart, summed over images."""
    pull = push = first.sum() * 0
    counts = truth.images.bincount().tolist()
    for a, b in zip(first.split(counts), last.split(counts)) if counts else ():
        n, mean = len(a), (a + b) / 2
        pull = pull + ((a - mean).square() + (b - mean).square()).sum() / max(n, 1)
        push = push + ((1 - (mean[:, None] - mean).abs()).relu().sum() - n) / max(n * (n - 1), 1)
    return pull, push
