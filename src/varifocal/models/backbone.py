"""Any timm model as a source of feature maps."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from varifocal.console import errors_only
from varifocal.models.depthwise import speed_up_depthwise

FROZEN_STRIDE = 4  # pretrained layers at this resolution and finer stay fixed
# timm's ways to free a transformer from the image size that it was trained at.
_ANY_SIZE: list[dict[str, Any]] = [{"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False}]


class Backbone(nn.Module):
    """Gives one map for each of `strides`. A backbone that lacks a stride has its nearest map resized."""

    def __init__(self, name: str, strides: Sequence[int], pretrained: bool | Path) -> None:
        super().__init__()
        self.body: Any = _create(name, pretrained)
        speed_up_depthwise(self.body)
        self.name, self.strides, reductions = name, strides, self.body.feature_info.reduction()

        def nearest(stride: int) -> int:
            return min(reversed(range(len(reductions))), key=lambda i: abs(math.log(reductions[i] / stride)))

        self.chosen = [nearest(stride) for stride in strides]
        self.resized = [reductions[index] != stride for index, stride in zip(self.chosen, strides)]
        self.channels = [self.body.feature_info.channels()[index] for index in self.chosen]
        self.mean, self.std = (tuple(255 * v for v in self.body.pretrained_cfg[key]) for key in ("mean", "std"))
        self._fixed_norms: list[nn.Module] = []

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, channels_last = self.body(images), getattr(self.body, "output_fmt", None) == "NHWC"
        chosen = []
        for index, stride, resized in zip(self.chosen, self.strides, self.resized):
            level = maps[index].permute(0, 3, 1, 2) if channels_last else maps[index]
            size = images.shape[2] // stride, images.shape[3] // stride
            chosen.append(functional.interpolate(level, size, mode="bilinear") if resized else level)
        return chosen

    def freeze(self, *, trained: bool) -> None:
        """Fix the layers that no output depends on; and if it is `trained`, its early layers and its statistics."""
        self.eval().requires_grad_()
        parameters = list(self.parameters())
        probe = parameters[0].new_zeros(1, 3, 64, 64)

        def feeding(outputs: Sequence[Tensor]) -> list[bool]:
            if not outputs:
                return [False] * len(parameters)
            grads = torch.autograd.grad([output.sum() for output in outputs], parameters, allow_unused=True)
            return [grad is not None for grad in grads]

        with torch.enable_grad():
            try:
                used = feeding(self(probe))
            except RuntimeError as error:  # as where convolutions are not padded, and maps miss the strides' grid
                raise ValueError(f"{self.name} cannot serve as a backbone: {error}") from error
            maps = zip(self.body(probe), self.body.feature_info.reduction()) if trained else ()
            early = feeding([level for level, reduction in maps if reduction <= FROZEN_STRIDE])
        for parameter, is_used, is_early in zip(parameters, used, early):
            parameter.requires_grad_(is_used and not is_early)
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        self._fixed_norms = [n for n in norms if trained or not any(p.requires_grad for p in n.parameters())]
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self


def _create(name: str, pretrained: bool | Path) -> Any:
    # timm also takes "hf-hub:" names, by which a model file could make us fetch something.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm has no backbone named {name!r}; `timm.list_models()` lists those it has")
    options: dict[str, Any] = {"features_only": True}
    try:
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options |= _any_size_options(name)
        body = timm.create_model(name, **options)
    except (RuntimeError, AttributeError) as error:
        raise ValueError(f"{name} cannot serve as a backbone: {error}") from error
    if not pretrained:
        return body
    if isinstance(pretrained, Path):
        options["pretrained_cfg_overlay"] = {"file": str(pretrained)}
    try:
        with errors_only():  # timm would warn that the classifier's weights are left over
            return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client has many kinds
        source = f"read from {pretrained}" if isinstance(pretrained, Path) else "downloaded"
        raise OSError(
            f"the pretrained weights of {name} could not be {source} ({str(error).strip().splitlines()[0][:200]}). "
            f"Get model.safetensors from huggingface.co/{body.pretrained_cfg.get('hf_hub_id', 'timm')} "  # type: ignore[union-attr,operator]
            "and pass it as --backbone-weights, or start from random weights with --no-pretrained"
        ) from error


def _any_size_options(name: str) -> dict[str, Any]:
    for options in _ANY_SIZE:
        with suppress(TypeError, AssertionError, RuntimeError), torch.no_grad():
            timm.create_model(name, features_only=True, **options).eval()(torch.zeros(1, 3, 64, 96))
            return options
    raise RuntimeError("it takes images of one size only")
