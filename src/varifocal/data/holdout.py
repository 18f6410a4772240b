"""Choosing the images to train on and to validate on, so that near-copies stay on one side."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import has_pictures, read_thumbnails
from varifocal.data.leaks import BAD_LEAK, RESPLIT_ADVICE, concatenate, describe_leak, find_groups
from varifocal.data.memory import ImageMemory
from varifocal.records import CROWD, ORDINARY, SPLITS, DataError, Dataset, Split

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 1000
NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class TrainingSplits:
    train: Split
    val: Split
    memory: ImageMemory | None  # `None` only in a run that version 1 began
    groups: ndarray | None = None  # of near-copies, for train's images and then val's; `None` in a resumed run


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
        return TrainingSplits(pool, pool, ImageMemory.of(pool, thumbnails, NONE, NONE))

    groups = find_groups(pool, thumbnails)
    held = _hold_out(pool, groups)
    rest = np.delete(np.arange(len(pool)), held)
    note = f"{reason}, so {len(held)} of {len(pool)} images are held out by a fixed shuffle"
    if leaked := np.isin(groups[held], groups[rest]).sum():
        note += f"; one group of near-copies is too large to keep whole, and {describe_leak('val', leaked, len(held))}"
    elif copies := (np.bincount(groups)[groups] > 1).sum():
        note += f"; {copies} images have near-copies, and each group of them is on one side"
    dataset.notes.append(note)
    memory = ImageMemory.of(pool, thumbnails, held, NONE)
    return TrainingSplits(pool.subset(rest), pool.subset(held), memory, groups[np.concatenate([rest, held])])


def resume_splits(dataset: Dataset, memory: ImageMemory | None) -> TrainingSplits:
    """The splits that a run began with, given that its data has not changed. No image is decoded."""
    pool = _training_pool(dataset)
    val, repeated = _own_validation(dataset, pool)
    if val is not None:
        return TrainingSplits(_without(pool, repeated), val, memory)
    if _labelled(pool).sum() < 2:
        return TrainingSplits(pool, pool, memory)
    held = np.array(memory.held_out) if memory else _version_1_hold_out(pool)
    return TrainingSplits(_without(pool, held), pool.subset(held), memory)


def split_by_groups(dataset: Dataset, shares: Sequence[float]) -> Dataset:
    """All the images, split afresh into train, val and test in about these proportions, by whole groups."""
    if len(shares) not in (2, 3) or not all(0 <= share < np.inf for share in shares) or shares[0] == 0:
        raise ValueError(f"give the shares of train, val and test, such as 70,20,10, not {list(shares)}")
    if not dataset.splits or not all(has_pictures(split) for split in dataset.splits.values()):
        raise DataError(f"{dataset.root}: the images are needed to find near-copies, but none can be read")
    whole = concatenate(list(dataset.splits.values()))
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
    elif not has_pictures(pool):
        lack = "training image"
    elif (pool.kinds == CROWD).all():
        lack = "labelled object"
    else:
        return pool
    raise DataError("; ".join([f"{dataset.root}: found no {lack} to learn from", *dataset.remarks()]))


def _own_validation(dataset: Dataset, pool: Split) -> tuple[Split | None, ndarray]:
    """The data's validation split if it can serve, and the training images whose files it repeats."""
    val = dataset.splits.get("val")
    if not dataset.has_splits or val is None or not (val.kinds == ORDINARY).any():
        return None, NONE
    val_by_length = defaultdict(list)
    for path in val.paths if has_pictures(val) else ():
        val_by_length[os.path.getsize(path)].append(path)
    lengths = [os.path.getsize(path) for path in pool.paths]
    # Only files of equal length are read.
    val_digests = {_digest(path) for length in set(lengths) for path in val_by_length.get(length, ())}
    is_repeated = [
        length in val_by_length and _digest(path) in val_digests for path, length in zip(pool.paths, lengths)
    ]
    repeated = np.flatnonzero(is_repeated)
    if not np.delete(_labelled(pool), repeated).any():
        return None, NONE
    return val, repeated


def _with_own_validation(dataset: Dataset, pool: Split, val: Split, repeated: ndarray) -> TrainingSplits:
    if len(repeated):
        dataset.notes.append(f"{len(repeated)} training images are also in val, and are not trained on")
    train = _without(pool, repeated)
    thumbnails = read_thumbnails(pool.paths + val.paths)
    memory = ImageMemory.of(pool, thumbnails[: len(pool)], NONE, repeated)
    groups = find_groups(concatenate([train, val]), np.delete(thumbnails, repeated, axis=0))
    leaked = int((groups[len(train) :] < len(train)).sum())
    dataset.notes.append(describe_leak("val", leaked, len(val)))
    if leaked >= BAD_LEAK * len(val):
        dataset.notes.append(RESPLIT_ADVICE)
    return TrainingSplits(train, val, memory, groups)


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
    """About `wanted` images, in whole groups, with labelled images both among them and among the rest; or none.

    Groups are taken in the order of their fingerprints, which is the same for every seed and order of the files.
    """
    marks = fingerprints(split)
    members = defaultdict(list)
    for image in np.argsort(marks, kind="stable").tolist():
        members[groups[image]].append(image)
    # A large group tends to have a small least fingerprint. Read backwards, that favours none.
    shuffled = sorted(members.values(), key=lambda images: marks[images[0]][::-1])
    is_labelled = _labelled(split)
    labelled = [images for images in shuffled if is_labelled[images].any()]
    if len(labelled) < 2:
        return NONE

    kept_for_training = max(reversed(labelled), key=len)
    labelled.remove(kept_for_training)
    fitting = [images for images in labelled if len(images) <= wanted]
    first = fitting[0] if fitting else min(labelled, key=len)
    taken = list(first)
    for images in shuffled:
        comes_closer = len(taken) + len(images) / 2 < wanted
        if comes_closer and images is not first and images is not kept_for_training:
            taken += images
    return np.sort(taken)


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


def _without(split: Split, images: ndarray) -> Split:
    return split.subset(np.delete(np.arange(len(split)), images))


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def hold_out(split: Split) -> tuple[Split, Split]:
    """The rest, and a fifth, image by image."""
    held = _version_1_hold_out(split)
    return _without(split, held), split.subset(held)
