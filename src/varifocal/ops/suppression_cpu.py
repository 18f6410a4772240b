"""Each kind of NMS on NumPy arrays, from checked tensors of any device."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal import kernels

_ABSENT = np.empty(0, np.int64)
SPARE_CLASSES = 2048  # class numbers up to this far above the number of boxes are used as they are


def nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float) -> Tensor:
    kernel = kernels.load("nms", "numba")
    corners = _floats(boxes)
    order = kernel.by_falling_score(_floats(scores))
    groups, sizes = _groups(idxs, len(corners))
    threshold = _rounded_down(iou_threshold, corners)
    return _beside(boxes, kernel.greedy(corners, order, groups, sizes, threshold, _bound(limit, corners), _ABSENT))


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    limit: int | None,
    iou_threshold: float,
    gaussian: bool,
    sigma: float,
    min_score: float,
) -> tuple[Tensor, Tensor]:
    """Kept indices, and the factors on their scores."""
    kernel = kernels.load("nms", "numba")
    corners = _floats(boxes)
    given = _floats(scores)
    settings = gaussian, _rounded_down(iou_threshold, corners), sigma, min_score, _bound(limit, corners)
    emitted = np.zeros(len(corners), bool)
    decay = np.ones_like(given)
    for members in _members(idxs, len(corners)):
        own, factors = kernel.soft(corners[members], given[members], *settings)
        emitted[members[own]] = True
        decay[members[own]] = factors
    kept = np.flatnonzero(emitted)
    kept = kept[kernel.by_falling_score(given[kept] * decay[kept])[:limit]]
    return _beside(boxes, kept), _beside(boxes, decay[kept])


def iou_guided_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float, ious: Tensor
) -> tuple[Tensor, Tensor]:
    """Kept indices, and for each the index of the best score in its group."""
    kernel = kernels.load("nms", "numba")
    corners = _floats(boxes)
    given = _floats(scores)
    order = kernel.by_falling_score(_floats(ious))
    groups, sizes = _groups(idxs, len(corners))
    winners = np.arange(len(corners))
    kept = kernel.greedy(corners, order, groups, sizes, _rounded_down(iou_threshold, corners), len(corners), winners)
    best = kernel.best_of_each_winner(given, winners)
    kept.sort()
    kept = kept[kernel.by_falling_score(given[best[kept]])[:limit]]
    return _beside(boxes, kept), _beside(boxes, best[kept])


def _floats(tensor: Tensor) -> ndarray:
    if tensor.dtype not in (torch.float32, torch.float64):
        # Float32 cannot tell large integers apart.
        tensor = tensor.float() if tensor.is_floating_point() else tensor.cpu().double()
    return np.ascontiguousarray(tensor.numpy(force=True))


def _beside(boxes: Tensor, array: ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if boxes.is_cpu else tensor.to(boxes.device)


def _rounded_down(threshold: float, corners: ndarray) -> np.floating:
    """The threshold in the boxes' precision, such that `>` gives the same answers."""
    rounded = corners.dtype.type(threshold)
    if float(rounded) > threshold:
        return np.nextafter(rounded, -1)
    return rounded


def _bound(limit: int | None, corners: ndarray) -> int:
    if limit is None:
        return len(corners)
    return min(limit, len(corners))


def _groups(idxs: Tensor | None, count: int) -> tuple[ndarray, ndarray]:
    """Each box's class, renumbered from 0 if need be, and the size of each class."""
    if idxs is None:
        return _ABSENT, np.array([count])
    groups = _floats(idxs) if idxs.is_floating_point() else np.ascontiguousarray(idxs.long().numpy(force=True))
    # Viewed as unsigned, negative numbers are large too.
    if groups.dtype != np.int64 or groups.view(np.uint64).max(initial=0) > count + SPARE_CLASSES:
        groups = np.unique(groups, return_inverse=True)[1]
    return groups, np.bincount(groups)


def _members(idxs: Tensor | None, count: int) -> list[ndarray]:
    """The indices of each class's boxes."""
    if idxs is None:
        return [np.arange(count)]
    groups, sizes = _groups(idxs, count)
    return np.split(np.argsort(groups, kind="stable"), sizes[sizes > 0].cumsum()[:-1])
