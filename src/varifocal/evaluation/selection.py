"""Choosing the images to score."""

from typing import NamedTuple

import numpy as np

from varifocal.console import say
from varifocal.data.holdout import fingerprints
from varifocal.inference.metadata import ModelMetadata
from varifocal.records import ORDINARY, DataError, Dataset, Split


class Selection(NamedTuple):
    name: str
    split: Split
    train: Split | None  # the data's training images, unless those are the ones chosen


def select_images(dataset: Dataset, wanted: str | None, metadata: ModelMetadata | None = None) -> Selection:
    """The split `wanted`. By default that is val, or what the model's training held out, or else all the images."""
    if not dataset.splits:
        raise dataset.error("no image can be read")
    selection = None
    if wanted in (None, "val"):
        selection = _held_out(dataset, metadata) or _everything(dataset)
    selection = selection or _named(dataset, wanted)
    if not (selection.split.kinds == ORDINARY).any():
        raise DataError(
            f"{dataset.root}: the {selection.name} split has no labelled object, so there is nothing to score"
        )
    return selection


def _held_out(dataset: Dataset, metadata: ModelMetadata | None) -> Selection | None:
    pool = dataset.splits.get("train") if dataset.has_splits else next(iter(dataset.splits.values()))
    if metadata is None or pool is None:
        return None
    memory = metadata.memory
    expected = len(memory.held_out if memory else metadata.held_out)
    if not expected or _has_own_validation(dataset, pool):
        return None
    if memory:
        held = memory.find_held_out(pool)
    else:  # a model of version 1 knows only the files' names and lengths
        held = np.flatnonzero(np.isin(fingerprints(pool), metadata.held_out))
    if 2 * len(held) <= expected:
        return None
    say(f"scoring the {len(held)} images that training held out")
    rest = pool.without(held)
    return Selection("val", pool.subset(held), rest if len(rest) else None)


def _has_own_validation(dataset: Dataset, pool: Split) -> bool:
    val = dataset.splits.get("val")
    if val is None or not (val.kinds == ORDINARY).any():
        return False
    return not set(fingerprints(val)) >= set(fingerprints(pool))


def _everything(dataset: Dataset) -> Selection | None:
    if dataset.has_splits:
        return None
    ((name, split),) = dataset.splits.items()
    return Selection("all" if name == "train" else name, split, None)


def _named(dataset: Dataset, wanted: str | None) -> Selection:
    name = wanted or "val"
    if name not in dataset.splits:
        hint = "choose train or test with --split"
        if wanted:
            hint = f"choose one with --split ({', '.join(dataset.splits)})"
        raise DataError(f"{dataset.root}: there is no {name} split; {hint}")
    train = dataset.splits.get("train") if name != "train" else None
    return Selection(name, dataset.splits[name], train)
