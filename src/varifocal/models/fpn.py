"""The feature pyramid network (Lin et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class FPN(nn.Module):
    """`levels` maps of one width, finest first. Levels past the backbone's come from strided convolutions."""

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        levels: int,
        *,
        norm: bool,
        p6_from_backbone: bool = False,
        relu_before_p7: bool = True,
    ) -> None:
        super().__init__()
        self.p6_from_backbone = p6_from_backbone
        self.relu_before_p7 = relu_before_p7
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels[:levels])
        inputs = channels[-1] if p6_from_backbone else width
        for _ in range(len(channels), levels):
            self.outputs.append(nn.Conv2d(inputs, width, 3, stride=2, padding=1))
            inputs = width
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter)
        # Outside ResNets, one stage's features can be a hundred times another's, and drown them in the sum.
        norm_layer = nn.BatchNorm2d if norm else nn.Identity
        self.norms = nn.ModuleList(norm_layer(width) for _ in channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        merged = [norm(lateral(level)) for norm, lateral, level in zip(self.norms, self.laterals, features)]
        for finer in reversed(range(len(merged) - 1)):
            upsampled = functional.interpolate(merged[finer + 1], merged[finer].shape[2:])
            merged[finer] = merged[finer] + upsampled

        outputs = list(self.outputs)
        levels = [output(level) for output, level in zip(outputs, merged)]
        source = features[-1] if self.p6_from_backbone else levels[-1]
        for output in outputs[len(merged) :]:
            if len(levels) > len(merged) and self.relu_before_p7:
                source = source.relu()
            source = output(source)
            levels.append(source)
        return levels
