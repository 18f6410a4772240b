"""Assigners: which locations should predict which objects."""

from varifocal.assign.assigners import atss, fcos, max_iou, task_aligned
from varifocal.assign.matching import BACKGROUND, IGNORED
from varifocal.assign.truth import Truth

__all__ = ["BACKGROUND", "IGNORED", "Truth", "atss", "fcos", "max_iou", "task_aligned"]
