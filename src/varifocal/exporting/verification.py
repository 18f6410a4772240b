"""Checking that a graph finds what PyTorch finds, on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from varifocal.inference.card import Card, Suppression
from varifocal.inference.detector import Found
from varifocal.inference.numpy_nms import suppress
from varifocal.inference.onnx_runner import OnnxRunner
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Prepared, Size, resized
from varifocal.inference.torch_runner import TorchRunner, per_image
from varifocal.models.contract import DetectionModel

MIN_AGREEMENT = 0.95  # rounding can swap two boxes of equal score in NMS
SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 0.1  # pixels
HALF_SCORE_TOLERANCE = 0.03


def verify(network: DetectionModel, card: Card, graph: OnnxRunner) -> None:
    torch_runner = TorchRunner(network, is_shared=True)
    for image in _probes(card, graph.input_size):
        predictions = torch_runner.detect(torch_runner.images([image], card), 0.0, card.suppression.per_level)
        for min_score in 0.0, card.suppression.min_score:  # with no floor, any image has detections to compare
            settings = replace(card.suppression, min_score=min_score)
            (candidates,) = per_image(predictions, [image], settings, min_score)
            expected = suppress((candidates.boxes, candidates.scores, candidates.labels), settings)
            (found,) = graph([image], replace(card, suppression=settings), 0)
            agreement = min(_agreement(expected, found, settings), _agreement(found, expected, settings))
            if agreement < MIN_AGREEMENT:
                width, height = image.resized
                raise ValueError(
                    f"nothing was written: on a {width}x{height} image, only {agreement:.0%} of the "
                    "ONNX model's detections were PyTorch's"
                )


def verify_half(card: Card, full: OnnxRunner, half: OnnxRunner) -> None:
    """Half precision reorders the many close scores of a probe, so only the best is compared."""
    card = replace(card, suppression=replace(card.suppression, min_score=0.0))
    for image in _probes(card, full.input_size):
        ((_, expected, _),) = full([image], card, 0)
        ((boxes, scores, _),) = half([image], card, 0)
        is_close = abs(scores.max(initial=0) - expected.max(initial=0)) < HALF_SCORE_TOLERANCE
        if not is_close or len(scores) < len(expected) // 2 or not np.isfinite(boxes).all():
            raise ValueError("nothing was written: this network gives other detections in half precision")


def _probes(card: Card, input_size: Size | None) -> Iterator[Prepared]:
    """Smooth noise, in sizes that need padding."""
    if input_size is None:
        side = min(max(card.preprocessing.long_side, 96), 512)
        sizes = [(side, side * 5 // 8 + 3), (side // 2 + 1, side - 5)]
    else:
        # No smaller than PyTorch would pad to the same size.
        width, height = (side - min(5, (side - 1) % SIZE_MULTIPLE) for side in input_size)
        sizes = [(width, height)]
    rng = np.random.default_rng(0)
    for size in sizes:
        yield Prepared(resized(rng.integers(0, 256, (12, 12, 3), np.uint8), size), size)


def _agreement(found: Found, other: Found, settings: Suppression) -> float:
    """The share of `found` that `other` has too, leaving out those on the verge of being cut off."""
    boxes, scores, labels = found
    other_boxes, other_scores, other_labels = other
    same = labels[:, None] == other_labels
    same &= abs(scores[:, None] - other_scores) < SCORE_TOLERANCE
    same &= abs(boxes[:, None] - other_boxes).max(-1, initial=0) < BOX_TOLERANCE

    cutoff = scores.min() if len(scores) == settings.max_detections else settings.min_score
    clear = abs(scores - cutoff) > 1e-4 * cutoff
    if not clear.any():
        return 1.0
    return float(same.any(1)[clear].mean())
