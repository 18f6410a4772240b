"""Labels that are likely to be wrong."""

import csv
import io
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.data.formats.table import escaped
from varifocal.evaluation.matching import MATCH_IOU, pairs_of
from varifocal.evaluation.scored import Scored
from varifocal.overlaps import areas, touching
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
    (guesses, rows, shared, iou), same = pairs_of(split, found)
    scores, confident = found.scores, found.scores >= thresholds[found.labels] / 2

    def most(owners: ndarray, values: ndarray, count: int) -> ndarray:
        np.maximum.at(result := np.zeros(count), owners, values.astype(np.float64))
        return result

    in_crowd = (split.kinds[rows] == CROWD) & (shared > areas(found.boxes)[guesses] / 2)
    explained = most(guesses, in_crowd | (iou >= np.where(same, NEAR_IOU, MATCH_IOU)), len(scores)) > 0
    strays = found.where(confident & ~explained)
    later, earlier, _, alike = touching(strays.boxes, strays.images, strays.boxes, strays.images)
    strays = strays.where(most(later, (earlier < later) & (alike > NEAR_IOU), len(strays.scores)) == 0)
    suspects = [Suspect(score, "no label", image, box, None, label) for image, box, score, label, _ in zip(*strays)]

    # A detection that fits another label of its own class says nothing against this one.
    fits = same & (iou >= MATCH_IOU) & (iou == most(guesses, iou, len(scores))[guesses])
    free = confident & (most(guesses, fits, len(scores)) == 0)
    against = (scores * free)[guesses] * (~same & (iou >= MATCH_IOU))
    support, strongest, nearest = (
        most(rows, values, len(split.boxes)) for values in (scores[guesses] * (same & (iou >= NEAR_IOU)), against, iou)
    )
    leading = np.flatnonzero((against > support[rows]) & (against == strongest[rows]))[::-1]
    rivals, images = dict(zip(rows[leading].tolist(), found.labels[guesses[leading]])), split.box_images()
    for row in np.flatnonzero((split.kinds == ORDINARY) & ((strongest > support) | (nearest < NEAR_IOU))).tolist():
        # That nothing is seen is more often the model's fault, so it has no strength.
        strength, fault = strongest[row] - support[row], "another class" if row in rivals else "nothing seen"
        suspects.append(Suspect(strength, fault, images[row], split.boxes[row], split.labels[row], rivals.get(row)))
    return sorted(suspects, key=lambda suspect: (-suspect.strength, suspect.image))


def as_csv(suspects: list[Suspect], split: Split, classes: list[str]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["strength", "fault", "in_image", "labelled", "detected", "xmin", "ymin", "xmax", "ymax"])
    for strength, fault, image, box, *labels in suspects:
        names = ("" if label is None else escaped(classes[label]) for label in labels)
        writer.writerow([round(float(strength), 3), fault, escaped(split.paths[image]), *names, *box.round(1).tolist()])
    return text.getvalue().encode("utf-8-sig", "replace")
