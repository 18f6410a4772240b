"""Scoring as many of a split's images as there is time for."""

import time
from itertools import batched

from varifocal.console import progress_bar
from varifocal.detections import Detections
from varifocal.evaluation.evaluate import Evaluation, detect, score_detections
from varifocal.inference.detector import Detector
from varifocal.records import Split

IMAGES_AT_ONCE = 16


def score_sample(
    detector: Detector, classes: list[str], split: Split, name: str, *, seconds: float, at_least: int = 1
) -> Evaluation:
    """The images are taken in a fixed random order, which starts with one that has a box."""
    deadline = time.monotonic() + seconds
    by_image: dict[int, Detections] = {}
    with progress_bar() as bar:
        task = bar.add_task(f"Looking at {name} images", total=len(split), note="")
        for images in batched(split.shuffled().tolist(), IMAGES_AT_ONCE, strict=False):
            for place, found in detect(detector, split.subset(images)):
                by_image[images[place]] = found
            bar.advance(task, len(images))
            if len(by_image) >= at_least and time.monotonic() > deadline:
                break
    return score_detections(detector, classes, split, name, by_image)
