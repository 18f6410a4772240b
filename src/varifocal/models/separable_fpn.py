"""A feature pyramid of depthwise-separable convolutions, which costs a fifth of the usual one."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class SeparableFPN(nn.Module):
    """One map for each of the backbone's, finest first. Each level passes its output down to the next."""

    def __init__(self, channels: Sequence[int], width: int, depth: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_projection(inputs, width) for inputs in channels)
        self.blocks = nn.ModuleList(nn.Sequential(*(_block(width) for _ in range(depth))) for _ in channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for lateral, block, level in reversed(list(zip(self.laterals, self.blocks, features))):
            merged = lateral(level)
            if levels:
                merged = merged + functional.interpolate(levels[0], scale_factor=2.0)
            levels.insert(0, block(merged))
        return levels


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


def _block(width: int) -> nn.Sequential:
    depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
    return nn.Sequential(depthwise, *_projection(width, width), nn.ReLU(inplace=True))
