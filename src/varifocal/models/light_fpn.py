"""A feature pyramid for fast detectors. Its finest level has three locations in four, so it is depthwise-separable."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class LightFPN(nn.Module):
    """One map for each of the backbone's, finest first. Each level passes its output down to the next."""

    def __init__(self, channels: Sequence[int], width: int, depth: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_conv_norm(inputs, width, 1) for inputs in channels)
        self.blocks = nn.ModuleList([nn.Sequential(*(_separable_block(width) for _ in range(depth)))])
        for _ in channels[1:]:
            self.blocks.append(nn.Sequential(*(_plain_block(width) for _ in range(depth))))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for lateral, block, level in reversed(list(zip(self.laterals, self.blocks, features))):
            merged = lateral(level)
            if levels:
                merged = merged + functional.interpolate(levels[0], scale_factor=2.0)
            levels.insert(0, block(merged))
        return levels


def _conv_norm(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _plain_block(width: int) -> nn.Sequential:
    return nn.Sequential(*_conv_norm(width, width, 3), nn.ReLU(inplace=True))


def _separable_block(width: int) -> nn.Sequential:
    depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
    return nn.Sequential(depthwise, *_conv_norm(width, width, 1), nn.ReLU(inplace=True))
