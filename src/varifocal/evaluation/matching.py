"""Which detections are right, by COCO's rule at IoU 0.5."""

import numpy as np
from numpy import ndarray

from varifocal.evaluation.scored import Scored
from varifocal.overlaps import Touching, areas, touching
from varifocal.records import CROWD, ORDINARY, Split

WRONG = -1
EXCUSED = -2  # on a crowd, or on a difficult object
MATCH_IOU = 0.5


def pairs_of(split: Split, found: Scored) -> tuple[Touching, ndarray]:
    """Each detection with each labelled box that it touches, and whether the two are of one class."""
    pairs = touching(found.boxes, found.images, split.boxes, split.box_images())
    return pairs, found.labels[pairs.first] == split.labels[pairs.second]


def match(split: Split, found: Scored, *, any_class: bool = False) -> ndarray:
    """For each detection, the row of the box that it finds, or `WRONG` or `EXCUSED`. The best score takes each box."""
    pairs, same_class = pairs_of(split, found)
    detections = pairs.first
    rows = pairs.second
    kinds = split.kinds[rows]
    share_inside = pairs.intersections / np.maximum(areas(found.boxes)[detections], 1e-12)
    overlap = np.where(kinds == CROWD, share_inside, pairs.ious)
    close = np.flatnonzero((same_class | any_class) & (overlap >= MATCH_IOU))
    # A detection prefers an ordinary box to any other, and then the one that it overlaps most.
    preference = overlap + (kinds == ORDINARY)
    close = close[np.lexsort((rows[close], -preference[close], detections[close]))]

    matches = [WRONG] * len(found.scores)
    taken = bytearray(len(split.boxes))
    for detection, row, kind in zip(detections[close].tolist(), rows[close].tolist(), kinds[close].tolist()):
        if matches[detection] == WRONG and not taken[row]:
            matches[detection] = row if kind == ORDINARY else EXCUSED
            taken[row] = kind != CROWD  # only a crowd can be found again
    return np.array(matches, np.int64)


def judge(split: Split, found: Scored) -> tuple[Scored, ndarray]:
    """The detections that are not excused, and whether each is right."""
    matches = match(split, found)
    counted = matches != EXCUSED
    return found.where(counted), matches[counted] >= 0


def largest_of_each(owners: ndarray, values: ndarray, count: int) -> ndarray:
    """For each of `count` owners, the largest of its values, or 0."""
    largest = np.zeros(count)
    np.maximum.at(largest, owners, values.astype(np.float64))
    return largest
