"""The rules that make locations positive.

`anchors` is [N, 4], and a location's point is its anchor's centre. With `cover`, every object gets a positive,
even where the published rule would leave it none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.assign.claims import BACKGROUND, IGNORED, Truth, finish, inside, settle

Claims = tuple[Tensor, Tensor, Tensor]


@torch.no_grad()
def atss(anchors: Tensor, level_sizes: Sequence[int], truth: Truth, *, top_k: int = 9, cover: bool = True) -> Tensor:
    """ATSS: of each level's nearest points, those inside the box whose anchor IoU reaches mean + std."""
    points = boxes.centres(anchors)
    x, y = points.T.contiguous()

    def claim(chunk: slice) -> Claims:
        own, ends = truth.boxes[chunk], truth.extents[truth.images[chunk]]
        centre = boxes.centres(own)
        distance = ((x - centre[:, :1]).square() + (y - centre[:, 1:]).square()).sqrt()
        distance.masked_fill_((x >= ends[:, :1]) | (y >= ends[:, 1:]), torch.inf)
        nearest, start = [], 0
        for level in distance.split(list(level_sizes), 1):
            nearest.append(level.topk(min(top_k, level.shape[1]), largest=False).indices + start)
            start += level.shape[1]
        candidates = torch.cat(nearest, 1)
        real = distance.gather(1, candidates).isfinite()
        iou = boxes.iou(anchors[candidates], own[:, None])
        count = real.sum(1, keepdim=True)
        mean = (iou * real).sum(1, keepdim=True) / count
        spread = (((iou - mean) * real).square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
        within = boxes.distances_to_sides(points[candidates], own[:, None]).amin(-1) > 0.01
        objects, slots = (real & within & (iou >= mean + spread)).nonzero().T
        return objects, candidates[objects, slots], iou[objects, slots]

    return finish(settle(claim, truth, len(anchors)), anchors, truth, cover)


@torch.no_grad()
def max_iou(
    anchors: Tensor, truth: Truth, *, positive: float = 0.5, negative: float = 0.4, cover: bool = True
) -> Tensor:
    """RetinaNet's rule: an anchor is positive from IoU `positive`, and ignored from `negative` up to that.

    Each object also takes its best anchors, ties included.
    """
    left, top, right, bottom = anchors.T.contiguous()
    areas = boxes.area(anchors)
    near = torch.zeros(len(truth.extents), len(anchors), dtype=torch.bool, device=anchors.device)

    def claim(chunk: slice) -> Claims:
        own = truth.boxes[chunk]
        x1, y1, x2, y2 = own.T[:, :, None]
        # By coordinate and in place, which at this size is several times faster than `boxes.iou`.
        overlap = torch.minimum(right, x2).sub_(torch.maximum(left, x1)).clamp_(min=0)
        overlap *= torch.minimum(bottom, y2).sub_(torch.maximum(top, y1)).clamp_(min=0)
        iou = overlap.div_((areas + boxes.area(own)[:, None]).sub_(overlap))
        best = iou.amax(1).clamp(min=boxes.EPS)
        objects, locations = (iou >= best.clamp(max=negative)[:, None]).nonzero().T
        value = iou[objects, locations]
        close = value >= negative
        near[truth.images[chunk][objects[close]], locations[close]] = True
        is_best = value == best[objects]
        keep = is_best | (value >= positive)
        return objects[keep], locations[keep], (value + is_best)[keep]

    matched = settle(claim, truth, len(anchors))
    return finish(matched.masked_fill_(near & (matched == BACKGROUND), IGNORED), anchors, truth, cover)


@torch.no_grad()
def fcos(anchors: Tensor, ranges: Tensor, truth: Truth, *, cover: bool = True) -> Tensor:
    """FCOS: points inside a box whose farthest side is within their [N, 2] `ranges`; the smallest box wins."""
    points = boxes.centres(anchors)

    def claim(chunk: slice) -> Claims:
        own = truth.boxes[chunk]
        objects, locations = inside(points, own).nonzero().T
        reach = boxes.distances_to_sides(points[locations], own[objects]).amax(-1)
        keep = (reach >= ranges[locations, 0]) & (reach <= ranges[locations, 1])
        return objects[keep], locations[keep], -boxes.area(own)[objects[keep]]

    return finish(settle(claim, truth, len(anchors)), anchors, truth, cover)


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
    points = boxes.centres(anchors)
    sides = () if inside_first else predicted.permute(2, 0, 1).contiguous()

    def touching(own: Tensor, images: Tensor) -> Tensor:
        """No other prediction has an IoU above 0."""
        left, top, right, bottom = (side.index_select(0, images) for side in sides)
        x1, y1, x2, y2 = own.T[:, :, None]
        return (left < x2) & (right > x1) & (top < y2) & (bottom > y1)

    def claim(chunk: slice) -> Claims:
        own, images, labels = truth.boxes[chunk], truth.images[chunk], truth.labels[chunk]
        within = inside(points, own)
        objects, locations = (within if inside_first else touching(own, images)).nonzero().T
        iou = boxes.iou(predicted[images[objects], locations].float(), own[objects])
        score = logits[images[objects], locations, labels[objects]].float().sigmoid()
        alignment = own.new_zeros(within.shape).index_put_((objects, locations), score**alpha * iou**beta)
        values, best = alignment.topk(min(top_k, len(points)))
        objects, slots = ((values > 0) & within.gather(1, best)).nonzero().T
        locations = best[objects, slots]
        return objects, locations, boxes.iou(predicted[images[objects], locations].float(), own[objects])

    return finish(settle(claim, truth, len(anchors)), anchors, truth, cover)
