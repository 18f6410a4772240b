"""An exponential moving average (EMA) of a network's weights."""

import copy

import torch

from varifocal.models.contract import DetectionModel

MIN_WEIGHT = 2e-4  # of the newest step


class EMA:
    """It spans about the last `share` of the steps so far. With a share of 0 it is a plain copy."""

    def __init__(self, source: DetectionModel, share: float) -> None:
        self.source = source
        self.share = share
        self.network = copy.deepcopy(source).eval().requires_grad_(False)
        pairs = zip(self.network.parameters(), source.parameters())
        self._learning = [(average, parameter) for average, parameter in pairs if parameter.requires_grad]
        # Counters and masks of infinities have no mean.
        self._has_mean = [buffer.is_floating_point() and bool(buffer.isfinite().all()) for buffer in source.buffers()]

    @torch.no_grad()
    def update(self, step: int) -> None:
        to_average: list[tuple[torch.Tensor, torch.Tensor]] = list(self._learning)
        to_copy: list[tuple[torch.Tensor, torch.Tensor]] = []
        for pair, has_mean in zip(zip(self.network.buffers(), self.source.buffers()), self._has_mean):
            (to_average if has_mean else to_copy).append(pair)
        averages, newest = zip(*to_average)
        torch._foreach_lerp_(averages, newest, self._weight(step))
        if to_copy:
            copies, originals = zip(*to_copy)
            torch._foreach_copy_(copies, originals)

    def _weight(self, step: int) -> float:
        if not self.share:
            return 1.0
        power = 1 / self.share - 1
        return max(power / (step + power), MIN_WEIGHT)

    def restore_buffers(self) -> None:
        """After a forward pass that may have spoilt the source's normalisation statistics."""
        for buffer, good in zip(self.source.buffers(), self.network.buffers()):
            buffer.copy_(good)
