"""Choosing the best pairs of a location and a class."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from varifocal.losses import prior_bias


class Selection(NamedTuple):
    flat_indices: Tensor  # [B * K], into B*N
    labels: Tensor  # [B, K]
    scores: Tensor  # [B, K]; 0 marks padding


def select(logits: Tensor, level_sizes: Sequence[int], min_score: float, top_k: int) -> Selection:
    """Of [B, N, C] `logits`, each level's `top_k` pairs that score over `min_score`."""
    batch_size, num_locations, num_classes = logits.shape
    pairs = logits.flatten(1)
    pairs_per_level = [size * num_classes for size in level_sizes]
    min_logit = _logit(min_score)
    if wants_fixed_shapes(logits):
        chosen = _top_of_each_level(pairs, pairs_per_level, top_k)
        chosen_logits = pairs.gather(1, chosen)
        valid = chosen_logits > min_logit
    else:
        rows = [_top_above(image_pairs, pairs_per_level, min_logit, top_k) for image_pairs in pairs]
        chosen = pad_sequence(rows, batch_first=True, padding_value=-1)
        valid = chosen >= 0
        chosen = chosen.clamp(min=0)
        chosen_logits = pairs.gather(1, chosen)

    locations = chosen.div(num_classes, rounding_mode="trunc")
    image_starts = torch.arange(batch_size, device=logits.device)[:, None] * num_locations
    scores = torch.where(valid, chosen_logits.float().sigmoid(), 0.0)
    return Selection((image_starts + locations).flatten(), chosen % num_classes, scores)


def wants_fixed_shapes(tensor: Tensor) -> bool:
    """A graph needs them, and a GPU would wait for any others. A CPU is faster if it looks only at what passes."""
    return torch.compiler.is_exporting() or not tensor.is_cpu


def _logit(score: float) -> float:
    if score <= 0:
        return -math.inf
    if score >= 1:
        return math.inf
    return prior_bias(score)


def _top_of_each_level(pairs: Tensor, pairs_per_level: Sequence[int], top_k: int) -> Tensor:
    chosen = []
    start = 0
    for size in pairs_per_level:
        best = pairs.narrow(1, start, size).topk(torch.sym_min(size, top_k), sorted=False)
        chosen.append(best.indices + start)
        start = start + size
    return torch.cat(chosen, 1)


def _top_above(pairs: Tensor, pairs_per_level: Sequence[int], min_logit: float, top_k: int) -> Tensor:
    passing = (pairs > min_logit).nonzero()[:, 0]
    if len(passing) <= top_k:
        return passing
    level_ends = passing.new_tensor(list(accumulate(pairs_per_level[:-1])))
    chosen = []
    for level in passing.tensor_split(torch.searchsorted(passing, level_ends).tolist()):
        if len(level) > top_k:
            level = level[pairs[level].topk(top_k).indices]
        chosen.append(level)
    return torch.cat(chosen)
