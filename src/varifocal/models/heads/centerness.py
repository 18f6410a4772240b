"""FCOS's measure of how central a point is in its box. ATSS uses it too."""

from torch import Tensor

from varifocal import boxes
from varifocal.losses import sigmoid_cross_entropy
from varifocal.models.contract import Predictions
from varifocal.models.heads.grid import gather_rows
from varifocal.models.heads.positives import Positives

MIN_CENTERNESS = 0.01  # keeps a weight for a point that was given to a box it is not in


def centerness_targets(points: Tensor, true_boxes: Tensor) -> Tensor:
    opposite_sides = boxes.distances_to_sides(points, true_boxes).view(-1, 2, 2)
    ratios = (opposite_sides.amin(1) / opposite_sides.amax(1)).clamp(min=0)
    return ratios.prod(1).sqrt().clamp(min=MIN_CENTERNESS)


def centerness_loss(logits: Tensor, targets: Tensor, positives: Positives) -> Tensor:
    predicted = gather_rows(logits, positives.flat_indices)
    return sigmoid_cross_entropy(predicted, targets, reduction="sum") / positives.total


def with_centerness(found: Predictions, logits: Tensor | None, flat_indices: Tensor) -> Predictions:
    """Lower the scores of the candidates that lie far from their box's centre."""
    if logits is None:
        return found
    centerness = gather_rows(logits, flat_indices).sigmoid().view_as(found.scores)
    return found._replace(scores=found.scores * centerness)
