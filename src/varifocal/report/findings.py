"""What the report says first. Advice is given only where the curve, the gap to train or the counts support it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from varifocal.data.leaks import RESPLIT_ADVICE, leaks_badly
from varifocal.evaluation.average_precision import ErrorKind
from varifocal.evaluation.evaluate import Evaluation
from varifocal.evaluation.leakage import describe_leaks
from varifocal.records import ORDINARY, counted

ENOUGH_OBJECTS = 30  # to judge a split, or a size of object, by
ENOUGH_CASES = 10  # to judge a class, or a kind of error, by
MIN_VALIDATIONS = 4
LAST_PART = 0.3  # of a run, over which its curve is judged
WIDE_GAP = 0.15  # of AP, from the training images to the scored ones
POOR_FIT = 0.4  # AP on the training images
SMALL_AREA = 32**2  # as COCO has it
TINY_SIDE = 16  # pixels at the model's input, which is two cells of the finest level

ERROR_NAMES = {
    "Cls": "the wrong class",
    "Loc": "badly placed boxes",
    "Both": "boxes both misplaced and of the wrong class",
    "Dupe": "repeated detections",
    "Bkg": "detections on background",
    "Miss": "missed objects",
}
WHERE_TO_LOOK = {
    "Cls": "The confusion matrix shows which classes; check their labels.",
    "Bkg": "Look among the suspect labels for objects that were never labelled.",
}


def list_findings(
    evaluation: Evaluation,
    errors: Sequence[ErrorKind],
    on_train: Evaluation | None = None,
    validations: Sequence[dict[str, Any]] = (),
) -> list[str]:
    """`errors` come largest first. `on_train` is the same model's score on training images."""
    objects = int(count_objects(evaluation).sum())
    trend = _trend(validations, objects)
    findings = list(_leaks(evaluation.figures))
    if objects < ENOUGH_OBJECTS:
        findings.append(f"These figures rest on only {counted(objects, 'object')}, too few to give advice by.")
    else:
        findings += _curve(validations, trend)
        findings += _gap(evaluation, on_train, trend)
        findings += _small_objects(evaluation)
    return [*findings, _largest_error(errors[0]), *_weakest_class(evaluation)]


def count_objects(evaluation: Evaluation) -> ndarray:
    """For each class."""
    split = evaluation.split
    return np.bincount(split.labels[split.kinds == ORDINARY], minlength=len(evaluation.classes))


def _leaks(figures: dict[str, Any]) -> Iterator[str]:
    for line in describe_leaks(figures):
        yield f"{line[0].upper()}{line[1:]}."
    if clean := figures.get("clean"):
        yield f"On the {clean['images']} clean images, AP is {_points(clean['AP'])}."
    if leaks_badly(figures.get("near_copies", 0), figures["images"]):
        yield f"{RESPLIT_ADVICE.replace('`', '')}."


def _trend(validations: Sequence[dict[str, Any]], objects: int) -> str | None:
    """Whether AP was "rising", "level" or "falling" at the end, beyond what chance gives on so many objects."""
    if len(validations) < MIN_VALIDATIONS:
        return None
    last = validations[-1]
    earlier = [each["AP"] for each in validations if each["step"] <= (1 - LAST_PART) * last["step"]]
    if not earlier:
        return None
    noise = max(0.01, 0.3 / math.sqrt(max(objects, 1)))
    if last["AP"] < max(each["AP"] for each in validations) - noise:
        return "falling"
    if last["AP"] > max(earlier) + noise:
        return "rising"
    return "level"


def _curve(validations: Sequence[dict[str, Any]], trend: str | None) -> Iterator[str]:
    if trend == "rising":
        yield "Validation AP was still rising when training ended, so a longer run should do better."
    elif trend == "level":
        yield f"Validation AP was level over the last {LAST_PART:.0%} of the run."
    elif trend == "falling":
        best = max(validations, key=lambda each: each["AP"])
        yield f"Validation AP was highest at epoch {best['epoch']:g}, and then fell. The saved model is the best one."


def _gap(evaluation: Evaluation, on_train: Evaluation | None, trend: str | None) -> Iterator[str]:
    if on_train is None or count_objects(on_train).sum() < ENOUGH_OBJECTS:
        return
    # A class that only one side has would pass for a gap.
    shared = evaluation.figures["per_class"].keys() & on_train.figures["per_class"].keys()
    if not shared:
        return
    here, train = (np.mean([each.figures["per_class"][name] for name in shared]) for each in (evaluation, on_train))
    fact = f"On {on_train.figures['images']} training images AP is {_points(train)}, against {_points(here)} here"
    if len(shared) < len(evaluation.figures["per_class"]):
        fact += ", over the classes that both have"
    if train - here >= WIDE_GAP:
        yield f"{fact}. The model has learnt those far better than new ones: more, and more varied, images should help."
    elif train < POOR_FIT and trend == "level":
        yield f"{fact}. The model does not fit even those: check the labels, or try a larger model."
    else:
        yield f"{fact}."


def _small_objects(evaluation: Evaluation) -> Iterator[str]:
    split = evaluation.split
    figures = evaluation.figures
    is_small = split.areas < SMALL_AREA
    small = np.flatnonzero(is_small & (split.kinds == ORDINARY))
    others = np.flatnonzero(~is_small & (split.kinds == ORDINARY))
    if min(len(small), len(others)) < ENOUGH_OBJECTS or figures["APs"] >= 0.6 * figures["AP"]:
        return
    finding = f"The {len(small)} small objects lag, at AP {_points(figures['APs'])}."
    if evaluation.detector:
        sizes = split.sizes[split.box_images()[small]]
        scales = [evaluation.detector.metadata.preprocessing.scale(size) for size in sizes]
        side = np.median(np.sqrt(split.areas[small]) * scales)
        if side < TINY_SIDE:
            finding += f" The model sees them about {side:.0f} px across, so a larger --size may help."
    yield finding


def _largest_error(error: ErrorKind) -> str:
    if error.lost_ap < 0.005:
        return "No single kind of error costs half a point of AP50."
    finding = f"The largest loss, {_points(error.lost_ap)} points of AP50, comes from {ERROR_NAMES[error.name]}"
    if error.number < ENOUGH_CASES:
        return f"{finding}, but from only {error.number} of them."
    return f"{finding}. {WHERE_TO_LOOK.get(error.name, '')}".strip()


def _weakest_class(evaluation: Evaluation) -> Iterator[str]:
    counts = dict(zip(evaluation.classes, count_objects(evaluation).tolist()))
    by_class = evaluation.figures["per_class"]
    judged = [name for name in by_class if counts[name] >= ENOUGH_CASES]
    if len(judged) > 1:
        name = min(judged, key=by_class.get)
        yield f"The weakest class is “{name}”, with AP {_points(by_class[name])} on {counts[name]} objects."
    if too_few := len(by_class) - len(judged):
        yield f"Classes with under {ENOUGH_CASES} objects here, too few to judge by: {too_few} of {len(by_class)}."


def _points(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
