"""What the heads' losses share: the positives, the normaliser, and the choice of classification loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from varifocal import losses
from varifocal.assign import IGNORED, Truth
from varifocal.models.heads.dense import at

# Each classification loss, with the defaults of the options that it has.
CLASS_LOSSES: dict[str, dict[str, float]] = {
    "ce": {},
    "alpha-ce": {"alpha": 0.75},
    "balanced-ce": {},
    "focal": {"alpha": 0.25, "gamma": 2.0},
    "quality-focal": {"gamma": 2.0},
    "varifocal": {"alpha": 0.75, "gamma": 2.0},
    "iou-balanced": {"alpha": 0.25, "gamma": 2.0},
    "pisa": {"alpha": 0.25, "gamma": 2.0},
}
IOU_AWARE_LOSSES = ("quality-focal", "varifocal")


def summed_over_processes(value: Tensor) -> Tensor:
    """A loss taken without gradients stays local, so that one process can look at it alone."""
    total = value.detach().to(torch.float32, copy=True)
    if torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(total)
    return total


def normaliser(weights: Tensor) -> Tensor:
    """max(sum, 1) over the joint batch, shared out, because the processes' gradients are averaged."""
    total, processes = summed_over_processes(torch.stack([weights.sum().float(), weights.new_ones(()).float()]))
    return total.clamp(min=1) / processes


class Positives(NamedTuple):
    places: Tensor  # [P], flat indices into B*N
    locations: Tensor  # [P], indices into N
    objects: Tensor  # [P]
    boxes: Tensor  # [P, 4], the true ones
    labels: Tensor  # [B, N], for every location
    total: Tensor  # the normaliser N+
    weights: Tensor | None = None  # [P], with mean 1

    @classmethod
    def of(cls, matched: Tensor, truth: Truth, classes: int) -> Positives:
        places = (matched.view(-1) >= 0).nonzero()[:, 0]
        objects = at(matched, places)
        labels = torch.where(matched == IGNORED, losses.IGNORE, classes)
        labels.view(-1)[places] = truth.labels[objects]
        count = normaliser(torch.ones_like(places))
        return cls(places, places % matched.shape[1], objects, truth.boxes[objects], labels, count)

    def balanced(self, truth: Truth, classes: int) -> Positives:
        """Weighted so that a class counts as the root of its number of objects, and each of those alike."""
        class_sizes = summed_over_processes(truth.labels.bincount(minlength=classes))
        weights = 1 / (self.objects.bincount()[self.objects] * class_sizes[truth.labels[self.objects]].sqrt())
        return self._replace(weights=weights * self.total / normaliser(weights))

    def spread(self, values: Tensor, elsewhere: float) -> Tensor:
        """[B, N], from a value for each positive."""
        dense = values.new_full((self.labels.numel(),), elsewhere)
        return dense.index_copy_(0, self.places, values).view_as(self.labels)


@dataclass(frozen=True)
class ClassLoss:
    name: str
    alpha: float = -1
    gamma: float = 0.0

    @property
    def predicts_iou(self) -> bool:
        return self.name in IOU_AWARE_LOSSES

    def __call__(self, logits: Tensor, positives: Positives, ious: Tensor, box_losses: Tensor) -> Tensor:
        """The loss over N+. `ious` and `box_losses` belong to the positives' predicted boxes."""
        ious = ious.detach().nan_to_num(0).clamp(0, 1)  # a diverged box should show in the loss, not raise
        total = self.elementwise(logits, positives, ious, "sum")
        if self.name in ("iou-balanced", "pisa"):
            classes = at(positives.labels, positives.places)
            true = at(logits, positives.places).gather(1, classes[:, None])[:, 0]
            terms = losses.sigmoid_focal_loss(true, torch.ones_like(true), self.alpha, self.gamma)
            if self.name == "pisa":
                weights = losses.pisa_weights(ious, positives.objects, classes, terms)
                total = total + losses.pisa_regression_loss(true, box_losses, reduction="sum")
            else:
                weights = losses.iou_balanced_weights(ious, terms)
            total = total + ((weights - 1) * terms * (1 if positives.weights is None else positives.weights)).sum()
        return total / positives.total

    def elementwise(self, logits: Tensor, positives: Positives, ious: Tensor, reduction: str) -> Tensor:
        labels, weight = positives.labels, None if positives.weights is None else positives.spread(positives.weights, 1)
        if self.name == "balanced-ce":
            weight = _inverse_frequencies(labels, logits.shape[-1])
        if not self.predicts_iou:
            return losses.sigmoid_focal_loss(logits, labels, self.alpha, self.gamma, reduction, weight=weight)
        quality = positives.spread(ious, 0)
        if self.name == "varifocal":
            return losses.varifocal_loss(
                logits, labels, self.alpha, self.gamma, reduction, quality=quality, weight=weight
            )
        return losses.quality_focal_loss(logits, labels, self.gamma, reduction, quality=quality, weight=weight)


def _inverse_frequencies(labels: Tensor, classes: int) -> Tensor:
    """1/(f+eps) for each location's class, background included, with mean 1 over the joint batch."""
    counts = summed_over_processes(labels[labels >= 0].bincount(minlength=classes + 1))
    frequencies = counts / counts.sum().clamp(min=1)
    weights = 1 / (frequencies + 1e-6)
    return (weights / (weights * frequencies).sum().clamp(min=1e-6))[labels.clamp(min=0)]


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / normaliser(weights)


def centerness(distances: Tensor) -> Tensor:
    """FCOS's measure of how central a point is. The floor keeps a weight for one given to a box it is not in."""
    sides = distances.view(-1, 2, 2)
    return (sides.amin(1) / sides.amax(1)).clamp(min=0).prod(1).sqrt().clamp(min=0.01)
