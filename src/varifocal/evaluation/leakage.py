"""How much of a figure rests on images that the model has as good as seen."""

from collections.abc import Set
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.console import say
from varifocal.data.copies.thumbnails import read_thumbnails
from varifocal.data.leaks import describe_leak, find_leaked, leaks_badly
from varifocal.data.memory import ImageMemory
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.scored import Scored
from varifocal.records import ORDINARY, Split

# Looking for near-copies decodes the training split. Within these limits, that takes about as long as predicting.
MAX_TRAIN_IMAGES = 3000
MAX_TRAIN_PER_SCORED = 10


def find_seen(split: Split, train: Split | None, memory: ImageMemory | None) -> tuple[Set[str] | None, Set[str] | None]:
    """The paths of the images with a near-copy in `train`, and of those that were trained on; `None` if unknown."""
    if train is not None and len(train) > max(MAX_TRAIN_IMAGES, MAX_TRAIN_PER_SCORED * len(split)):
        say(f"did not look for near-copies among {len(train)} training images; `varifocal check` counts them")
        train = None
    if train is None and memory is None:
        return None, None
    thumbnails = read_thumbnails(split.paths)
    near_copies = None
    trained_on = None
    if train is not None:
        near_copies = _near_copies(split, thumbnails, train, memory)
    if memory is not None:
        was_trained_on, _ = memory.recognise(split, thumbnails)
        trained_on = {split.paths[image] for image in np.flatnonzero(was_trained_on)}
    return near_copies, trained_on


def _near_copies(split: Split, thumbnails: ndarray, train: Split, memory: ImageMemory | None) -> set[str]:
    train_thumbnails = read_thumbnails(train.paths)
    if memory and memory.left_out:  # training passed over the files that val has too, so those are no leak
        was_trained_on, _ = memory.recognise(train, train_thumbnails)
        if was_trained_on.any():
            train = train.subset(np.flatnonzero(was_trained_on))
            train_thumbnails = train_thumbnails[was_trained_on]
    leaked = find_leaked(train, split, np.concatenate([train_thumbnails, thumbnails]))
    return {split.paths[image] for image in leaked}


def leak_figures(
    split: Split, classes: list[str], found: Scored, near_copies: Set[str] | None, trained_on: Set[str] | None = None
) -> dict[str, Any]:
    """The count of each kind that is known. If there are many, `clean` has the AP of the other images."""
    figures: dict[str, Any] = {}
    is_seen = np.zeros(len(split), bool)
    for name, paths in ("near_copies", near_copies), ("trained_on", trained_on):
        if paths is not None:
            is_among = np.array([path in paths for path in split.paths])
            figures[name] = int(is_among.sum())
            is_seen |= is_among
    if not leaks_badly(int(is_seen.sum()), len(split)):
        return figures
    unseen = np.flatnonzero(~is_seen)
    clean = split.subset(unseen)
    if (clean.kinds == ORDINARY).any():
        scores = coco_figures(run_coco(clean, len(classes), found.of_images(unseen)), classes)
        figures["clean"] = {"images": len(clean)} | {name: scores[name] for name in ("AP", "AP50", "AP75")}
    return figures


def describe_leaks(figures: dict[str, Any]) -> list[str]:
    """The counts of `leak_figures`, in words."""
    lines = []
    total = figures["images"]
    if trained_on := figures.get("trained_on"):
        lines.append(f"the model was trained on {trained_on} of these {total} images, so AP may be too high")
    elif trained_on == 0:
        lines.append(f"the model was trained on none of these {total} images")
    if "near_copies" in figures:
        lines.append(describe_leak(figures["split"], figures["near_copies"], total))
    return lines
