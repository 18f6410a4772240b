"""Each loss as an `nn.Module`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from varifocal.losses import iou, reweighting, sigmoid, softmax


class Loss(nn.Module):
    """Holds a loss function's options, given as they would follow its first two arguments.

    `quality` and `weight` belong to a batch, so they are passed in the call. An option that is an `nn.Parameter`
    is learned.

    >>> VarifocalLoss(reduction="sum")(torch.zeros(1, 2), torch.tensor([0]), quality=torch.tensor([0.8]))
    tensor(0.6845)
    """

    function: Callable[..., Tensor]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        bound = inspect.signature(self.function).bind(None, None, *args, **kwargs)
        bound.apply_defaults()
        if bound.arguments.get("weight") is not None:
            raise TypeError("weight has one value for each location and goes in the call; for classes use class_weight")
        if bound.arguments.get("quality") is not None:
            raise TypeError("quality belongs to a batch, so it goes in the call")
        self._options = [name for name in list(bound.arguments)[2:] if name not in ("weight", "quality")]
        for name in self._options:
            self._hold(name, bound.arguments[name])

    def _hold(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) or not isinstance(value, Tensor):
            setattr(self, name, value)
        elif value.requires_grad:
            raise TypeError(f"{name} needs a gradient: make it an nn.Parameter, or pass it in each call")
        else:  # a buffer follows the module to its device
            self.register_buffer(name, value.clone())

    def forward(self, inputs: Tensor, targets: Tensor, **batch: Any) -> Tensor:
        options = {name: getattr(self, name) for name in self._options}
        return self.function(inputs, targets, **(options | batch))

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._options}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)


class SigmoidFocalLoss(Loss):
    function = staticmethod(sigmoid.sigmoid_focal_loss)


class SigmoidCrossEntropy(Loss):
    function = staticmethod(sigmoid.sigmoid_cross_entropy)


class VarifocalLoss(Loss):
    function = staticmethod(sigmoid.varifocal_loss)


class QualityFocalLoss(Loss):
    function = staticmethod(sigmoid.quality_focal_loss)


class MatchabilityAwareLoss(Loss):
    function = staticmethod(sigmoid.matchability_aware_loss)


class GaussianFocalLoss(Loss):
    function = staticmethod(sigmoid.gaussian_focal_loss)


class CrossEntropy(Loss):
    function = staticmethod(softmax.cross_entropy)


class BalancedCrossEntropy(Loss):
    function = staticmethod(softmax.balanced_cross_entropy)


class SoftmaxFocalLoss(Loss):
    function = staticmethod(softmax.softmax_focal_loss)


class DistributionFocalLoss(Loss):
    function = staticmethod(softmax.distribution_focal_loss)


class IoULoss(Loss):
    function = staticmethod(iou.iou_loss)


class GIoULoss(Loss):
    function = staticmethod(iou.giou_loss)


class DIoULoss(Loss):
    function = staticmethod(iou.diou_loss)


class CIoULoss(Loss):
    function = staticmethod(iou.ciou_loss)


class PISARegressionLoss(Loss):
    function = staticmethod(reweighting.pisa_regression_loss)
