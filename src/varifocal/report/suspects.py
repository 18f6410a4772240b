"""Labels that are likely to be wrong."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.copies.thumbnails import read_thumbnails
from varifocal.data.formats.table import escaped
from varifocal.data.leaks import find_groups
from varifocal.evaluation.matching import MATCH_IOU, largest_of_each, pairs_of
from varifocal.evaluation.scored import Scored
from varifocal.overlaps import Touching, areas, touching
from varifocal.records import CROWD, ORDINARY, Split

NEAR_IOU = 0.3  # a detection this close to a label is at worst badly placed
MAX_GROUPED = 1000  # images, those with the strongest suspects, among which near-copies are sought
COLUMNS = ("strength", "fault", "in_image", "labelled", "detected", "xmin", "ymin", "xmax", "ymax", "split", "copies")


class Suspect(NamedTuple):
    strength: float  # the detection's score, less that of the labelled class
    fault: str
    image: int
    box: ndarray
    labelled: int | None
    detected: int | None
    copies: int = 0  # of its image, with the same fault


def find_suspects(split: Split, found: Scored, thresholds: ndarray) -> list[Suspect]:
    """The strongest first."""
    pairs, same_class = pairs_of(split, found)
    is_confident = found.scores >= thresholds[found.labels] / 2
    suspects = _unlabelled(split, found, pairs, same_class, is_confident)
    suspects += _disputed(split, found, pairs, same_class, is_confident)
    return sorted(suspects, key=lambda suspect: (-suspect.strength, suspect.image))


def _unlabelled(
    split: Split, found: Scored, pairs: Touching, same_class: ndarray, is_confident: ndarray
) -> list[Suspect]:
    """Confident detections that no label explains, one for each object."""
    in_crowd = (split.kinds[pairs.second] == CROWD) & (pairs.intersections > areas(found.boxes)[pairs.first] / 2)
    on_label = pairs.ious >= np.where(same_class, NEAR_IOU, MATCH_IOU)
    is_stray = is_confident.copy()
    is_stray[pairs.first[in_crowd | on_label]] = False
    strays = found.where(is_stray)

    overlaps = touching(strays.boxes, strays.images, strays.boxes, strays.images)
    outscored = overlaps.first[(overlaps.second < overlaps.first) & (overlaps.ious > NEAR_IOU)]
    strays = strays.where(np.delete(np.arange(len(strays.scores)), outscored))
    return [Suspect(score, "no label", image, box, None, label) for image, box, score, label, _ in zip(*strays)]


def _disputed(
    split: Split, found: Scored, pairs: Touching, same_class: ndarray, is_confident: ndarray
) -> list[Suspect]:
    """Labels where the model sees another class, or nothing."""
    detections = pairs.first
    rows = pairs.second
    scores = found.scores[detections]
    # A detection that fits another label of its own class says nothing against this one.
    is_closest = pairs.ious == largest_of_each(detections, pairs.ious, len(found.scores))[detections]
    is_free = is_confident.copy()
    is_free[detections[same_class & is_closest & (pairs.ious >= MATCH_IOU)]] = False
    against = scores * (is_free[detections] & ~same_class & (pairs.ious >= MATCH_IOU))

    support = largest_of_each(rows, scores * (same_class & (pairs.ious >= NEAR_IOU)), len(split.boxes))
    opposition = largest_of_each(rows, against, len(split.boxes))
    nearest = largest_of_each(rows, pairs.ious, len(split.boxes))
    leading = np.flatnonzero((against > support[rows]) & (against == opposition[rows]))
    rivals: dict[int, int] = {}
    for pair in leading:
        rivals.setdefault(rows[pair], found.labels[detections[pair]])

    images = split.box_images()
    suspects = []
    for row in np.flatnonzero((split.kinds == ORDINARY) & ((opposition > support) | (nearest < NEAR_IOU))).tolist():
        fault = "another class" if row in rivals else "nothing seen"
        strength = opposition[row] - support[row]  # 0 where nothing is seen, which is more often the model's fault
        suspects.append(Suspect(strength, fault, images[row], split.boxes[row], split.labels[row], rivals.get(row)))
    return suspects


def without_copies(suspects: Sequence[Suspect], split: Split) -> list[Suspect]:
    """Where near-copies have the same fault with the same classes, only the image where it is strongest stays."""
    if not (suspects and split.has_pictures):
        return list(suspects)
    images = list(dict.fromkeys(suspect.image for suspect in suspects))[:MAX_GROUPED]
    involved = split.subset(images)
    groups = np.arange(len(split))
    groups[images] = np.array(images)[find_groups(involved, read_thumbnails(involved.paths))]

    def kind(suspect: Suspect) -> tuple[int, int | None, int | None]:
        return groups[suspect.image], suspect.labelled, suspect.detected

    images_by_kind = defaultdict(list)
    for suspect in suspects:
        images_by_kind[kind(suspect)].append(suspect.image)
    return [
        suspect._replace(copies=len(set(images_by_kind[kind(suspect)])) - 1)
        for suspect in suspects
        if suspect.image == images_by_kind[kind(suspect)][0]
    ]


def as_csv(suspects: Sequence[Suspect], classes: list[str], splits: Sequence[str], files: Mapping[int, str]) -> bytes:
    """`splits` and `files` give each image's split and name."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    for suspect in suspects:
        file = escaped(files[suspect.image])
        names = ["" if label is None else escaped(classes[label]) for label in (suspect.labelled, suspect.detected)]
        strength = round(float(suspect.strength), 3)
        box = suspect.box.round(1).tolist()
        writer.writerow([strength, suspect.fault, file, *names, *box, splits[suspect.image], suspect.copies])
    return text.getvalue().encode("utf-8-sig", "replace")
