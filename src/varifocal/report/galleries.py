"""The report's rows of pictures, each with a note."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from varifocal.drawing import legible
from varifocal.evaluation.matching import WRONG, match
from varifocal.evaluation.scored import Scored
from varifocal.records import ORDINARY
from varifocal.report.pictures import GREEN, ORANGE, PINK, WHITE, Layer, Pictures
from varifocal.report.suspects import Suspect

if TYPE_CHECKING:
    from varifocal.report.inside import Lost, Star

MAX_WORST = 6
MAX_SUSPECTS = 18
MAX_LOST = 6


class Item(NamedTuple):
    picture: str
    note: str
    file: str = ""


def worst_images(pictures: Pictures, classes: list[str], kept: Scored) -> list[Item]:
    split = pictures.split
    matches = match(split, kept)
    is_missed = split.kinds == ORDINARY
    is_missed[matches[matches >= 0]] = False
    misses = np.bincount(split.box_images()[is_missed], minlength=len(split))
    false_alarms = np.bincount(kept.images[matches == WRONG], minlength=len(split))
    mistakes = misses + false_alarms

    items = []
    for image in np.argsort(-mistakes, kind="stable")[: min(MAX_WORST, np.count_nonzero(mistakes))].tolist():
        rows = split.rows(image)
        missed = rows.start + np.flatnonzero(is_missed[rows])
        right = kept.where((kept.images == image) & (matches >= 0))
        wrong = kept.where((kept.images == image) & (matches == WRONG))
        captions = [f"{legible(classes[label], label)} {score:.2f}" for label, score in zip(wrong.labels, wrong.scores)]
        layers = [
            Layer(split.boxes[rows], WHITE),
            Layer(right.boxes, GREEN),
            Layer(split.boxes[missed], PINK, [legible(classes[label], label) for label in split.labels[missed]]),
            Layer(wrong.boxes, ORANGE, captions),
        ]
        note = f"{misses[image]} missed, {false_alarms[image]} wrong"
        items.append(Item(pictures.whole(image, layers), note, os.path.basename(split.paths[image])))
    return items


def suspect_labels(
    pictures: Pictures, classes: list[str], suspects: Sequence[Suspect], split_names: Sequence[str]
) -> list[Item]:
    split = pictures.split
    items = []
    for suspect in suspects[:MAX_SUSPECTS]:
        label = "No label" if suspect.labelled is None else f"Labelled {classes[suspect.labelled]}"
        seen = "nothing" if suspect.detected is None else classes[suspect.detected]
        note = f"{label}; the model sees {seen}"
        if suspect.copies:
            note += f", in {suspect.copies + 1} near-copies"
        layers = [Layer(suspect.box, ORANGE), Layer(split.boxes[split.rows(suspect.image)], WHITE)]
        file = f"{split_names[suspect.image]}: {os.path.basename(split.paths[suspect.image])}"
        items.append(Item(pictures.close_up(suspect.image, layers), note, file))
    return items


def dropped_boxes(pictures: Pictures, lost: Sequence["Lost"]) -> list[Item]:
    items = []
    for each in lost[:MAX_LOST]:
        layers = [Layer(each.truth, WHITE), Layer(each.dropped, GREEN), Layer(each.kept, ORANGE)]
        note = f"Kept IoU {each.kept_iou:.2f}, dropped {each.dropped_iou:.2f}"
        items.append(Item(pictures.close_up(each.image, layers), note))
    return items


def star_picture(pictures: Pictures, star: "Star") -> str:
    return pictures.close_up(star.image, [Layer(star.first, ORANGE), Layer(star.refined, GREEN)], star.points)
