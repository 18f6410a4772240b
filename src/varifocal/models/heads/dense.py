"""What dense heads share: the way from their outputs to candidates, and to the report's diagnostics."""

from typing import Any

from torch import Tensor, nn

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.models.contract import ClassLayer, Diagnostics, Predictions
from varifocal.models.heads.class_losses import ClassLoss
from varifocal.models.heads.positives import Positives
from varifocal.models.heads.selection import select

PYRAMID_STRIDES = 8, 16, 32, 64, 128


class DenseHead(nn.Module):
    """Write `forward`, `loss` and `boxes`.

    `forward` takes the neck's maps, and returns a record with at least `logits` [B, N, C] and `level_sizes`.
    """

    strides: tuple[int, ...] = PYRAMID_STRIDES

    def loss(self, outputs: Any, truth: Truth) -> dict[str, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(outputs, truth)")

    def boxes(self, outputs: Any, flat_indices: Tensor) -> Tensor:
        """[len(flat_indices), 4]. Boxes are decoded only where they are needed."""
        raise NotImplementedError(f"{type(self).__name__} needs a method boxes(outputs, flat_indices)")

    def decode(self, raw: Any, min_score: float, per_level: int) -> Predictions:
        return self.candidates(raw, raw.logits, min_score, per_level)[0]

    def candidates(self, outputs: Any, logits: Tensor, min_score: float, top_k: int) -> tuple[Predictions, Tensor]:
        """Each level's best by `logits`, and their flat indices."""
        flat_indices, labels, scores = select(logits, outputs.level_sizes, min_score, top_k)
        found = self.boxes(outputs, flat_indices).view(*labels.shape, 4)
        return Predictions(found, scores, labels), flat_indices

    def class_layers(self) -> list[ClassLayer]:
        """The layer named `classify`, if there is one."""
        layer = getattr(self, "classify", None)
        if layer is None:
            return []
        return [ClassLayer(layer)]

    def diagnose(self, outputs: Any, truth: Truth) -> Diagnostics | None:
        return None

    def class_diagnostics(
        self, outputs: Any, logits: Tensor, positives: Positives, class_loss: ClassLoss
    ) -> Diagnostics:
        """For a head's own `diagnose`."""
        predicted = self.boxes(outputs, positives.flat_indices)
        ious = boxes.iou(predicted, positives.boxes).nan_to_num(0).clamp(0, 1)
        class_losses = class_loss.elementwise(logits, positives, ious, "none").sum(2)
        return Diagnostics(logits, positives.labels, class_losses, class_loss.name)
