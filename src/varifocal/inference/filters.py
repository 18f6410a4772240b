"""Which of a network's detections the caller wants."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from varifocal.data.names import listed
from varifocal.detections import Detections
from varifocal.inference.metadata import ModelMetadata
from varifocal.overlaps import touching

Threshold = float | Mapping[str, float] | None

CROWD_LIMIT = 1000  # confident detections in an image, unless the caller sets a limit
HIGHEST_LIMIT = 100_000


@dataclass(frozen=True, eq=False)
class Filters:
    metadata: ModelMetadata
    thresholds: ndarray  # for each class
    wanted: ndarray  # for each class, whether it is returned
    agnostic: bool
    max_detections: int | None

    @classmethod
    def of(
        cls,
        metadata: ModelMetadata,
        threshold: Threshold = None,
        classes: Iterable[str] | None = None,
        agnostic: bool = False,
        max_detections: int | None = None,
    ) -> Filters:
        """From the keywords of `Detector.predict`, which are checked here."""
        if max_detections is not None:
            check_count("max_detections", max_detections, HIGHEST_LIMIT)
        return cls(metadata, _thresholds(metadata, threshold), _wanted(metadata, classes), agnostic, max_detections)

    @property
    def needed(self) -> int:
        """How many detections to ask of the network, so that the filters do not starve the limit."""
        limit = self.metadata.postprocess.max_detections
        if not self.metadata.is_imported:
            limit = max(CROWD_LIMIT, limit)
        if self.max_detections is None:
            return limit
        if self.agnostic or not self.wanted.all() or np.ptp(self.thresholds):
            return max(limit, self.max_detections)
        return self.max_detections

    def select(self, found: Detections) -> Detections:
        keep = found.scores >= self.thresholds[found.labels]
        if not keep.all():
            found = found[keep]
        # Before the choice of classes, or a dog's weaker guess would come back as a cat when only cats are wanted.
        if self.agnostic:
            found = found[_best_class(found, self.metadata.postprocess.iou)]
        if not self.wanted.all():
            found = found[self.wanted[found.labels]]
        return found

    def cap(self, found: Detections) -> Detections:
        """Without `max_detections`, the model's limit cuts only detections under the model's own thresholds."""
        limit = self.max_detections or self.metadata.postprocess.max_detections
        if len(found) <= limit:
            return found
        keep = np.arange(len(found)) < limit
        if self.max_detections is None:
            keep |= found.scores >= self.metadata.thresholds()[found.labels]
        return replace(found[keep], capped=found.capped or not keep.all())


def check_count(name: str, value: object, highest: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    if highest and int(value) > highest:
        raise ValueError(f"{name} must be at most {highest:,}, not {value}")


def _thresholds(metadata: ModelMetadata, threshold: Threshold) -> ndarray:
    if not isinstance(threshold, Mapping):
        return metadata.thresholds(threshold)
    thresholds = metadata.thresholds().astype(float)
    for name, value in threshold.items():
        if not 0 <= value <= 1:
            raise ValueError(f"the threshold for {name} must be from 0 to 1, not {value}")
        thresholds[_label(metadata, name)] = value
    return thresholds


def _wanted(metadata: ModelMetadata, classes: Iterable[str] | None) -> ndarray:
    if classes is None:
        return np.ones(len(metadata.classes), bool)
    if isinstance(classes, str):
        classes = [classes]
    wanted = np.zeros(len(metadata.classes), bool)
    for name in classes:
        wanted[_label(metadata, name)] = True
    if not wanted.any():
        raise ValueError("classes is empty, so nothing could be found; leave it out to find every class")
    return wanted


def _label(metadata: ModelMetadata, name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"classes are given by name, such as {metadata.classes[0]!r}, not as {name!r}")
    if name not in metadata.classes:
        raise ValueError(f"the model has no class {name!r}; it has {listed(metadata.classes, 30)}")
    return metadata.classes.index(name)


def _best_class(found: Detections, iou: float) -> ndarray:
    """Greedy NMS between classes, as a mask. It is NumPy's work, since an exported model runs without PyTorch."""
    one_image = np.zeros(len(found), np.int64)
    pairs = touching(found.boxes, one_image, found.boxes, one_image)
    rivals = (pairs.first < pairs.second) & (pairs.ious > iou)
    rivals &= found.labels[pairs.first] != found.labels[pairs.second]
    keep = np.ones(len(found), bool)
    for stronger, weaker in zip(pairs.first[rivals].tolist(), pairs.second[rivals].tolist()):
        if keep[stronger]:
            keep[weaker] = False
    return keep
