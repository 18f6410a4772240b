"""All that a model needs besides its network, as plain values. Every model file holds it as JSON."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy import ndarray

from varifocal.data.images import Levels
from varifocal.records import Id

DEFAULT_THRESHOLD = 0.3
MAX_SIZE = 8192
VOTER_IOU, VOTER_SCORE = 0.5, 0.5  # a box votes by how far it passes this IoU, and this share of the kept box's score


@dataclass(frozen=True)
class Preprocessing:
    """Resize, keeping the aspect; normalise RGB of 0..255; pad the right and bottom with zeros."""

    long_side: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    short_side: int | None = None  # a second limit
    resize: Literal["halving", "mmdetection", "torchvision"] = "halving"
    levels: Levels | None = None

    def __post_init__(self) -> None:
        for side in self.long_side, self.short_side:
            if side is not None and not 32 <= side <= MAX_SIZE:
                raise ValueError(f"an image size must be from 32 to {MAX_SIZE}, not {side}")

    def scale(self, size: tuple[int, int]) -> float:
        return min(self.long_side / max(size), (self.short_side or self.long_side) / min(size))

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        rounding = 0 if self.resize == "torchvision" else 0.5
        width, height = (max(1, int(side * self.scale(size) + rounding)) for side in size)
        return width, height


@dataclass(frozen=True)
class Suppression:
    method: Literal["greedy", "soft", "iou-guided"]
    iou: float
    min_score: float
    max_detections: int = 100
    per_level: int = 1000  # candidates
    drop_empty: bool = True  # torchvision keeps boxes that clipping has flattened
    vote: bool = False  # whether each kept box becomes a weighted mean of those like it


@dataclass(frozen=True)
class Calibration:
    thresholds: list[float]  # per class
    curves: list[list[float]]  # per class, the chance of being right at evenly spaced scores from 0 to 1

    def probabilities(self, scores: ndarray, labels: ndarray) -> ndarray:
        chances = np.empty_like(scores)
        for label in set(labels.tolist()):
            curve, own = self.curves[label], labels == label
            chances[own] = np.interp(scores[own], np.linspace(0, 1, len(curve)), curve)
        return chances


@dataclass(frozen=True)
class Card:
    classes: list[str]
    category_ids: list[Id]  # for COCO results
    preprocessing: Preprocessing
    suppression: Suppression
    calibration: Calibration | None = None
    held_out: list[str] = field(default_factory=list)  # fingerprints of the images set aside for validation

    def __post_init__(self) -> None:
        fitted = {len(self.calibration.thresholds), len(self.calibration.curves)} if self.calibration else set()
        if {len(self.category_ids), *fitted} != {len(self.classes)}:
            raise ValueError("there must be one category id, threshold and curve for each class")

    def thresholds(self, override: float | None = None) -> ndarray:
        if override is None and self.calibration:
            return np.array(self.calibration.thresholds)
        if override is not None and not 0 <= override <= 1:
            raise ValueError(f"threshold must be from 0 to 1, not {override}")
        return np.full(len(self.classes), DEFAULT_THRESHOLD if override is None else override)
