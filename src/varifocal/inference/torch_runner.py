"""Running a network on a batch, through to boxes after NMS."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from varifocal import kernels, ops
from varifocal.inference.card import VOTER_IOU, VOTER_SCORE, Card, Suppression
from varifocal.inference.detector import Found
from varifocal.inference.folding import folded
from varifocal.inference.preprocessing import Prepared, normalised, stacked
from varifocal.models.heads.dense import Candidates
from varifocal.models.network import Network


class TorchRunner:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        self.batch_pixels = 700_000 if self.device.type == "cpu" else 8_000_000

    @cached_property
    def fast(self) -> Network:
        with torch.inference_mode(False):
            return folded(self.network)

    def raw(self, batch: Sequence[Prepared], card: Card) -> Any:
        images = stacked([normalised(image.pixels, card.preprocessing) for image in batch])
        return self.fast(torch.from_numpy(images).to(self.device))

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Prepared], card: Card, threshold: float) -> list[Found]:
        head, settings = self.fast.head, card.suppression
        # A candidate below the threshold can only suppress others below it, so unless it votes it need not be decoded.
        needed = 0 if head.raises_scores else threshold * (VOTER_SCORE if settings.vote else 1)
        min_score = max(settings.min_score, needed - 1e-6)
        candidates = head.decode(self.raw(batch, card), min_score, settings.per_level)
        return [suppress(own, settings)[1] for own in per_image(candidates, batch, settings)]


def per_image(candidates: Candidates, batch: Sequence[Prepared], settings: Suppression) -> list[Candidates]:
    """Each image's candidates on the CPU, clipped to the image."""
    columns = [column.numpy(force=True) for column in candidates if column is not None]
    limits = np.array([image.resized * 2 for image in batch], np.float32)
    boxes = columns[1] = columns[1].clip(0, limits[columns[0]])
    if settings.drop_empty:
        solid = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        columns = [column[solid] for column in columns]
    ends = np.searchsorted(columns[0], np.arange(len(batch) + 1)).tolist()
    return [Candidates(*(torch.from_numpy(c[start:stop]) for c in columns)) for start, stop in pairwise(ends)]


def suppress(own: Candidates, settings: Suppression) -> tuple[ndarray, Found]:
    """The indices kept, and the detections that they become."""
    boxes, scores, labels, limit = own.boxes, own.scores, own.labels, settings.max_detections
    if settings.method == "soft":
        kept, final = ops.soft_nms(boxes, scores, labels, max_detections=limit)
    elif settings.method == "iou-guided" and own.ious is not None:
        kept, final = ops.iou_guided_nms(boxes, scores, own.ious, settings.iou, labels, max_detections=limit)
    else:
        kept = ops.batched_nms(boxes, scores, labels, settings.iou, max_detections=limit)
        final = scores[kept]
    corners, rows, classes = boxes.numpy(), kept.numpy(), labels.numpy()
    if settings.vote:
        placed = kernels.load("nms", "numba").voted(corners, scores.numpy(), classes, rows, VOTER_IOU, VOTER_SCORE)
    else:
        placed = corners[rows]
    return rows, (placed, final.numpy(), classes[rows])
