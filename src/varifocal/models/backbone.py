"""Any timm model as a source of feature maps."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import timm
import torch
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn
from torch.nn import functional

from varifocal import hub
from varifocal.console import errors_only
from varifocal.models.depthwise import speed_up_depthwise

FROZEN_STRIDE = 4  # pretrained layers at this resolution and finer stay fixed
# timm's ways to free a transformer from the image size that it was trained at.
_ANY_SIZE: list[dict[str, Any]] = [{"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False}]


class Backbone(nn.Module):
    """Gives one map for each of `strides`. A backbone that lacks a stride has its nearest map resized.

    `pretrained` is True for timm's weights, or a file of them. `options` go to `timm.create_model`.
    """

    def __init__(
        self, name: str, strides: Sequence[int] = (8, 16, 32), pretrained: bool | Path = False, **options: Any
    ) -> None:
        super().__init__()
        self.name = name
        self.strides = strides
        self.is_pretrained = bool(pretrained)
        self.body: Any = _create(name, pretrained, options)
        self.body_strides: list[int] = self.body.feature_info.reduction()
        self.stages = [self._nearest_stage(stride) for stride in strides]
        self.channels: list[int] = [self.body.feature_info.channels()[stage] for stage in self.stages]
        self.mean = tuple(255 * value for value in self.body.pretrained_cfg["mean"])
        self.std = tuple(255 * value for value in self.body.pretrained_cfg["std"])
        self.num_parameters = sum(parameter.numel() for parameter in self.parameters())
        self._fixed_norms: list[nn.Module] = []
        self.train()

    def _nearest_stage(self, stride: int) -> int:
        deepest_first = reversed(range(len(self.body_strides)))
        return min(deepest_first, key=lambda stage: abs(math.log(self.body_strides[stage] / stride)))

    def drop_last_expansion(self) -> None:
        """MobileNets end in a 1x1 convolution that widens the map for their classifier. A pyramid only narrows it."""
        if isinstance(self.body, MobileNetV3Features) and self.stages[-1] == len(self.body_strides) - 1:
            last_stage: Any = self.body.blocks[-1]
            self.channels[-1] = last_stage[0].conv.in_channels
            self.body.blocks[-1] = nn.Identity()

    def forward(self, images: Tensor) -> list[Tensor]:
        all_maps = self.body(images)
        features = []
        for stage, stride in zip(self.stages, self.strides):
            level = all_maps[stage]
            if getattr(self.body, "output_fmt", None) == "NHWC":
                level = level.permute(0, 3, 1, 2)
            if self.body_strides[stage] != stride:
                size = images.shape[2] // stride, images.shape[3] // stride
                level = functional.interpolate(level, size, mode="bilinear")
            features.append(level)
        return features

    def freeze(self, *, trained: bool) -> None:
        """Fix the layers that no output depends on; and if it is `trained`, its early layers and its statistics."""
        self.eval().requires_grad_()
        probe = next(self.parameters()).new_zeros(1, 3, 64, 64)
        with torch.enable_grad():
            try:
                learning = self._parameters_behind(self(probe))
            except RuntimeError as error:  # as where convolutions are not padded, and maps miss the strides' grid
                raise ValueError(f"{self.name} cannot serve as a backbone: {error}") from error
            if trained:
                early = [level for level, stride in zip(self.body(probe), self.body_strides) if stride <= FROZEN_STRIDE]
                learning -= self._parameters_behind(early)
        for parameter in self.parameters():
            parameter.requires_grad_(parameter in learning)

        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        self._fixed_norms = [norm for norm in norms if trained or learning.isdisjoint(norm.parameters())]
        self.train()

    def _parameters_behind(self, outputs: Sequence[Tensor]) -> set[nn.Parameter]:
        if not outputs:
            return set()
        parameters = list(self.parameters())
        grads = torch.autograd.grad([output.sum() for output in outputs], parameters, allow_unused=True)
        return {parameter for parameter, grad in zip(parameters, grads) if grad is not None}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        speed_up_depthwise(self.body, mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self


def _create(name: str, pretrained: bool | Path, options: dict[str, Any]) -> Any:
    # timm also takes "hf-hub:" names, by which a model file could make us fetch something.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm has no backbone named {name!r}; `timm.list_models()` lists those it has")
    options = options | {"features_only": True}
    try:
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options |= _any_size_options(name)
        body: Any = timm.create_model(name, **options)
    except (RuntimeError, AttributeError) as error:
        raise ValueError(f"{name} cannot serve as a backbone: {error}") from error
    if not pretrained:
        return body

    repository = body.pretrained_cfg.get("hf_hub_id")
    try:
        with errors_only():  # timm would warn that the classifier's weights are left over
            if not isinstance(pretrained, bool):
                options["pretrained_cfg_overlay"] = {"file": str(pretrained)}
            elif repository:
                options["pretrained_cfg_overlay"] = _cached_or_reachable(repository)
            return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client has many kinds
        source = "downloaded" if isinstance(pretrained, bool) else f"read from {pretrained}"
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise OSError(
            f"the pretrained weights of {name} could not be {source} ({cause}). "
            f"Get model.safetensors from huggingface.co/{repository or 'timm'} "
            "and pass it as --backbone-weights, or start from random weights with --no-pretrained"
        ) from error


def _cached_or_reachable(repository: str) -> dict[str, str]:
    """Point timm to weights that are already here, or else ask the hub once."""
    cached = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached, str):
        return {"file": cached}
    with suppress(huggingface_hub.errors.EntryNotFoundError):  # timm knows the other names that the file may have
        url = huggingface_hub.hf_hub_url(repository, "model.safetensors")
        hub.ask_once(url)
    return {}


def _any_size_options(name: str) -> dict[str, Any]:
    for options in _ANY_SIZE:
        with suppress(TypeError, AssertionError, RuntimeError), torch.no_grad():
            body = timm.create_model(name, features_only=True, **options)
            body.eval()(torch.zeros(1, 3, 64, 96))
            return options
    raise RuntimeError("it takes images of one size only")
