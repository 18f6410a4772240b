"""Labels that are likely to be wrong."""

import csv
import io
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.formats.table import escaped
from varifocal.evaluation.matching import MATCH_IOU
from varifocal.evaluation.scored import Scored
from varifocal.overlaps import areas, intersections, ious
from varifocal.records import CROWD, ORDINARY, Split

NEAR_IOU = 0.3  # a detection this close to a label is at worst badly placed


class Suspect(NamedTuple):
    strength: float
    fault: str
    image: int
    box: ndarray
    labelled: int | None
    detected: int | None


def find_suspects(split: Split, found: Scored, thresholds: ndarray) -> list[Suspect]:
    """The strongest first. Strength is the detection's score, less that of the labelled class."""
    suspects = []
    confident = found.scores >= thresholds[found.labels] / 2
    for image in range(len(split)):
        rows, own = split.rows(image), found.rows(image)
        truth, labels, kinds = split.boxes[rows], split.labels[rows], split.kinds[rows]
        boxes, scores, detected = found.boxes[own], found.scores[own], found.labels[own]
        iou, same = ious(boxes, truth), detected[:, None] == labels

        in_crowd = (intersections(boxes, truth[kinds == CROWD]) > areas(boxes)[:, None] / 2).any(1)
        strays = np.flatnonzero(confident[own] & ~in_crowd & ~(iou >= np.where(same, NEAR_IOU, MATCH_IOU)).any(1))
        repeats = np.tril(ious(boxes[strays], boxes[strays]) > NEAR_IOU, -1).any(1)
        suspects += [Suspect(scores[i], "no label", image, boxes[i], None, detected[i]) for i in strays[~repeats]]

        support = (scores[:, None] * (same & (iou >= NEAR_IOU))).max(0, initial=0)
        # A detection that fits another label of its own class says nothing against this one.
        free = confident[own] & ~(same & (iou >= MATCH_IOU) & (iou == iou.max(1, initial=0)[:, None])).any(1)
        against = (scores * free)[:, None] * (~same & (iou >= MATCH_IOU))
        for row in np.flatnonzero(kinds == ORDINARY):
            if (margin := against[:, row].max(initial=0) - support[row]) > 0:
                rival = detected[against[:, row].argmax()]
                suspects.append(Suspect(margin, "another class", image, truth[row], labels[row], rival))
            elif not (iou[:, row] >= NEAR_IOU).any():  # more often the model's fault, so it ranks last
                suspects.append(Suspect(0.0, "nothing seen", image, truth[row], labels[row], None))
    return sorted(suspects, key=lambda suspect: -suspect.strength)


def as_csv(suspects: list[Suspect], split: Split, classes: list[str]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["strength", "fault", "in_image", "labelled", "detected", "xmin", "ymin", "xmax", "ymax"])
    for strength, fault, image, box, *labels in suspects:
        names = ("" if label is None else escaped(classes[label]) for label in labels)
        writer.writerow([round(float(strength), 3), fault, escaped(split.paths[image]), *names, *box.round(1).tolist()])
    return text.getvalue().encode("utf-8-sig", "replace")
