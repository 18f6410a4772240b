"""A whole detector as one module: backbone, pyramid and head."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from varifocal.assign import Truth
from varifocal.models.backbone import Backbone
from varifocal.models.catalog import DEFAULT_MODEL, MODELS, Family
from varifocal.models.heads.objective import CLASS_LOSSES, ClassLoss
from varifocal.models.pyramid import Pyramid

BACKBONE_SIZES = 5e6, 20e6  # parameters from which a backbone counts as middling and as large


@dataclass(frozen=True)
class Architecture:
    """All that it takes to rebuild a network. `None` stands for the model's default."""

    model: str
    num_classes: int
    backbone: str | None = None
    width: int | None = None
    depth: int | None = None
    loss: str | None = None
    alpha: float | None = None
    gamma: float | None = None
    cover: bool = True  # whether every object is given a positive
    switches: dict[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"there is no model named {self.model!r}; choose from {', '.join(MODELS)}")
        for name, low, high in ("num_classes", 1, 100_000), ("width", 8, 2048), ("depth", 0, 32):
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high:,}, not {value}")
        for switch in self.switches.keys() - set(self.family.switches):
            having = [name for name, family in MODELS.items() if switch in family.switches]
            raise ValueError(f"{self.model} has no option {switch!r}; models that do: {', '.join(having) or 'none'}")
        self.class_loss()

    @property
    def family(self) -> Family:
        return MODELS[self.model]

    def class_loss(self) -> ClassLoss:
        name = self.loss or self.family.loss
        if name not in self.family.losses:
            raise ValueError(f"{self.model} cannot use the loss {name!r}; it takes {', '.join(self.family.losses)}")
        defaults = CLASS_LOSSES.get(name, {})
        given = {key: value for key in ("alpha", "gamma") if (value := getattr(self, key)) is not None}
        for key in given.keys() - defaults.keys():
            having = [loss for loss, options in CLASS_LOSSES.items() if key in options]
            raise ValueError(f"the loss {name} has no {key}; losses that do: {', '.join(having)}")
        highest_alpha = math.inf if name == "varifocal" else 1
        if not (0 <= given.get("alpha", 0) <= highest_alpha and 0 <= given.get("gamma", 0) < math.inf):
            raise ValueError(f"{name} needs alpha from 0 to {highest_alpha} and gamma of 0 or more, not {given}")
        return ClassLoss(name, **(defaults | given))


class Network(nn.Module):
    """`network(images)` gives the head's raw outputs, in any mode, and `network(images, truth)` its losses.

    Images are [B, 3, H, W], normalised by `backbone.mean` and `backbone.std`, with sides a multiple of 32.
    """

    def __init__(self, architecture: Architecture, pretrained: bool | Path = False) -> None:
        super().__init__()
        family, switches = architecture.family, architecture.switches
        name, class_loss = architecture.backbone or family.backbone, architecture.class_loss()
        self.backbone = Backbone(name, family.backbone_strides, pretrained)
        weights = sum(parameter.numel() for parameter in self.backbone.parameters())
        self.large = weights >= BACKBONE_SIZES[1]
        width, depth = family.shapes[sum(weights >= size for size in BACKBONE_SIZES)]
        width, depth = architecture.width or width, depth if architecture.depth is None else architecture.depth
        self.architecture = replace(architecture, backbone=name, width=width, depth=depth, loss=class_loss.name)
        head = family.head(architecture.num_classes, width, depth, class_loss, architecture.cover, **switches)
        torchvision = switches.get("torchvision", False)
        self.neck = Pyramid(
            self.backbone.channels,
            width,
            len(head.strides),
            # torchvision takes P6 from C5 only in its second RetinaNet, the one with normalised towers.
            extend_backbone=switches.get("norm", False) if torchvision else family.extend_backbone,
            relu_between=torchvision or family.relu_between,
            norm=not self.large,
        )
        self.head = head
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, truth: Truth | None = None) -> Any:
        raw = self.head(self.neck(self.backbone(images.contiguous(memory_format=torch.channels_last))))
        return raw if truth is None else self.head.loss(raw, truth)


def create(
    model: str = DEFAULT_MODEL,
    *,
    num_classes: int,
    backbone: str | None = None,
    pretrained: bool = True,
    width: int | None = None,
    depth: int | None = None,
    loss: str | None = None,
    alpha: float | None = None,
    gamma: float | None = None,
    cover: bool = True,
    **switches: bool,
) -> Network:
    """Build a detector as an `nn.Module`, for a training loop of your own.

    >>> from varifocal.assign import Truth
    >>> network = create("vfnet-lite", num_classes=3, pretrained=False)
    >>> truth = Truth.of([torch.tensor([[8.0, 8, 40, 56]])], [torch.tensor([2])])
    >>> list(network(torch.randn(1, 3, 64, 96), truth))
    ['class', 'box', 'refined_box']
    """
    architecture = Architecture(model, num_classes, backbone, width, depth, loss, alpha, gamma, cover, switches)
    network = Network(architecture, pretrained)
    network.backbone.freeze(trained=pretrained)
    return network
