"""The locations that predict an object, and the normalisers of their losses."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed

from varifocal.assign import IGNORED, Truth
from varifocal.assign.matching import INDEX
from varifocal.losses import IGNORE
from varifocal.models.heads.grid import gather_rows


class Positives(NamedTuple):
    flat_indices: Tensor  # [P], into B*N
    locations: Tensor  # [P], into N
    objects: Tensor  # [P], into the batch's objects
    boxes: Tensor  # [P, 4], the true ones
    labels: Tensor  # [B, N], for every location; the number of classes means background
    total: Tensor  # the normaliser N+
    weights: Tensor | None = None  # [P], with mean 1

    @classmethod
    def of(cls, matched: Tensor, truth: Truth, num_classes: int) -> Positives:
        """From an assigner's result."""
        truth.check_labels(num_classes)
        flat_indices = (matched.view(-1) >= 0).nonzero()[:, 0]  # on a GPU, the loss's one wait
        locations = flat_indices % matched.shape[1]
        objects = gather_rows(matched, flat_indices)
        labels = torch.where(matched == IGNORED, IGNORE, num_classes)
        labels.view(-1)[flat_indices] = truth.labels[objects]
        total = normaliser(torch.ones_like(flat_indices))
        return cls(flat_indices, locations, objects, truth.boxes[objects], labels, total)

    def balanced(self, truth: Truth, num_classes: int) -> Positives:
        """Weighted so that a class counts as the root of its number of objects, and each of those alike."""
        objects_per_class = sum_over_processes(counts_of(truth.labels, num_classes))
        class_sizes = objects_per_class[truth.labels[self.objects]]
        positives_per_object = counts_of(self.objects, len(truth.boxes))[self.objects]
        weights = 1 / (positives_per_object * class_sizes.sqrt())
        return self._replace(weights=weights * self.total / normaliser(weights))

    def hard_negatives(self, scores: Tensor, count: int) -> Tensor:
        """Flat indices of up to `count` other locations: those with the highest `scores` [B, N]."""
        others = scores.detach().flatten().index_fill(0, self.flat_indices, -torch.inf)
        count = min(count, len(others) - len(self.flat_indices))
        return others.topk(count, sorted=False).indices

    def scatter(self, values: Tensor, elsewhere: float) -> Tensor:
        """[B, N], from a value for each positive."""
        dense = values.new_full((self.labels.numel(),), elsewhere)
        return dense.index_copy_(0, self.flat_indices, values).view_as(self.labels)

    def location_weights(self) -> Tensor | None:
        """[B, N], or None if all are 1."""
        if self.weights is None:
            return None
        return self.scatter(self.weights, 1)


def counts_of(indices: Tensor, size: int) -> Tensor:
    """How often each index occurs. `bincount` would wait for a GPU, to learn the largest."""
    ones = torch.ones_like(indices, dtype=INDEX)
    return ones.new_zeros(size).index_add_(0, indices, ones)


def sum_over_processes(value: Tensor) -> Tensor:
    """A loss taken without gradients stays local, so that one process can look at it alone."""
    total = value.detach().to(torch.float32, copy=True)
    if torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(total)
    return total


def normaliser(weights: Tensor) -> Tensor:
    """max(sum, 1) over the joint batch, shared out, because the processes' gradients are averaged."""
    local_sum = weights.sum().float()
    total, world_size = sum_over_processes(torch.stack([local_sum, torch.ones_like(local_sum)]))
    return total.clamp(min=1) / world_size


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / normaliser(weights)
