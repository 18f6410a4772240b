"""Non-maximum suppression.

Boxes are [N, 4] `xyxy`. Results are ordered by falling score; the lowest index wins a tie and a NaN score
comes last. IoU is taken in at least float32, and classes never affect each other. Tensors on other devices are
suppressed on the CPU, so that every device keeps the same boxes. New scores pass gradients back to the old ones.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from varifocal.kernels.modes import is_eager
from varifocal.ops import suppression_cpu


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
    _check(boxes, scores, idxs)
    return _run("nms", boxes, scores, idxs, _limit(max_detections), _threshold(iou_threshold))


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
    1-IoU where IoU is at least `iou_threshold` (`linear`). For gradients, those factors are constants.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5]])
    >>> soft_nms(boxes, torch.tensor([0.9, 0.8]), method="linear")
    (tensor([0, 1]), tensor([0.9000, 0.4000]))
    """
    _check(boxes, scores, idxs)
    if not scores.is_floating_point():
        raise TypeError(f"scores must be floating-point numbers to be lowered, not {scores.dtype}")
    if method not in ("gaussian", "linear"):
        raise ValueError(f"method must be gaussian or linear, not {method!r}")
    if not sigma > 0:
        raise ValueError(f"sigma must be above 0, not {sigma}")
    if min_score != min_score:
        raise ValueError("min_score must be a number, not NaN")
    settings = _threshold(iou_threshold), method == "gaussian", float(sigma), float(min_score)
    kept, decay = _run("soft_nms", boxes, scores, idxs, _limit(max_detections), *settings)
    return kept, (scores.index_select(0, kept) * decay).to(scores.dtype)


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
    _check(boxes, scores, idxs)
    _check_per_box(ious, "ious", boxes)
    kept, best = _run("iou_guided_nms", boxes, scores, idxs, _limit(max_detections), _threshold(iou_threshold), ious)
    return kept, scores.index_select(0, best)


def _check(boxes: Tensor, scores: Tensor, idxs: Tensor | None) -> None:
    if not isinstance(boxes, Tensor):
        raise TypeError(f"boxes must be a tensor, not {type(boxes).__name__}")
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"boxes must have shape [N, 4], not {tuple(boxes.shape)}")
    _check_per_box(scores, "scores", boxes)
    if idxs is not None:
        _check_per_box(idxs, "idxs", boxes)


def _check_per_box(values: Tensor, name: str, boxes: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.shape != (boxes.shape[0],):
        raise ValueError(f"{name} must have shape ({boxes.shape[0]},), not {tuple(values.shape)}")


def _threshold(iou_threshold: float) -> float:
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must lie in [0, 1], not {iou_threshold}")
    return float(iou_threshold)


def _limit(max_detections: int | None) -> int | None:
    if max_detections is None:
        return None
    if max_detections < 0:
        raise ValueError(f"max_detections must be at least 0, not {max_detections}")
    return operator.index(max_detections)


def _run(name: str, boxes: Tensor, *arguments: Any) -> Any:
    """Call a function of `suppression_cpu`: directly, which is faster, or as an operator that a tracer can record."""
    if is_eager(boxes):
        return getattr(suppression_cpu, name)(boxes, *arguments)
    detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
    return getattr(torch.ops.varifocal, name)(boxes.detach(), *detached)


def _empty_indices(boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, *_: Any) -> Tensor:
    count: int | torch.SymInt
    if not boxes.is_meta:
        count = torch.library.get_ctx().new_dynamic_size()
    elif limit is None:  # a meta tensor has a plain size, so it gets the largest possible
        count = boxes.shape[0]
    else:
        count = torch.sym_min(boxes.shape[0], limit)
    return boxes.new_empty(count, dtype=torch.int64)


def _empty_soft(boxes: Tensor, scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    kept = _empty_indices(boxes, scores, *arguments)
    return kept, torch.empty_like(kept, dtype=torch.promote_types(scores.dtype, torch.float32))


def _empty_guided(*arguments: Any) -> tuple[Tensor, Tensor]:
    kept = _empty_indices(*arguments)
    return kept, torch.empty_like(kept)


def _register(name: str, rest_of_schema: str, fake: Any) -> None:
    shared = "Tensor boxes, Tensor scores, Tensor? idxs, SymInt? limit, float iou_threshold"
    torch.library.define(f"varifocal::{name}", f"({shared}{rest_of_schema}", tags=[torch.Tag.dynamic_output_shape])
    torch.library.impl(f"varifocal::{name}", "default", getattr(suppression_cpu, name))
    torch.library.register_fake(f"varifocal::{name}", fake)


_register("nms", ") -> Tensor", _empty_indices)
_register("soft_nms", ", bool gaussian, float sigma, float min_score) -> (Tensor, Tensor)", _empty_soft)
_register("iou_guided_nms", ", Tensor ious) -> (Tensor, Tensor)", _empty_guided)
