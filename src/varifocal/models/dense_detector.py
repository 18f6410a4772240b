"""The usual shape of a dense detector: backbone, neck and head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from varifocal.assign import Truth
from varifocal.models.backbone import Backbone
from varifocal.models.contract import ClassLayer, DetectionModel, Diagnostics, Predictions, RunFacts
from varifocal.models.heads.dense import DenseHead

MIDDLING_BACKBONE = 5e6  # parameters
LARGE_BACKBONE = 20e6
MAX_WIDTH = 2048
MAX_DEPTH = 32


class DenseDetector(DetectionModel):
    """`network(images)` gives the head's outputs, in any mode, and `network(images, targets)` its losses."""

    def __init__(
        self, backbone: Backbone, neck: nn.Module, head: DenseHead, resolved_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        self.mean = backbone.mean
        self.std = backbone.std
        self.starts_trained = backbone.is_pretrained
        self.resolved_options = resolved_options or {}
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, truth: Truth | None = None) -> Any:
        if truth is not None:
            return self.loss(images, truth)
        features = self.backbone(images.contiguous(memory_format=torch.channels_last))
        return self.head(self.neck(features))

    def loss(self, images: Tensor, targets: Truth) -> dict[str, Tensor]:
        if targets.batch_size != len(images):
            raise ValueError(f"there are {len(images)} images, but targets for {targets.batch_size}")
        return self.head.loss(self.forward(images), targets)

    def detect(self, images: Tensor, min_score: float, top_k: int) -> Predictions:
        return self.head.decode(self(images), min_score, top_k)

    def recipe(self, facts: RunFacts) -> Mapping[str, Any]:
        if self.backbone.num_parameters < LARGE_BACKBONE:
            return {"optimizer": "muon", "backbone_rate": 0.04}
        if facts.given.get("optimizer") == "sgd":
            return {}
        return {"optimizer": "adamw", "lr": 4e-4, "backbone_rate": 0.3}

    def class_layers(self) -> list[ClassLayer]:
        return self.head.class_layers()

    def freeze(self, *, trained: bool) -> None:
        super().freeze(trained=trained)
        self.backbone.freeze(trained=trained)

    def diagnose(self, images: Tensor, targets: Truth) -> Diagnostics | None:
        return self.head.diagnose(self(images), targets)


class HeadShape(NamedTuple):
    width: int
    depth: int
    neck_norm: bool  # whether the pyramid's laterals are normalised


def choose_shape(
    backbone: Backbone, defaults: tuple[tuple[int, int], ...], width: int | None, depth: int | None, norm: bool | None
) -> HeadShape:
    """Fill in what was left open. `defaults` is the width and depth for a small, a middling and a large backbone."""
    is_large = backbone.num_parameters >= LARGE_BACKBONE
    size_class = (backbone.num_parameters >= MIDDLING_BACKBONE) + is_large
    default_width, default_depth = defaults[size_class]
    if width is None:
        width = default_width
    if depth is None:
        depth = default_depth
    if norm is None:
        norm = not is_large
    if not 8 <= width <= MAX_WIDTH:
        raise ValueError(f"width must be from 8 to {MAX_WIDTH:,}, not {width}")
    if not 0 <= depth <= MAX_DEPTH:
        raise ValueError(f"depth must be from 0 to {MAX_DEPTH}, not {depth}")
    return HeadShape(width, depth, norm)
