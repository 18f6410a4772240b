"""A caller's own augmentation."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from varifocal.training.augmentation import Example

# From uint8 pixels [H, W, 3], float32 boxes [n, 4], int64 labels [n] and a generator, to new pixels, boxes and labels.
Transform = Callable[[ndarray, ndarray, ndarray, np.random.Generator], tuple[Any, Any, Any]]

CROWD_LABEL = -1
RANDOM_STATE_LOCK = threading.Lock()  # PyTorch has one generator for all the threads that load images


def transformed(example: Example, transform: Transform, num_classes: int, rng: np.random.Generator) -> Example:
    """The transform sees the boxes in the frame of its pixels, and may change those in place."""
    to_pixels = np.divide(example.pixels.shape[1::-1], example.size)
    boxes = (example.boxes * np.tile(to_pixels, 2)).astype(np.float32)
    labels = np.where(example.is_crowd, CROWD_LABEL, example.labels).astype(np.int64)
    with RANDOM_STATE_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))  # torchvision's transforms draw from it
        result = transform(example.pixels.copy(), boxes, labels, rng)
    pixels, boxes, labels = _checked(result, num_classes)

    pixel_size = pixels.shape[1::-1]
    width, height = (max(1, round(side)) for side in np.divide(pixel_size, to_pixels).tolist())
    boxes = boxes.clip(0, pixel_size * 2) * np.tile(np.divide((width, height), pixel_size), 2)
    keep = (boxes[:, 2:] - boxes[:, :2] > 1e-2).all(1)
    return Example(pixels, (width, height), boxes[keep], labels[keep], labels[keep] == CROWD_LABEL)


def _checked(result: Any, num_classes: int) -> tuple[ndarray, ndarray, ndarray]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"a transform must return (pixels, boxes, labels), not {type(result).__name__}")
    pixels, boxes, labels = (np.asarray(each) for each in result)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(
            f"a transform must return uint8 pixels [H, W, 3], not {pixels.dtype} {list(pixels.shape)}; "
            "they are normalised later"
        )
    if not boxes.size:
        boxes = boxes.reshape(0, 4)
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        raise ValueError(
            f"a transform must return boxes [n, 4] and labels [n], not {list(boxes.shape)} and {list(labels.shape)}"
        )
    if not (boxes[:, 2:] >= boxes[:, :2]).all():
        raise ValueError("a transform must return boxes as (x1, y1, x2, y2), with x2 > x1 and y2 > y1")
    if not np.isin(labels, np.arange(CROWD_LABEL, num_classes)).all():
        raise ValueError(f"a transform must return labels from 0 to {num_classes - 1}, or {CROWD_LABEL} for a crowd")
    return np.ascontiguousarray(pixels), boxes.astype(np.float64), labels.astype(np.int64)
