"""What a detector found in one image."""

from dataclasses import dataclass

from numpy import ndarray


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one image, by falling score."""

    boxes: ndarray  # [n, 4]
    scores: ndarray  # [n]
    labels: ndarray  # [n], indices into the detector's classes
    names: list[str]  # [n]
    probabilities: ndarray  # [n], the chance that each is right; NaN if the model is not calibrated
    image_size: tuple[int, int]  # width and height

    def __len__(self) -> int:
        return len(self.scores)
