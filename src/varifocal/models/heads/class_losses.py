"""The classification losses that a dense head can be given."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from varifocal import losses
from varifocal.models.heads.grid import gather_rows
from varifocal.models.heads.positives import Positives, counts_of, sum_over_processes

NO_ALPHA = -1
ElementwiseLoss = Callable[[Tensor, Tensor], Tensor]


class ClassLoss:
    """Write `elementwise`."""

    name: str
    predicts_iou: bool  # whether a positive's target is the IoU of its box, and not 1

    def __call__(self, logits: Tensor, positives: Positives, ious: Tensor, box_losses: Tensor) -> Tensor:
        """The loss over N+. `ious` and `box_losses` belong to the positives' predicted boxes."""
        ious = ious.detach().nan_to_num(0).clamp(0, 1)  # a diverged box should show in the loss, not raise
        return self.total(logits, positives, ious, box_losses) / positives.total

    def total(self, logits: Tensor, positives: Positives, ious: Tensor, box_losses: Tensor) -> Tensor:
        return self.elementwise(logits, positives, ious, "sum")

    def elementwise(self, logits: Tensor, positives: Positives, ious: Tensor, reduction: str) -> Tensor:
        """[B, N, C] if `reduction` is "none", or their "sum"."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `elementwise`")

    def saved_options(self) -> dict[str, Any]:
        """A file cannot hold code, so it names a built-in loss that gives the head the same layers."""
        if self.name in CLASS_LOSSES:
            return {}
        return {"loss": "varifocal" if self.predicts_iou else "focal"}


@dataclass(frozen=True)
class Focal(ClassLoss):
    """With a `gamma` of 0, it is cross entropy."""

    name: str
    alpha: float = NO_ALPHA
    gamma: float = 0.0
    predicts_iou = False

    def elementwise(self, logits: Tensor, positives: Positives, ious: Tensor, reduction: str) -> Tensor:
        weight = self.location_weights(positives, logits.shape[-1])
        return losses.sigmoid_focal_loss(
            logits, positives.labels, self.alpha, self.gamma, reduction, weight=weight, **label_layout(logits)
        )

    def location_weights(self, positives: Positives, num_classes: int) -> Tensor | None:
        return positives.location_weights()


class BalancedCrossEntropy(Focal):
    def location_weights(self, positives: Positives, num_classes: int) -> Tensor:
        """1/(f+eps) for each location's class, background included, with mean 1 over the joint batch."""
        labels = positives.labels
        ignored = num_classes + 1
        counts = counts_of(labels.where(labels >= 0, ignored).flatten(), ignored + 1)
        counts = sum_over_processes(counts[:ignored])
        frequencies = counts / counts.sum().clamp(min=1)
        weights = 1 / (frequencies + 1e-6)
        weights = weights / (weights * frequencies).sum().clamp(min=1e-6)
        return weights[labels.clamp(min=0)]


class IoUBalanced(Focal):
    def total(self, logits: Tensor, positives: Positives, ious: Tensor, box_losses: Tensor) -> Tensor:
        total = self.elementwise(logits, positives, ious, "sum")
        _, true_logits = _true_classes(logits, positives)
        terms = losses.sigmoid_focal_loss(true_logits, torch.ones_like(true_logits), self.alpha, self.gamma)
        return total + _reweighting(terms, losses.iou_balanced_weights(ious, terms), positives)


class Pisa(Focal):
    def total(self, logits: Tensor, positives: Positives, ious: Tensor, box_losses: Tensor) -> Tensor:
        total = self.elementwise(logits, positives, ious, "sum")
        labels, true_logits = _true_classes(logits, positives)
        terms = losses.sigmoid_focal_loss(true_logits, torch.ones_like(true_logits), self.alpha, self.gamma)
        total = total + losses.pisa_regression_loss(true_logits, box_losses, reduction="sum")
        return total + _reweighting(terms, losses.pisa_weights(ious, positives.objects, labels, terms), positives)


def _true_classes(logits: Tensor, positives: Positives) -> tuple[Tensor, Tensor]:
    """Each positive's label, and its logit for that label."""
    labels = gather_rows(positives.labels, positives.flat_indices)
    return labels, gather_rows(logits, positives.flat_indices).gather(1, labels[:, None])[:, 0]


def _reweighting(terms: Tensor, weights: Tensor, positives: Positives) -> Tensor:
    """What to add to a sum that already holds each of `terms` once."""
    change = (weights - 1) * terms
    if positives.weights is not None:
        change = change * positives.weights
    return change.sum()


@dataclass(frozen=True)
class IoUAware(ClassLoss):
    """One of our losses that take a `quality`."""

    name: str
    function: Callable[..., Tensor]
    gamma: float
    alpha: float | None = None
    gamma_name: str = "gamma"  # among the function's keywords
    predicts_iou = True

    def elementwise(self, logits: Tensor, positives: Positives, ious: Tensor, reduction: str) -> Tensor:
        options = label_layout(logits) | {self.gamma_name: self.gamma, "reduction": reduction}
        if self.alpha is not None:
            options["alpha"] = self.alpha
        quality = positives.scatter(ious, 0)
        return self.function(logits, positives.labels, quality=quality, weight=positives.location_weights(), **options)


@dataclass(frozen=True)
class CustomLoss(ClassLoss):
    """Any `function(logits, targets)` that gives a loss for each element. Both are [B, N, C].

    A positive's target is its box's IoU if `predicts_iou`, and otherwise 1. All other targets are 0.
    """

    function: ElementwiseLoss
    predicts_iou: bool
    name = "custom"

    def __post_init__(self) -> None:
        if isinstance(self.function, nn.Module) and list(self.function.parameters()):
            raise ValueError("this loss has parameters, which would not be trained; put it in a model of your own")

    def elementwise(self, logits: Tensor, positives: Positives, ious: Tensor, reduction: str) -> Tensor:
        labels = gather_rows(positives.labels, positives.flat_indices)
        targets = logits.new_zeros(logits.shape)
        targets.flatten(0, 1)[positives.flat_indices, labels] = ious.to(logits.dtype) if self.predicts_iou else 1
        if isinstance(self.function, nn.Module):
            self.function.to(logits.device)
        terms = self.function(logits, targets)
        if terms.shape != logits.shape:
            raise ValueError(
                f"a class loss must return one value for each logit, {tuple(logits.shape)}, not "
                f'{tuple(terms.shape)}; give it reduction="none"'
            )
        terms = terms * (positives.labels >= 0)[..., None]
        if (weights := positives.location_weights()) is not None:
            terms = terms * weights[..., None]
        return terms.sum() if reduction == "sum" else terms


CLASS_LOSSES: dict[str, Focal | IoUAware] = {
    loss.name: loss
    for loss in list[Focal | IoUAware](
        [
            Focal("ce"),
            Focal("alpha-ce", alpha=0.75),
            BalancedCrossEntropy("balanced-ce"),
            Focal("focal", alpha=0.25, gamma=2.0),
            IoUAware("quality-focal", losses.quality_focal_loss, gamma=2.0, gamma_name="beta"),
            IoUAware("varifocal", losses.varifocal_loss, alpha=0.75, gamma=2.0),
            IoUAware("matchability", losses.matchability_aware_loss, alpha=1.0, gamma=1.5),
            IoUBalanced("iou-balanced", alpha=0.25, gamma=2.0),
            Pisa("pisa", alpha=0.25, gamma=2.0),
        ]
    )
}
ClassLossChoice = str | ClassLoss | ElementwiseLoss


def choose_class_loss(
    loss: ClassLossChoice, alpha: float | None = None, gamma: float | None = None, *, predicts_iou: bool = False
) -> ClassLoss:
    """From a name or a function. A function gets IoU targets if it takes a `quality`, or if `predicts_iou`."""
    given = {name: value for name, value in (("alpha", alpha), ("gamma", gamma)) if value is not None}
    if isinstance(loss, str):
        return _named_loss(loss, given)
    if given:
        raise ValueError("alpha and gamma are for the losses that have a name; set them in your own function")
    if isinstance(loss, ClassLoss):
        return loss
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters
    return CustomLoss(loss, predicts_iou or "quality" in parameters)


def _named_loss(name: str, given: dict[str, Any]) -> ClassLoss:
    if name not in CLASS_LOSSES:
        raise ValueError(f"there is no loss named {name!r}; choose from {', '.join(CLASS_LOSSES)}")
    loss = CLASS_LOSSES[name]
    for option in given:
        having = [each.name for each in CLASS_LOSSES.values() if getattr(each, option) not in (None, NO_ALPHA, 0)]
        if name not in having:
            raise ValueError(f"the loss {name} has no {option}; losses that do: {', '.join(having)}")
    max_alpha = math.inf if loss.predicts_iou else 1
    if not (0 <= given.get("alpha", 0) <= max_alpha and 0 <= given.get("gamma", 0) < math.inf):
        raise ValueError(f"{name} needs alpha from 0 to {max_alpha} and gamma of 0 or more, not {given}")
    return replace(loss, **given)


def label_layout(logits: Tensor) -> dict[str, Any]:
    """The keywords that tell a loss how to read `Positives.labels`."""
    return {"background": logits.shape[-1], "dim": -1}
