"""Non-maximum suppression.

Boxes are [N, 4] `xyxy`. Results are ordered by falling score; the lowest index wins a tie and a NaN score
comes last. IoU is taken in at least float32, and classes never affect each other. Tensors on other devices are
suppressed on the CPU, so that every device keeps the same boxes.
"""

import operator
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from varifocal import kernels


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, *, max_detections: int | None = None) -> Tensor:
    """Indices of the boxes that overlap no better kept box by more than `iou_threshold`.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    return batched_nms(boxes, scores, None, iou_threshold, max_detections=max_detections)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, *, max_detections: int | None = None
) -> Tensor:
    """`nms` within each class of `idxs`; with `idxs=None`, across all classes.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10]])
    >>> batched_nms(boxes, torch.tensor([0.8, 0.9]), torch.tensor([0, 1]), 0.5)
    tensor([1, 0])
    """
    kernel = kernels.load("nms", "numba")
    corners = _corners(boxes)
    order = kernel.by_falling_score(_per_box(scores, "scores", boxes))
    threshold, limit = _threshold(iou_threshold, corners), _limit(max_detections, boxes)
    kept = kernel.greedy(corners, order, *_groups(idxs, boxes), threshold, limit, _NONE)
    return torch.from_numpy(kept).to(boxes.device)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None = None,
    *,
    method: str = "gaussian",
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 0.001,
    max_detections: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS: kept indices and their lowered scores. Boxes that fall below `min_score` are dropped.

    Each emitted box multiplies the scores of the rest of its class by exp(-IoU^2/sigma) (`gaussian`), or by
    1-IoU where IoU is at least `iou_threshold` (`linear`).

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5]])
    >>> soft_nms(boxes, torch.tensor([0.9, 0.8]), method="linear")
    (tensor([0, 1]), tensor([0.9000, 0.4000]))
    """
    if method not in ("gaussian", "linear"):
        raise ValueError(f"method must be gaussian or linear, not {method!r}")
    if not sigma > 0:
        raise ValueError(f"sigma must be above 0, not {sigma}")
    kernel = kernels.load("nms", "numba")
    corners, decayed = _corners(boxes), _per_box(scores, "scores", boxes).copy()
    limit = _limit(max_detections, boxes)
    settings = method == "gaussian", _threshold(iou_threshold, corners), float(sigma), float(min_score), limit
    emitted = np.zeros(len(boxes), bool)
    for members in _members(idxs, boxes):
        own_scores = decayed[members]
        emitted[members[kernel.soft(corners[members], own_scores, *settings)]] = True
        decayed[members] = own_scores
    kept = np.flatnonzero(emitted)
    kept = kept[kernel.by_falling_score(decayed[kept])[:limit]]
    return torch.from_numpy(kept).to(boxes.device), torch.from_numpy(decayed[kept]).to(scores)


def iou_guided_nms(
    boxes: Tensor,
    scores: Tensor,
    ious: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    *,
    max_detections: int | None = None,
) -> tuple[Tensor, Tensor]:
    """IoU-Net's NMS: boxes win by their predicted `ious`, and take the best score of those they suppress.

    Returns kept indices and their new scores.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10]])
    >>> iou_guided_nms(boxes, torch.tensor([0.9, 0.6]), torch.tensor([0.5, 0.8]), 0.5)
    (tensor([1]), tensor([0.9000]))
    """
    kernel = kernels.load("nms", "numba")
    corners, old_scores = _corners(boxes), _per_box(scores, "scores", boxes)
    order, threshold = kernel.by_falling_score(_per_box(ious, "ious", boxes)), _threshold(iou_threshold, corners)
    winners, new_scores = np.arange(len(corners)), old_scores.copy()
    kept = np.sort(kernel.greedy(corners, order, *_groups(idxs, boxes), threshold, len(corners), winners))
    np.fmax.at(new_scores, winners, old_scores)
    kept = kept[kernel.by_falling_score(new_scores[kept])[: _limit(max_detections, boxes)]]
    return torch.from_numpy(kept).to(boxes.device), torch.from_numpy(new_scores[kept]).to(scores)


_NONE = np.empty(0, np.int64)


def _floats(tensor: Tensor) -> np.ndarray:
    widened = tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
    return np.ascontiguousarray(widened.numpy(force=True))


def _corners(boxes: Tensor) -> np.ndarray:
    if not isinstance(boxes, Tensor):
        raise TypeError(f"boxes must be a tensor, not {type(boxes).__name__}")
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"boxes must have shape [N, 4], not {tuple(boxes.shape)}")
    return _floats(boxes)


def _check_per_box(values: Tensor, name: str, boxes: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.shape != boxes.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(boxes)},), not {tuple(values.shape)}")


def _per_box(values: Tensor, name: str, boxes: Tensor) -> np.ndarray:
    _check_per_box(values, name, boxes)
    return _floats(values)


def _threshold(iou_threshold: float, corners: np.ndarray) -> np.floating:
    """The threshold in the boxes' precision, rounded down so that `>` gives the same answers."""
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must lie in [0, 1], not {iou_threshold}")
    rounded = corners.dtype.type(iou_threshold)
    return np.nextafter(rounded, -1) if float(rounded) > iou_threshold else rounded


def _limit(max_detections: int | None, boxes: Tensor) -> int:
    if max_detections is None:
        return boxes.shape[0]
    if operator.index(max_detections) < 0:
        raise ValueError(f"max_detections must be at least 0, not {max_detections}")
    return min(int(max_detections), boxes.shape[0])


def _groups(idxs: Tensor | None, boxes: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each box's class, renumbered from 0 if need be, and the size of each class."""
    if idxs is None:
        return _NONE, np.array([boxes.shape[0]])
    _check_per_box(idxs, "idxs", boxes)
    groups = _floats(idxs) if idxs.is_floating_point() else np.ascontiguousarray(idxs.long().numpy(force=True))
    # Viewed as unsigned, negative ids are large too.
    if groups.dtype != np.int64 or groups.view(np.uint64).max(initial=0) > len(groups) + 2048:
        groups = np.unique(groups, return_inverse=True)[1]
    return groups, np.bincount(groups)


def _members(idxs: Tensor | None, boxes: Tensor) -> Iterator[np.ndarray]:
    groups, sizes = _groups(idxs, boxes)
    order = np.arange(len(boxes)) if idxs is None else np.argsort(groups, kind="stable")
    yield from np.split(order, sizes[sizes > 0].cumsum()[:-1])
