"""The assigners that a dense head can be given."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from varifocal import assign
from varifocal.assign import Truth
from varifocal.devices import upload

FIRST_FCOS_RANGE = 64  # pixels to the farthest side; it doubles with each level


@dataclass(frozen=True)
class Locations:
    """What an assigner may look at."""

    anchors: Tensor  # [N, 4]
    level_sizes: list[int]
    logits: Tensor  # [B, N, C]
    predict_boxes: Callable[[], Tensor]  # [B, N, 4]; a call, as most assigners do not need them


Assigner = Callable[[Locations, Truth], Tensor]  # to [B, N]: an index into the objects, BACKGROUND or IGNORED


def atss(locations: Locations, truth: Truth, *, cover: bool = True) -> Tensor:
    return assign.atss(locations.anchors, locations.level_sizes, truth, cover=cover)


def max_iou(locations: Locations, truth: Truth, *, cover: bool = True) -> Tensor:
    return assign.max_iou(locations.anchors, truth, cover=cover)


def fcos(locations: Locations, truth: Truth, *, cover: bool = True) -> Tensor:
    inner_limits = [FIRST_FCOS_RANGE * 2**level for level in range(len(locations.level_sizes) - 1)]
    limits = upload(torch.tensor([-1, *inner_limits, math.inf]), locations.anchors.device)
    ranges = [limits[level : level + 2].expand(size, 2) for level, size in enumerate(locations.level_sizes)]
    return assign.fcos(locations.anchors, torch.cat(ranges), truth, cover=cover)


def task_aligned(locations: Locations, truth: Truth, *, cover: bool = True) -> Tensor:
    return assign.task_aligned(locations.anchors, locations.logits, locations.predict_boxes(), truth, cover=cover)


def task_aligned_inside(locations: Locations, truth: Truth, *, cover: bool = True) -> Tensor:
    """Only points inside a box compete for it, and the score counts for less."""
    predicted = locations.predict_boxes()
    return assign.task_aligned(
        locations.anchors, locations.logits, predicted, truth, top_k=10, alpha=0.5, inside_first=True, cover=cover
    )


ASSIGNERS: dict[str, Callable[..., Tensor]] = {
    "atss": atss,
    "max-iou": max_iou,
    "fcos": fcos,
    "task-aligned": task_aligned,
    "task-aligned-inside": task_aligned_inside,
}


def choose_assigner(assigner: str | Assigner, cover: bool = True) -> Assigner:
    """`cover` applies to the assigners that have a name."""
    if callable(assigner):
        return partial(_run, assigner)
    if assigner not in ASSIGNERS:
        raise ValueError(f"there is no assigner named {assigner!r}; choose from {', '.join(ASSIGNERS)}")
    return partial(_run, partial(ASSIGNERS[assigner], cover=cover))


@torch.no_grad()
def _run(assigner: Assigner, locations: Locations, truth: Truth) -> Tensor:
    matched = assigner(locations, truth)
    shape = tuple(locations.logits.shape[:2])
    if matched.shape != shape or matched.dtype != torch.int64:
        raise ValueError(f"an assigner must return int64 of shape {shape}, not {matched.dtype} {tuple(matched.shape)}")
    return matched.contiguous()
