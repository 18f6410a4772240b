"""The feature pyramid (Lin et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class Pyramid(nn.Module):
    """`levels` maps of one width, finest first. Levels past the backbone's come from strided convolutions."""

    def __init__(
        self, channels: Sequence[int], width: int, levels: int, *, extend_backbone: bool, relu_between: bool, norm: bool
    ) -> None:
        super().__init__()
        self.extend_backbone, self.relu_between = extend_backbone, relu_between
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.outputs = nn.ModuleList()
        for level in range(levels):
            inputs = channels[-1] if extend_backbone and level == len(channels) else width
            self.outputs.append(nn.Conv2d(inputs, width, 3, 1 if level < len(channels) else 2, 1))
        for name, parameter in self.named_parameters():
            nn.init.zeros_(parameter) if name.endswith("bias") else nn.init.xavier_uniform_(parameter)
        # Outside ResNets, one stage's features can be a hundred times another's, and drown them in the sum.
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) if norm else nn.Identity() for _ in channels)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [norm(lateral(level)) for norm, lateral, level in zip(self.norms, self.laterals, maps)]
        for finer in reversed(range(len(merged) - 1)):
            merged[finer] = merged[finer] + functional.interpolate(merged[finer + 1], merged[finer].shape[2:])
        levels: list[Tensor] = []
        for index, output in enumerate(self.outputs):
            if index < len(maps):
                source = merged[index]
            elif index == len(maps):
                source = maps[-1] if self.extend_backbone else levels[-1]
            else:
                source = levels[-1].relu() if self.relu_between else levels[-1]
            levels.append(output(source))
        return levels
