"""The rules that make locations positive.

`anchors` is [N, 4], and a location's point is its anchor's centre. With `cover`, every object gets a positive,
even where the published rule would leave it none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.assign.cover import cover_all
from varifocal.assign.matching import (
    BACKGROUND,
    IGNORED,
    Matches,
    ignore_crowds,
    inside,
    iou_table,
    pairs_to_check,
    resolve_matches,
    row_indices,
)
from varifocal.assign.truth import Truth


@torch.no_grad()
def atss(anchors: Tensor, level_sizes: Sequence[int], truth: Truth, *, top_k: int = 9, cover: bool = True) -> Tensor:
    """ATSS: of each level's nearest points, those inside the box whose anchor IoU reaches mean + std."""
    points = boxes.centres(anchors)
    x, y = points.T.contiguous()

    def candidate_matches(chunk: slice) -> Matches:
        true_boxes = truth.boxes[chunk]
        centres = boxes.centres(true_boxes)
        distances = ((x - centres[:, :1]).square() + (y - centres[:, 1:]).square()).sqrt()
        image_ends = truth.padded_sizes[truth.images[chunk]]
        in_padding = (x >= image_ends[:, :1]) | (y >= image_ends[:, 1:])
        distances.masked_fill_(in_padding, torch.inf)

        nearest = _nearest_in_each_level(distances, level_sizes, top_k)
        valid = distances.gather(1, nearest).isfinite()
        ious = boxes.iou(anchors[nearest], true_boxes[:, None])
        count = valid.sum(1, keepdim=True)
        mean = (ious * valid).sum(1, keepdim=True) / count
        variance = ((ious - mean) * valid).square().sum(1, keepdim=True) / (count - 1).clamp(min=1)

        in_box = boxes.distances_to_sides(points[nearest], true_boxes[:, None]).amin(-1) > 0.01
        is_match = valid & in_box & (ious >= mean + variance.sqrt())
        return Matches(row_indices(nearest), nearest, ious.where(is_match, -torch.inf))

    matched = resolve_matches(candidate_matches, truth, len(anchors))
    return _finish(matched, anchors, truth, cover)


def _nearest_in_each_level(distances: Tensor, level_sizes: Sequence[int], top_k: int) -> Tensor:
    nearest = []
    start = 0
    for level in distances.split(list(level_sizes), 1):
        size = level.shape[1]
        nearest.append(level.topk(min(top_k, size), largest=False).indices + start)
        start += size
    return torch.cat(nearest, 1)


@torch.no_grad()
def max_iou(
    anchors: Tensor, truth: Truth, *, positive: float = 0.5, negative: float = 0.4, cover: bool = True
) -> Tensor:
    """RetinaNet's rule: an anchor is positive from IoU `positive`, and ignored from `negative` up to that.

    Each object also takes its best anchors, ties included.
    """
    sides = anchors.T.contiguous()
    objects_near = anchors.new_zeros(truth.batch_size * len(anchors), dtype=torch.float32)

    def candidate_matches(chunk: slice) -> Matches:
        all_ious = iou_table(truth.boxes[chunk], sides)
        best_ious = all_ious.amax(1).clamp(min=boxes.EPS)
        objects, locations = pairs_to_check(all_ious >= best_ious.clamp(max=negative)[:, None])
        ious = all_ious[objects, locations]
        flat_indices = truth.images[chunk][objects] * len(anchors) + locations
        objects_near.index_add_(0, flat_indices.flatten(), (ious >= negative).flatten().float())

        is_best = ious == best_ious[objects]
        quality = ious + is_best  # an object's best anchor outranks any other match
        return Matches(objects, locations, quality.where(is_best | (ious >= positive), -torch.inf))

    matched = resolve_matches(candidate_matches, truth, len(anchors))
    matched.masked_fill_((objects_near.view_as(matched) > 0) & (matched == BACKGROUND), IGNORED)
    return _finish(matched, anchors, truth, cover)


@torch.no_grad()
def fcos(anchors: Tensor, ranges: Tensor, truth: Truth, *, cover: bool = True) -> Tensor:
    """FCOS: points inside a box whose farthest side is within their [N, 2] `ranges`; the smallest box wins."""
    points = boxes.centres(anchors)

    def candidate_matches(chunk: slice) -> Matches:
        true_boxes = truth.boxes[chunk]
        in_box = inside(points, true_boxes)
        objects, locations = pairs_to_check(in_box)
        farthest = boxes.distances_to_sides(points[locations], true_boxes[objects]).amax(-1)
        in_range = (farthest >= ranges[locations, 0]) & (farthest <= ranges[locations, 1])
        quality = -boxes.area(true_boxes)[objects]
        return Matches(objects, locations, quality.where(in_box[objects, locations] & in_range, -torch.inf))

    matched = resolve_matches(candidate_matches, truth, len(anchors))
    return _finish(matched, anchors, truth, cover)


@torch.no_grad()
def task_aligned(
    anchors: Tensor,
    logits: Tensor,
    predicted: Tensor,
    truth: Truth,
    *,
    top_k: int = 13,
    alpha: float = 1.0,
    beta: float = 6.0,
    inside_first: bool = False,
    cover: bool = True,
) -> Tensor:
    """TOOD: each object's `top_k` locations by p^alpha IoU^beta, of those inside it; the higher IoU wins.

    `logits` is [B, N, C] and `predicted` is [B, N, 4]. With `inside_first`, only points inside the box compete
    for the `top_k` places, which is also much cheaper.
    """
    truth.check_labels(logits.shape[2])
    points = boxes.centres(anchors)

    def candidate_matches(chunk: slice) -> Matches:
        true_boxes = truth.boxes[chunk]
        images = truth.images[chunk]
        labels = truth.labels[chunk]

        def ious_of(objects: Tensor, locations: Tensor) -> Tensor:
            return boxes.iou(predicted[images[objects], locations].float(), true_boxes[objects])

        in_box = inside(points, true_boxes)
        competing = in_box if inside_first else _touching(predicted, true_boxes, images)
        objects, locations = pairs_to_check(competing)
        scores = logits[images[objects], locations, labels[objects]].float().sigmoid()
        products = scores**alpha * ious_of(objects, locations) ** beta
        alignment = true_boxes.new_zeros(in_box.shape)
        alignment[objects, locations] = products.where(competing[objects, locations], 0)

        best = alignment.topk(min(top_k, len(points)))
        objects = row_indices(true_boxes)
        is_match = (best.values > 0) & in_box.gather(1, best.indices)
        return Matches(objects, best.indices, ious_of(objects, best.indices).where(is_match, -torch.inf))

    matched = resolve_matches(candidate_matches, truth, len(anchors))
    return _finish(matched, anchors, truth, cover)


def _touching(predicted: Tensor, true_boxes: Tensor, images: Tensor) -> Tensor:
    """[objects, N]: the predictions that have an IoU above 0."""
    left, top, right, bottom = predicted.permute(2, 0, 1).contiguous().index_select(1, images)
    x1, y1, x2, y2 = true_boxes.T[:, :, None]
    return (left < x2) & (right > x1) & (top < y2) & (bottom > y1)


def _finish(matched: Tensor, anchors: Tensor, truth: Truth, cover: bool) -> Tensor:
    """The steps that follow every published rule."""
    if cover:
        matched = cover_all(matched, anchors, truth)
    return ignore_crowds(matched, boxes.centres(anchors), truth)
