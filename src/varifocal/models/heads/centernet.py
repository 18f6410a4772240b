"""CenterNet (Duan et al., 2019): a box is two corners with like embeddings and a centre between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.assign.matching import inside
from varifocal.losses import gaussian_focal_loss, prior_bias
from varifocal.models.backbone import Backbone
from varifocal.models.contract import ClassLayer, Predictions
from varifocal.models.dense_detector import DenseDetector, choose_shape
from varifocal.models.fpn import FPN
from varifocal.models.heads.corner_pooling import CascadeCornerPool, CentrePool
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.grid import Grid, flatten_levels, gather_rows
from varifocal.models.heads.layers import conv
from varifocal.models.heads.positives import normaliser

SHAPES = (32, 0), (96, 1), (256, 1)  # width and depth, for a small, a middling and a large backbone
STRIDE = 4
OTHER_ROWS = 3  # two offsets and an embedding
PEAKS = 70  # of each kind of keypoint; and in a crowd, all that are confident
CONFIDENT_PEAK = 0.3
MAX_EMBEDDING_GAP = 0.5
LARGE_AREA = 150**2
SIGMA_DIVISORS = 6, 6, 5  # top left, bottom right, centre
GROUPING_WEIGHT = 0.1
LOSS = "gaussian-focal"


class Keypoints(NamedTuple):
    logits: Tensor  # [B, N, C]
    offsets: Tensor  # [B, N, 2], in cells
    embeddings: Tensor  # [B, N]; not used for centres


class HeadOutputs(NamedTuple):
    keypoints: list[Keypoints]  # top left, bottom right, centre
    grid: Grid


class Peaks(NamedTuple):
    points: Tensor  # [B, K, 2]
    scores: Tensor  # [B, K]; 0 marks padding
    labels: Tensor
    embeddings: Tensor


class CenterNetHead(DenseHead):
    strides = (STRIDE,)

    def __init__(self, num_classes: int, width: int, depth: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        pools = CascadeCornerPool(width, top_left=True), CascadeCornerPool(width, top_left=False), CentrePool(width)
        self.branches = nn.ModuleList()
        for pool in pools:
            branch = nn.Sequential(pool)
            for _ in range(depth):
                branch.extend([nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)])
            self.branches.append(branch)
        self.outputs = nn.ModuleList(conv(width, OTHER_ROWS + num_classes, 1) for _ in pools)
        for layer in self.outputs:
            layer.get_parameter("bias").data[OTHER_ROWS:] = prior_bias()

    def class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(layer, OTHER_ROWS) for layer in self.outputs if isinstance(layer, nn.Conv2d)]

    def forward(self, maps: Sequence[Tensor]) -> HeadOutputs:
        keypoints = []
        for branch, output in zip(self.branches, self.outputs):
            rows = flatten_levels([output(branch(maps[0]))], OTHER_ROWS + self.num_classes)
            # One split, as each slice's gradient would be as large as all the classes.
            offsets, embeddings, logits = rows.split([2, 1, self.num_classes], 2)
            keypoints.append(Keypoints(logits, offsets, embeddings[..., 0]))
        return HeadOutputs(keypoints, Grid(maps, self.strides))

    def loss(self, outputs: HeadOutputs, truth: Truth) -> dict[str, Tensor]:
        truth.check_labels(self.num_classes)
        batch_size, _, height, width = outputs.grid.maps[0].shape
        true_boxes = truth.boxes / STRIDE
        radii = _radii(boxes.sizes(true_boxes).ceil())
        num_objects = normaliser(torch.ones_like(truth.labels))
        last_cell = truth.images.new_tensor([width - 1, height - 1])

        in_crowds = inside(outputs.grid.points(0.5), truth.crowds).float()
        outside_crowds = torch.ones_like(outputs.keypoints[0].embeddings)
        outside_crowds.index_add_(0, truth.crowd_images, in_crowds, alpha=-1).clamp_(min=0)

        heatmap_losses = []
        offset_losses = []
        embeddings = []
        true_points = true_boxes[:, :2], true_boxes[:, 2:], boxes.centres(true_boxes)
        for predicted, points, divisor in zip(outputs.keypoints, true_points, SIGMA_DIVISORS):
            cells = torch.minimum(points.long().clamp(min=0), last_cell)
            flat_indices = (truth.images * height + cells[:, 1]) * width + cells[:, 0]
            heatmap = _heatmap((batch_size, height, width, self.num_classes), truth, cells, radii, divisor)
            weight = outside_crowds.flatten().index_fill(0, flat_indices, 1).view_as(outside_crowds)
            total = gaussian_focal_loss(predicted.logits, heatmap, reduction="sum", weight=weight, dim=-1)
            distinct_peaks = (flat_indices * self.num_classes + truth.labels).unique()
            heatmap_losses.append(total / normaliser(torch.ones_like(distinct_peaks)))

            offsets = gather_rows(predicted.offsets, flat_indices)
            offset_losses.append(functional.smooth_l1_loss(offsets, points - cells, reduction="sum"))
            embeddings.append(gather_rows(predicted.embeddings, flat_indices))

        pull, push = _grouping_losses(embeddings[0], embeddings[1], truth)
        return {
            "heatmap": torch.stack(heatmap_losses).sum(),
            "offset": torch.stack(offset_losses).sum() / num_objects,
            "pull": GROUPING_WEIGHT * pull,
            "push": GROUPING_WEIGHT * push,
        }

    def decode(self, raw: HeadOutputs, min_score: float, per_level: int) -> Predictions:
        _, _, height, width = raw.grid.maps[0].shape
        first, last, centres = (_peaks(keypoints, height, width, per_level) for keypoints in raw.keypoints)
        return _triplets(first, last, centres, per_level)


def _peaks(keypoints: Keypoints, height: int, width: int, top_k: int) -> Peaks:
    # Each class's highest value is a peak, so only the best classes can have one of the best peaks.
    class_maxima = keypoints.logits.amax(1)
    classes = class_maxima.topk(_peak_count(class_maxima, top_k)).indices
    num_classes = classes.shape[1]
    maps = keypoints.logits.gather(2, classes[:, None].expand(-1, height * width, -1))
    maps = maps.view(-1, height, width, num_classes)
    highest = functional.max_pool2d(maps.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1)  # channels-last is faster
    maxima = maps.masked_fill(maps < highest, -torch.inf).flatten(1)

    logits, best = maxima.topk(_peak_count(maxima, top_k))
    ranks = torch.arange(best.shape[1], device=best.device)
    is_wanted = (ranks < PEAKS) | (logits > prior_bias(CONFIDENT_PEAK))
    cells = best // num_classes
    rows = cells // width
    corners = torch.stack([cells - rows * width, rows], 2)
    points = (corners + _pick(keypoints.offsets, cells)) * STRIDE
    labels = classes.gather(1, best - cells * num_classes)
    return Peaks(points, logits.sigmoid() * is_wanted, labels, keypoints.embeddings.gather(1, cells))


def _peak_count(logits: Tensor, top_k: int) -> Any:
    """Enough for each image of [B, N] `logits`. A graph must be ready for any crowd."""
    count = top_k
    if not torch.compiler.is_exporting():
        confident = (logits > prior_bias(CONFIDENT_PEAK)).count_nonzero(1)
        count = min(int(confident.max()), top_k)
    return torch.sym_min(max(PEAKS, count), logits.shape[1])


def _triplets(first: Peaks, last: Peaks, centres: Peaks, top_k: int) -> Predictions:
    """The pairs of corners that have a centre in their middle. The others score 0."""
    paired = first.labels[:, :, None] == last.labels[:, None]
    paired = paired & (first.scores[:, :, None] > 0) & (last.scores[:, None] > 0)
    for axis in range(2):
        paired = paired & (first.points[:, :, None, axis] < last.points[:, None, :, axis])
    paired = paired & ((first.embeddings[:, :, None] - last.embeddings[:, None]).abs() <= MAX_EMBEDDING_GAP)
    pair_scores = ((first.scores[:, :, None] + last.scores[:, None]) * paired).flatten(1)
    corner_scores, best = pair_scores.topk(torch.sym_min(top_k, pair_scores.shape[1]))
    firsts = best // last.scores.shape[1]
    lasts = best - firsts * last.scores.shape[1]
    top_left = _pick(first.points, firsts)
    bottom_right = _pick(last.points, lasts)
    labels = first.labels.gather(1, firsts)

    # The middle is a fifth of a large box's side, and a third of a small one's.
    sizes = bottom_right - top_left
    half_middle = torch.where(sizes[..., :1] * sizes[..., 1:] > LARGE_AREA, sizes / 10, sizes / 6)
    middle = (top_left + bottom_right) / 2
    confirms = labels[:, :, None] == centres.labels[:, None]
    for axis in range(2):
        distances = (centres.points[:, None, :, axis] - middle[:, :, None, axis]).abs()
        confirms = confirms & (distances < half_middle[:, :, None, axis])
    centre_scores = (confirms * centres.scores[:, None]).amax(2)
    is_triplet = (corner_scores > 0) & (centre_scores > 0)
    return Predictions(torch.cat([top_left, bottom_right], 2), is_triplet * (corner_scores + centre_scores) / 3, labels)


def _pick(points: Tensor, indices: Tensor) -> Tensor:
    """[B, K, 2], of `points` [B, N, 2] at `indices` [B, K]."""
    return points.gather(1, indices[..., None].expand(-1, -1, 2))


def _radii(sizes: Tensor, overlap: float = 0.7) -> Tensor:
    """CornerNet's radius, as its code has it: each root is divided by 2, not 2a."""
    span = sizes.sum(1)
    area = sizes.prod(1)
    quadratics = [
        (1, span, area * (1 - overlap) / (1 + overlap)),
        (4, 2 * span, (1 - overlap) * area),
        (4 * overlap, -2 * overlap * span, (overlap - 1) * area),
    ]
    roots = [(b + (b * b - 4 * a * c).sqrt()) / 2 for a, b, c in quadratics]
    return torch.stack(roots).amin(0).long().clamp(min=0)


def _heatmap(shape: tuple[int, int, int, int], truth: Truth, cells: Tensor, radii: Tensor, divisor: int) -> Tensor:
    """A Gaussian cut at its radius around each cell, merged by maximum."""
    batch_size, height, width, num_classes = shape
    sides = 2 * radii + 1
    patch_sizes = sides * sides
    patch_starts = patch_sizes.cumsum(0) - patch_sizes
    objects = torch.repeat_interleave(patch_sizes)  # one entry for each cell of each object's patch
    within_patch = torch.arange(len(objects), device=objects.device) - patch_starts[objects]
    dx = within_patch % sides[objects] - radii[objects]
    dy = within_patch // sides[objects] - radii[objects]
    sigmas = sides[objects] / divisor
    values = torch.exp(-(dx * dx + dy * dy) / (2 * sigmas**2))

    x = cells[objects, 0] + dx
    y = cells[objects, 1] + dy
    on_map = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    indices = ((truth.images[objects] * height + y) * width + x) * num_classes + truth.labels[objects]
    heatmap = values.new_zeros(batch_size * height * width * num_classes)
    heatmap.scatter_reduce_(0, indices[on_map], values[on_map], "amax")
    return heatmap.view(batch_size, -1, num_classes)


def _grouping_losses(first: Tensor, last: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """Pull each object's two embeddings together and push different objects apart, summed over images."""
    pull = push = first.sum() * 0
    counts = truth.images.bincount(minlength=truth.batch_size).tolist()
    for count, firsts, lasts in zip(counts, first.split(counts), last.split(counts)):
        means = (firsts + lasts) / 2
        pull = pull + ((firsts - means).square() + (lasts - means).square()).sum() / max(count, 1)
        closeness = (1 - (means[:, None] - means).abs()).relu()
        push = push + (closeness.sum() - count) / max(count * (count - 1), 1)
    return pull, push


def build(
    num_classes: int,
    *,
    pretrained: bool | Path = False,
    backbone: str = "resnet50",
    width: int | None = None,
    depth: int | None = None,
    neck_norm: bool | None = None,
    loss: str = LOSS,
) -> DenseDetector:
    if loss != LOSS:
        raise ValueError(f"centernet cannot use the loss {loss!r}; it takes {LOSS}")
    body = Backbone(backbone, (4, 8, 16, 32), pretrained)
    shape = choose_shape(body, SHAPES, width, depth, neck_norm)
    head = CenterNetHead(num_classes, shape.width, shape.depth)
    neck = FPN(body.channels, shape.width, len(head.strides), norm=shape.neck_norm)
    network = DenseDetector(body, neck, head, shape._asdict())
    network.nms = "soft"
    return network
