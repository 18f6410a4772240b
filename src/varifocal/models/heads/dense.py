"""The skeleton of a dense head: its layers, its grid of locations, and decoding.

Outputs are [B, N, ...], level after level and row-major within a level. A *place* is a flat index into B*N.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from varifocal.assign import Truth
from varifocal.losses import prior_bias
from varifocal.losses.arguments import widened


class Grid(NamedTuple):
    maps: Sequence[Tensor]
    strides: Sequence[int]

    def level_sizes(self) -> list[int]:
        return [level.shape[2] * level.shape[3] for level in self.maps]

    def per_location(self, per_level: Sequence[Any]) -> Tensor:
        values = torch.tensor(per_level, dtype=torch.float32, device=self.maps[0].device)
        return torch.cat([value.expand(size, *value.shape) for value, size in zip(values, self.level_sizes())])

    def points(self, offset: float = 0.0, steps: Sequence[tuple[int, int]] | None = None) -> Tensor:
        """[N, 2]: the (x, y) of each cell's corner, moved on by `offset` cells."""
        points = []
        for level, (across, down) in zip(self.maps, steps or [(s, s) for s in self.strides]):
            ys, xs = (torch.arange(size, device=level.device) + offset for size in level.shape[2:])
            points.append(torch.stack(torch.meshgrid(xs * across, ys * down, indexing="xy"), -1).flatten(0, 1))
        return torch.cat(points)

    def torchvision_points(self) -> Tensor:
        """torchvision steps by image size // map size, which is not the stride on its two coarsest levels."""
        height, width = (size * self.strides[0] for size in self.maps[0].shape[2:])
        return self.points(steps=[(width // level.shape[3], height // level.shape[2]) for level in self.maps])

    def squares(self, side: float, offset: float = 0.0) -> Tensor:
        """[N, 4]: one anchor of `side` strides on each point."""
        points, half = self.points(offset), self.per_location(self.strides)[:, None] * (side / 2)
        return torch.cat([points - half, points + half], 1)


class Candidates(NamedTuple):
    """Detections before NMS, image after image."""

    images: Tensor
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    ious: Tensor | None = None  # predicted apart from the score, by the heads that do


class DenseHead(nn.Module):
    """`forward` gives a raw record with at least `logits` [B, N, C] and `level_sizes`."""

    strides: tuple[int, ...] = (8, 16, 32, 64, 128)
    raises_scores = False  # whether a final score can exceed the sigmoid of its logit in `ranking`

    def loss(self, raw: Any, truth: Truth) -> dict[str, Tensor]:
        raise NotImplementedError

    def boxes(self, raw: Any, places: Tensor) -> Tensor:
        raise NotImplementedError

    def ranking(self, raw: Any) -> Tensor:
        """The logits by which candidates are chosen."""
        return raw.logits

    def rescore(self, raw: Any, places: Tensor, scores: Tensor) -> Tensor:
        return scores

    def class_layers(self) -> list[tuple[nn.Conv2d, int]]:
        """The layers with a row per class, and how many other rows precede the classes in each anchor."""
        return [(self.get_submodule("classify"), 0)]  # type: ignore[list-item]

    def decode(self, raw: Any, min_score: float, per_level: int) -> Candidates:
        places, labels, scores = select(self.ranking(raw), raw.level_sizes, min_score, per_level)
        images = places // raw.logits.shape[1]
        return Candidates(images, self.boxes(raw, places), self.rescore(raw, places, scores), labels)


def select(
    logits: Tensor, level_sizes: Sequence[int], min_score: float, per_level: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Places, labels and scores of each level's best pairs. The sigmoid is taken of those alone."""
    batch, _, classes = logits.shape
    flat = logits.reshape(-1)
    cut = -math.inf if min_score <= 0 else math.inf if min_score >= 1 else prior_bias(min_score)
    chosen = (flat > cut).nonzero()[:, 0]
    if len(chosen) > per_level:
        ends = chosen.new_tensor(list(accumulate(list(level_sizes) * batch))) * classes
        parts = chosen.tensor_split(torch.searchsorted(chosen, ends[:-1]).tolist())
        chosen = torch.cat([p[flat[p].topk(per_level).indices] if len(p) > per_level else p for p in parts])
    return chosen // classes, chosen % classes, flat[chosen].float().sigmoid()


def at(values: Tensor, places: Tensor) -> Tensor:
    """Rows of [B, N, ...] `values`. Unlike indexing, `index_select` has a repeatable gradient on the CPU."""
    return values.flatten(0, 1).index_select(0, places)


def joined(levels: Sequence[Tensor], width: int) -> Tensor:
    """Maps of [B, anchors * width, H, W] as one [B, N, width], in full precision."""
    return widened(torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels], 1))


def conv(inputs: int, outputs: int, kernel: int = 3, bias: float | None = 0.0) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias is not None)
    nn.init.normal_(layer.weight, std=0.01)
    if layer.bias is not None and bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


class GroupNorm(nn.GroupNorm):
    """Unlike PyTorch's, it accepts a group of one value, as a narrow head has on a 1x1 level."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.group_norm(widened(features), self.num_groups, self.weight, self.bias, self.eps)


def tower(width: int, depth: int, *, norm: bool = True, bias: bool = False) -> nn.Sequential:
    def block() -> nn.Sequential:
        layers: dict[str, nn.Module] = {"conv": conv(width, width, bias=0.0 if bias or not norm else None)}
        if norm:
            layers["gn"] = GroupNorm(math.gcd(32, width), width)
        return nn.Sequential(OrderedDict(layers, relu=nn.ReLU(inplace=True)))

    return nn.Sequential(*(block() for _ in range(depth)))
