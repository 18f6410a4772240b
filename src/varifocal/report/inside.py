"""What only a look inside the model shows: its boxes before NMS, its loss, and its stars."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from varifocal import boxes
from varifocal.assign import Truth
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.evaluate import Evaluation, with_limit
from varifocal.evaluation.matching import MATCH_IOU
from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.inference.preprocessing import prepare
from varifocal.inference.torch_runner import TorchRunner, per_image, suppress
from varifocal.losses import sigmoid_cross_entropy
from varifocal.models.heads.dense import at
from varifocal.models.heads.objective import Positives
from varifocal.overlaps import ious
from varifocal.records import CROWD

SECONDS, MOST_IMAGES = 3, 500
EASY = 0.1  # background that scores under this is easy
CLEARLY_BETTER = 0.1  # of IoU


class Lost(NamedTuple):
    """An object for which NMS kept a worse box than it dropped."""

    image: int
    truth: ndarray
    kept: ndarray
    dropped: ndarray
    kept_iou: float
    dropped_iou: float


class Star(NamedTuple):
    image: int
    first: ndarray
    refined: ndarray
    points: ndarray  # [9, 2]


@dataclass
class Inside:
    images: int = 0
    objects: int = 0
    ap: float = 0.0
    oracle_ap: float = 0.0
    lost: list[Lost] = field(default_factory=list)
    loss_name: str = ""
    easy_shares: dict[str, float] = field(default_factory=dict)  # of the locations, of BCE, and of the loss used
    star: Star | None = None


@torch.no_grad()
def look_inside(evaluation: Evaluation) -> Inside:
    detector = evaluation.detector
    assert detector and isinstance(detector.runner, TorchRunner)
    runner = detector.runner
    split, classes, head = evaluation.split, evaluation.classes, runner.fast.head
    card = with_limit(detector, detection_limit(split)).card
    known = {name: label for label, name in enumerate(card.classes)}
    to_model, to_data = (
        np.array([known.get(name, -1) for name in classes]),
        np.array([*map(classes.index, card.classes)]),
    )
    result, deadline = Inside(loss_name=str(runner.network.architecture.loss)), time.monotonic() + SECONDS
    sums: Counter[tuple[str, bool]] = Counter()
    seen: list[int] = []
    actual: list[Scored] = []
    perfect: list[Scored] = []
    labelled = np.flatnonzero(np.diff(split.starts))
    for image in np.random.default_rng(0).permutation(labelled)[:MOST_IMAGES].tolist():
        prepared, rows = prepare(split.paths[image], card.preprocessing), split.rows(image)
        scale = np.tile(np.divide(prepared.original, prepared.resized), 2)
        wanted = (split.kinds[rows] != CROWD) & (to_model[split.labels[rows]] >= 0)
        truth, labels = split.boxes[rows][wanted], to_model[split.labels[rows][wanted]]
        raw, settings = runner.raw([prepared], card), card.suppression
        (candidates,) = per_image(head.decode(raw, settings.min_score, settings.per_level), [prepared], settings)
        proposed = candidates.boxes.numpy() * scale
        overlap = ious(proposed, truth) * (candidates.labels.numpy()[:, None] == labels)
        oracle = candidates._replace(scores=torch.from_numpy(overlap.max(1, initial=0)).float(), ious=None)
        unvoted = replace(settings, vote=False)  # votes would blur the best box, which the oracle has picked
        for ranked, rule, collected in (oracle, unvoted, perfect), (candidates, settings, actual):
            kept, (placed, scores, guesses) = suppress(ranked, rule)
            own = np.full(len(kept), len(seen)), placed * scale, scores, to_data[guesses]
            collected.append(Scored(*own, scores * np.nan))
        result.lost += _lost(image, truth, proposed, overlap, kept, settings.iou)
        result.objects += len(truth)
        if len(truth) and hasattr(head, "match"):
            targets = Truth.of([torch.from_numpy(truth / scale)], [torch.from_numpy(labels)]).to(runner.device)
            positives = _add_losses(head, raw, targets, sums)
            if result.star is None and getattr(head, "star", False) and len(positives.places):
                result.star = _star(head, raw, positives, image, scale)
        seen.append(image)
        if time.monotonic() > deadline:
            break
    sample, result.images = split.subset(seen), len(seen)
    result.ap, result.oracle_ap = (
        coco_figures(run_coco(sample, len(classes), Scored(*map(np.concatenate, zip(*parts)))), classes)["AP"] or 0.0
        for parts in (actual, perfect)
    )
    result.lost.sort(key=lambda each: each.kept_iou - each.dropped_iou)
    result.easy_shares = {name: sums[name, True] / (sums[name, False] or 1) for name, _ in sums}
    return result


def _lost(image: int, truth: ndarray, proposed: ndarray, overlap: ndarray, kept: ndarray, nms_iou: float) -> list[Lost]:
    lost = []
    for box, column in zip(truth, overlap.T) if len(kept) else ():
        best, winner = column.argmax(), kept[column[kept].argmax()]
        better = column[best] >= max(column[winner] + CLEARLY_BETTER, MATCH_IOU)
        if better and ious(proposed[[best]], proposed[[winner]]).item() > nms_iou:
            lost.append(Lost(image, box, proposed[winner], proposed[best], column[winner], column[best]))
    return lost


def _add_losses(head: Any, raw: Any, truth: Truth, sums: Counter[tuple[str, bool]]) -> Positives:
    """Add to `sums`, by name and by whether only easy background counts."""
    logits, matched = getattr(raw, "objectness", raw.logits), head.match(raw, truth)
    classes = logits.shape[2]
    positives = Positives.of(matched, truth._replace(labels=truth.labels.clamp(max=classes - 1)), classes)
    quality = boxes.iou(head.boxes(raw, positives.places), positives.boxes).nan_to_num(0).clamp(0, 1)
    easy = (positives.labels == classes) & (logits.amax(2).sigmoid() < EASY)
    per_location = {
        "locations": torch.ones_like(easy),
        "cross_entropy": sigmoid_cross_entropy(logits, positives.labels).sum(2),
        "used": head.class_loss.elementwise(logits, positives, quality, "none").sum(2),
    }
    for name, values in per_location.items():
        sums.update({(name, False): values.sum().item(), (name, True): values[easy].sum().item()})
    return positives


def _star(head: Any, raw: Any, positives: Positives, image: int, scale: ndarray) -> Star:
    place = positives.places[at(raw.logits, positives.places).amax(1).argmax()][None]
    point = raw.grid.points()[place]
    first, refined = (
        b[0].cpu().numpy() * scale for b in (boxes.around(point, at(raw.distances, place)), head.boxes(raw, place))
    )
    x, y = point[0].cpu().numpy() * scale[:2]
    points = np.array([(across, down) for down in (first[1], y, first[3]) for across in (first[0], x, first[2])])
    return Star(image, first, refined, points)
