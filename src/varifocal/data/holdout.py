"""Choosing the images to train on and to validate on, so that near-copies stay on one side."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import read_thumbnails
from varifocal.data.leaks import (
    RESPLIT_ADVICE,
    describe_leak,
    find_groups,
    find_leaked,
    leaks_badly,
)
from varifocal.data.memory import ImageMemory
from varifocal.files import checksum
from varifocal.records import CROWD, ORDINARY, SPLITS, DataError, Dataset, Split

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 1000
NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class TrainingSplits:
    train: Split
    val: Split
    memory: ImageMemory | None  # `None` only in a run that version 1 began

    @property
    def near_copies(self) -> frozenset[str] | None:
        """The paths of the validation images that have a near-copy in train."""
        if self.memory is None:
            return None
        return frozenset(self.val.paths[image] for image in self.memory.leaked)


def split_for_training(dataset: Dataset) -> TrainingSplits:
    """The data's own validation split if it can serve, or else a hold-out. What was done goes to the data's notes."""
    pool = _training_pool(dataset)
    val, repeated = _own_validation(dataset, pool)
    if val is not None:
        return _with_own_validation(dataset, pool, val, repeated)

    reason = "there is no validation split"
    if dataset.has_splits and "val" in dataset.splits:
        reason = "the validation split repeats train or has no object"
    thumbnails = read_thumbnails(pool.paths)
    if _labelled(pool).sum() < 2:
        dataset.notes.append(f"{reason}, and with one labelled image none can be held out: AP is on the training data")
        return TrainingSplits(pool, pool, ImageMemory.of(pool, thumbnails, leaked=range(len(pool))))

    groups = find_groups(pool, thumbnails)
    held = _hold_out(pool, groups)
    rest = np.delete(np.arange(len(pool)), held)
    note = f"{reason}, so {len(held)} of {len(pool)} images are held out by a fixed shuffle"
    leaked = np.flatnonzero(np.isin(groups[held], groups[rest]))
    if len(leaked):
        note += "; one group of near-copies is too large to keep whole, and "
        note += describe_leak("val", len(leaked), len(held))
    elif copies := (np.bincount(groups)[groups] > 1).sum():
        note += f"; {copies} images have near-copies, and each group of them is on one side"
    dataset.notes.append(note)
    memory = ImageMemory.of(pool, thumbnails, held_out=held, leaked=leaked)
    return TrainingSplits(pool.subset(rest), pool.subset(held), memory)


def resume_splits(dataset: Dataset, memory: ImageMemory | None) -> TrainingSplits:
    """The splits that a run began with, given that its data has not changed. No image is decoded."""
    pool = _training_pool(dataset)
    val, repeated = _own_validation(dataset, pool)
    if val is not None:
        return TrainingSplits(pool.without(repeated), val, memory)
    if _labelled(pool).sum() < 2:
        return TrainingSplits(pool, pool, memory)
    held = np.array(memory.held_out) if memory else _version_1_hold_out(pool)
    return TrainingSplits(pool.without(held), pool.subset(held), memory)


def split_by_groups(dataset: Dataset, shares: Sequence[float]) -> Dataset:
    """All the images, split afresh into train, val and test in about these proportions, by whole groups."""
    if len(shares) not in (2, 3) or not all(0 <= share < np.inf for share in shares) or shares[0] == 0:
        raise ValueError(f"give the shares of train, val and test, such as 70,20,10, not {list(shares)}")
    if not dataset.has_pictures:
        raise DataError(f"{dataset.root}: the images are needed to find near-copies, but none can be read")
    whole = Split.concat(list(dataset.splits.values()))
    whole = replace(whole, categories={category: label for label, category in enumerate(dataset.category_ids())})
    groups = find_groups(whole, read_thumbnails(whole.paths))

    remaining = np.arange(len(whole))
    chosen = {}
    for name, share in zip(SPLITS[1:], shares[1:]):
        if share == 0:
            continue
        wanted = max(1, round(len(whole) * share / sum(shares)))
        taken = _take_groups(whole.subset(remaining), groups[remaining], wanted)
        if not len(taken):
            raise DataError(f"{dataset.root}: there are too few groups of near-copies to fill a {name} split")
        chosen[name] = remaining[taken]
        remaining = np.delete(remaining, taken)
    splits = {name: whole.subset(images) for name, images in ({"train": remaining} | chosen).items()}
    note = f"split afresh: {len(whole)} images in {len(np.unique(groups))} groups, with near-copies on one side"
    return replace(dataset, splits=splits, has_splits=True, notes=[*dataset.notes, note])


def fingerprints(split: Split) -> list[str]:
    """Digests of each file's name and length. They fix a shuffle, and show a resumed run the same files."""
    facts = (f"{os.path.basename(path)} {os.path.getsize(path)}" for path in split.paths)
    return [hashlib.blake2b(os.fsencode(text), digest_size=6).hexdigest() for text in facts]


def _training_pool(dataset: Dataset) -> Split:
    """The training split, or all the images where the data has no splits."""
    pool = dataset.splits.get("train")
    if not dataset.has_splits:
        pool = next(iter(dataset.splits.values()), None)
    if pool is None:
        lack = "training split"
    elif not pool.has_pictures:
        lack = "training image"
    elif (pool.kinds == CROWD).all():
        lack = "labelled object"
    else:
        return pool
    raise dataset.error(f"found no {lack} to learn from")


def _own_validation(dataset: Dataset, pool: Split) -> tuple[Split | None, ndarray]:
    """The data's validation split if it can serve, and the training images whose files it repeats."""
    val = dataset.splits.get("val")
    if not dataset.has_splits or val is None or not (val.kinds == ORDINARY).any():
        return None, NONE
    val_by_length = defaultdict(list)
    for path in val.paths if val.has_pictures else ():
        val_by_length[os.path.getsize(path)].append(path)
    lengths = [os.path.getsize(path) for path in pool.paths]
    # Only files of equal length are read.
    val_checksums = {checksum(path) for length in set(lengths) for path in val_by_length.get(length, ())}
    is_repeated = [
        length in val_by_length and checksum(path) in val_checksums for path, length in zip(pool.paths, lengths)
    ]
    repeated = np.flatnonzero(is_repeated)
    if not np.delete(_labelled(pool), repeated).any():
        return None, NONE
    return val, repeated


def _with_own_validation(dataset: Dataset, pool: Split, val: Split, repeated: ndarray) -> TrainingSplits:
    if len(repeated):
        dataset.notes.append(f"{len(repeated)} training images are also in val, and are not trained on")
    train = pool.without(repeated)
    thumbnails = read_thumbnails(pool.paths + val.paths)
    leaked = find_leaked(train, val, np.delete(thumbnails, repeated, axis=0))
    dataset.notes.append(describe_leak("val", len(leaked), len(val)))
    if leaks_badly(len(leaked), len(val)):
        dataset.notes.append(RESPLIT_ADVICE)
    memory = ImageMemory.of(pool, thumbnails[: len(pool)], left_out=repeated, leaked=leaked)
    return TrainingSplits(train, val, memory)


def _hold_out(pool: Split, groups: ndarray) -> ndarray:
    wanted = _hold_out_size(pool)
    held = _take_groups(pool, groups, wanted)
    if 4 * len(held) >= wanted:
        return held
    # Nearly everything is one video. Its last frames are the least like the rest.
    from varifocal.data.copies.grouping import name_order

    order = name_order(pool.paths)
    labelled = order[_labelled(pool)[order]]
    held = np.union1d(order[-wanted:], labelled[-1:])
    return np.setdiff1d(held, labelled[:1])


def _take_groups(split: Split, groups: ndarray, wanted: int) -> ndarray:
    """About `wanted` images, in whole groups, with labelled images both among them and among the rest; or none."""
    shuffled = _shuffled_groups(split, groups)
    is_labelled = _labelled(split)
    labelled = [images for images in shuffled if is_labelled[images].any()]
    if len(labelled) < 2:
        return NONE
    kept_for_training = max(reversed(labelled), key=len)
    labelled.remove(kept_for_training)
    boxes_left = Counter(split.labels.tolist())

    def boxes_in(images: list[int]) -> Counter[int]:
        return Counter(label for image in images for label in split.labels[split.rows(image)].tolist())

    def can_be_spared(images: list[int]) -> bool:
        """A class whose last examples are taken would never be learnt."""
        return all(count < boxes_left[label] for label, count in boxes_in(images).items())

    spare = list(filter(can_be_spared, labelled)) or labelled
    first = min(spare, key=lambda images: max(len(images), wanted))  # the first that fits, or else the smallest
    taken = list(first)
    boxes_left.subtract(boxes_in(first))
    for images in shuffled:
        if images is first or images is kept_for_training:
            continue
        comes_closer = len(taken) + len(images) / 2 < wanted
        if comes_closer and can_be_spared(images):
            taken += images
            boxes_left.subtract(boxes_in(images))
    return np.sort(taken)


def _shuffled_groups(split: Split, groups: ndarray) -> list[list[int]]:
    """Each group's images. The groups' order is the same for every seed, and for every order of the files."""
    marks = fingerprints(split)
    members = defaultdict(list)
    for image in np.argsort(marks, kind="stable").tolist():
        members[groups[image]].append(image)
    # A large group tends to have a small least fingerprint. Read backwards, that favours none.
    return sorted(members.values(), key=lambda images: marks[images[0]][::-1])


def _version_1_hold_out(pool: Split) -> ndarray:
    """Image by image, as the runs of version 1 had it."""
    order = np.argsort(fingerprints(pool), kind="stable")
    first, last = np.flatnonzero(_labelled(pool)[order])[[0, -1]]  # one for each side
    order = np.r_[order[first], np.delete(order, [first, last]), order[last]]
    return np.sort(order[: _hold_out_size(pool)])


def _hold_out_size(pool: Split) -> int:
    return min(max(round(HELD_OUT_SHARE * len(pool)), 1), MAX_HELD_OUT)


def _labelled(split: Split) -> ndarray:
    return np.diff(split.starts) > 0
