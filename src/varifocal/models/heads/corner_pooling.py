"""CenterNet's pooling modules, which carry evidence from inside an object out to its corners and centre."""

import torch
from torch import Tensor, nn

ROWS = 2  # the axes of [B, C, H, W]
COLUMNS = 3
MAX_DOUBLINGS = 11  # for 2,048 cells, which is the largest image


def conv_bn(inputs: int, outputs: int, kernel: int = 3, *, relu: bool = True) -> nn.Sequential:
    block = nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))
    if relu:
        block.append(nn.ReLU(inplace=True))
    return block


def running_max(features: Tensor, axis: int, from_end: bool) -> Tensor:
    """The maximum over each cell and all before it along `axis`, or all after it."""
    if torch.compiler.is_exporting():
        return _running_max_by_doubling(features, axis, from_end)
    # One operation per line of cells is several times faster on the CPU than `cummax`.
    with torch.no_grad():
        lines = features.movedim(axis, 0).contiguous(memory_format=torch.contiguous_format)
        order = list(range(len(lines)))
        if from_end:
            order.reverse()
        source = torch.empty_like(lines, dtype=torch.int64)
        indices = torch.arange(len(lines), device=lines.device)
        best = lines[order[0]]
        where = torch.full_like(source[0], order[0])
        for index in order:
            where = torch.where(lines[index] >= best, indices[index], where, out=source[index])
            best = torch.maximum(best, lines[index])
    return features.gather(axis, source.movedim(0, axis))


def _running_max_by_doubling(features: Tensor, axis: int, from_end: bool) -> Tensor:
    """ONNX has no running maximum. Each step doubles the run of cells covered, so a fixed few serve any size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it loads SymPy

    lines = features.movedim(axis, 0)
    length = lines.shape[0]
    indices = torch.arange(length, device=lines.device)
    for step in range(MAX_DOUBLINGS):
        if statically_known_true(2**step >= length):
            break
        shift = 2**step if from_end else -(2**step)
        lines = torch.maximum(lines, lines.index_select(0, (indices + shift).clamp(0, length - 1)))
    return lines.movedim(0, axis)


class _Merge(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pooled = conv_bn(width // 2, width, relu=False)
        self.shortcut = conv_bn(width, width, 1, relu=False)
        self.out = conv_bn(width, width)

    def forward(self, features: Tensor, pooled: Tensor) -> Tensor:
        return self.out((self.pooled(pooled) + self.shortcut(features)).relu())


class CascadeCornerPool(nn.Module):
    """Top(conv(f1 + Left(g1))) + Left(conv(f2 + Top(g2))), or its mirror image for the bottom right."""

    def __init__(self, width: int, top_left: bool) -> None:
        super().__init__()
        self.top_left = top_left
        half = width // 2
        self.branches = conv_bn(width, 4 * half)  # f1, g1, f2 and g2 side by side
        self.vertical = nn.Conv2d(half, half, 3, padding=1, bias=False)
        self.horizontal = nn.Conv2d(half, half, 3, padding=1, bias=False)
        self.merge = _Merge(width)

    def forward(self, features: Tensor) -> Tensor:
        f1, g1, f2, g2 = self.branches(features).chunk(4, 1)
        end = self.top_left
        vertical = running_max(self.vertical(f1 + running_max(g1, COLUMNS, end)), ROWS, end)
        horizontal = running_max(self.horizontal(f2 + running_max(g2, ROWS, end)), COLUMNS, end)
        return self.merge(features, vertical + horizontal)


class CentrePool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = conv_bn(width, 2 * (width // 2))
        self.merge = _Merge(width)

    def forward(self, features: Tensor) -> Tensor:
        f1, f2 = self.branches(features).chunk(2, 1)
        return self.merge(features, f1.amax(ROWS, keepdim=True) + f2.amax(COLUMNS, keepdim=True))
