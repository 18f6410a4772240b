"""The box losses that a dense head can be given."""

from collections.abc import Callable

from torch import Tensor

from varifocal import losses

BoxLoss = Callable[[Tensor, Tensor], Tensor]  # from [P, 4] predicted and true boxes to [P] losses

BOX_LOSSES: dict[str, BoxLoss] = {
    "iou": losses.iou_loss,
    "giou": losses.giou_loss,
    "diou": losses.diou_loss,
    "ciou": losses.ciou_loss,
}


def choose_box_loss(loss: str | BoxLoss) -> BoxLoss:
    if callable(loss):
        return _Checked(loss)
    if loss not in BOX_LOSSES:
        raise ValueError(f"there is no box loss named {loss!r}; choose from {', '.join(BOX_LOSSES)}")
    return BOX_LOSSES[loss]


class _Checked:
    """A loss that has already been reduced would be broadcast over the positives without a word."""

    def __init__(self, function: BoxLoss) -> None:
        self.function = function

    def __call__(self, predicted: Tensor, true: Tensor) -> Tensor:
        terms = self.function(predicted, true)
        if terms.shape != predicted.shape[:1]:
            raise ValueError(f"a box loss must return one value for each box, not shape {tuple(terms.shape)}")
        return terms
