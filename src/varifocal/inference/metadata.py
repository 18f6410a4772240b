"""All that a model needs besides its network, as plain values. Every model file holds it as JSON."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy import ndarray

from varifocal.data.images import Levels
from varifocal.data.memory import ImageMemory
from varifocal.records import Id

FILE_KEYS = {"metadata": "card", "postprocess": "suppression"}  # what these fields are called in saved files
DEFAULT_THRESHOLD = 0.3
MAX_SIZE = 8192
CANDIDATES_PER_OBJECT = 10  # about as many as a dense head has positives
VOTER_IOU = 0.5  # a box votes by how far it passes this IoU with the kept box,
VOTER_SCORE = 0.5  # and this share of the kept box's score


@dataclass(frozen=True)
class Preprocessing:
    """Resize, keeping the aspect; normalise RGB of 0..255; pad the right and bottom with zeros."""

    long_side: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    short_side: int | None = None  # a second limit
    resize: Literal["halving", "mmdetection", "torchvision"] = "halving"
    levels: Levels | None = None
    stretch: bool = False  # whether every image is first made square, as the training images were

    def __post_init__(self) -> None:
        for side in self.long_side, self.short_side:
            if side is not None and not 32 <= side <= MAX_SIZE:
                raise ValueError(f"an image size must be from 32 to {MAX_SIZE}, not {side}")

    def scale(self, size: tuple[int, int]) -> float:
        return min(self.long_side / max(size), (self.short_side or self.long_side) / min(size))

    def resized(self, size: tuple[int, int], within: tuple[int, int] | None = None) -> tuple[int, int]:
        """The width and height that the network sees. `within` replaces the limits, for a graph of fixed shape."""
        if self.stretch:
            size = max(size), max(size)
        scale = self.scale(size)
        if within is not None:
            scale = min(within[0] / size[0], within[1] / size[1])
        rounding = 0 if self.resize == "torchvision" else 0.5
        width, height = (max(1, int(side * scale + rounding)) for side in size)
        return width, height


@dataclass(frozen=True)
class PostprocessConfig:
    """What happens to a network's candidates."""

    method: Literal["greedy", "soft", "iou-guided", "none"]
    iou: float
    min_score: float
    max_detections: int = 100
    per_level: int = 1000  # the `top_k` of the network's `detect`
    drop_empty: bool = True  # torchvision keeps boxes that clipping has flattened
    vote: bool = False  # whether each kept box becomes a weighted mean of those like it

    def lowest_useful_score(self, threshold: float) -> float:
        """No candidate under this changes the detections that reach `threshold`."""
        if self.method == "iou-guided":  # any candidate may win by its IoU
            return self.min_score
        if self.vote:
            threshold *= VOTER_SCORE
        return max(self.min_score, threshold - 1e-6)


@dataclass(frozen=True)
class Calibration:
    thresholds: list[float]  # per class
    curves: list[list[float]]  # per class, the chance of being right at evenly spaced scores from 0 to 1

    def probabilities(self, scores: ndarray, labels: ndarray) -> ndarray:
        chances = np.empty_like(scores)
        for label in set(labels.tolist()):
            curve = self.curves[label]
            rows = labels == label
            chances[rows] = np.interp(scores[rows], np.linspace(0, 1, len(curve)), curve)
        return chances


class ModelMetadata(msgspec.Struct, frozen=True, rename=FILE_KEYS):
    classes: list[str]
    category_ids: list[Id]  # for COCO results
    preprocessing: Preprocessing
    postprocess: PostprocessConfig
    calibration: Calibration | None = None
    held_out: list[str] = []  # fingerprints of the held-out images, in version 1
    memory: ImageMemory | None = None  # of the images that it was trained on
    validation: dict[str, float] = {}  # AP, AP50 and images, for these weights
    training: dict[str, Any] = {}  # how it was trained; it holds no path

    def __post_init__(self) -> None:
        counts = {len(self.classes), len(self.category_ids)}
        if self.calibration:
            counts |= {len(self.calibration.thresholds), len(self.calibration.curves)}
        if len(counts) > 1:
            raise ValueError("there must be one category id, threshold and curve for each class")

    @property
    def is_imported(self) -> bool:
        """Such a model gives just what its source gives, so it keeps its source's limit on detections too."""
        return self.preprocessing.resize != "halving"

    def thresholds(self, override: float | None = None) -> ndarray:
        if override is not None:
            if not 0 <= override <= 1:
                raise ValueError(f"threshold must be from 0 to 1, not {override}")
            return np.full(len(self.classes), override)
        if self.calibration:
            return np.array(self.calibration.thresholds)
        return np.full(len(self.classes), DEFAULT_THRESHOLD)
