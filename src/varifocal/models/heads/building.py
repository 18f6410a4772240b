"""The options that most dense detectors share, declared once, and the parts that they choose."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from varifocal.models.backbone import Backbone
from varifocal.models.dense_detector import DenseDetector, HeadShape, choose_shape
from varifocal.models.fpn import FPN
from varifocal.models.heads.assignment import Assigner, choose_assigner
from varifocal.models.heads.box_losses import BoxLoss, choose_box_loss
from varifocal.models.heads.class_losses import ClassLoss, ClassLossChoice, choose_class_loss
from varifocal.models.heads.dense import DenseHead

type Shapes = tuple[tuple[int, int], ...]  # width and depth, for a small, a middling and a large backbone
type Build = Callable[..., DenseDetector]


@dataclass(frozen=True)
class Parts:
    num_classes: int
    backbone: Backbone
    shape: HeadShape
    class_loss: ClassLoss
    box_loss: BoxLoss | None
    assigner: Assigner

    def head(self, head_type: Callable[..., DenseHead], **options: Any) -> DenseHead:
        width, depth, _ = self.shape
        return head_type(self.num_classes, width, depth, self.class_loss, self.box_loss, self.assigner, **options)

    def detector(self, head: DenseHead, **fpn_options: bool) -> DenseDetector:
        """The backbone, an FPN and `head`."""
        width, _, norm = self.shape
        neck = FPN(self.backbone.channels, width, len(head.strides), norm=norm, **fpn_options)
        return DenseDetector(self.backbone, neck, head, self.shape._asdict() | self.class_loss.saved_options())


def _choose_parts(
    shapes: Shapes,
    predicts_iou: bool,
    *,
    num_classes: int,
    pretrained: bool | Path = False,
    backbone: str = "resnet50",
    width: int | None = None,
    depth: int | None = None,
    neck_norm: bool | None = None,
    loss: ClassLossChoice = "focal",
    alpha: float | None = None,
    gamma: float | None = None,
    box_loss: str | BoxLoss | None = None,
    assigner: str | Assigner,
    cover: bool = True,
) -> Parts:
    class_loss = choose_class_loss(loss, alpha, gamma, predicts_iou=predicts_iou)
    box_function = None if box_loss is None else choose_box_loss(box_loss)
    body = Backbone(backbone, pretrained=pretrained)
    shape = choose_shape(body, shapes, width, depth, neck_norm)
    return Parts(num_classes, body, shape, class_loss, box_function, choose_assigner(assigner, cover))


def dense_builder(shapes: Shapes, *, predicts_iou: bool = False, **defaults: Any) -> Callable[[Build], Build]:
    """Turn `assemble(parts, *, own options)` into a builder that also takes the shared options, with these defaults.

    `predicts_iou` gives IoU targets to a class loss that is a function.
    """
    choose_parts = partial(_choose_parts, shapes, predicts_iou, **defaults)
    shared = inspect.signature(choose_parts).parameters

    def decorate(assemble: Build) -> Build:
        def build(**options: Any) -> DenseDetector:
            given = {name: value for name, value in options.items() if value is not None}
            parts = choose_parts(**{name: given.pop(name) for name in shared.keys() & given.keys()})
            return assemble(parts, **given)

        # The registry reads a model's options, and their defaults, from this signature.
        _, *own = inspect.signature(assemble).parameters.values()
        build.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
        return build

    return decorate
