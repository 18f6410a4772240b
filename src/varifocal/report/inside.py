"""What only a look inside the model shows: its boxes before NMS, its loss, and its stars."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from varifocal.assign import Truth
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.evaluate import Evaluation, with_limit
from varifocal.evaluation.matching import MATCH_IOU
from varifocal.evaluation.scored import Scored, detection_limit
from varifocal.inference.pipeline import Found
from varifocal.inference.preprocessing import prepare
from varifocal.inference.torch_runner import TorchRunner, per_image, suppress, torch_runner_of
from varifocal.losses import sigmoid_cross_entropy
from varifocal.models.contract import Diagnostics, StarExample, evaluating
from varifocal.models.heads.class_losses import label_layout
from varifocal.overlaps import ious
from varifocal.records import CROWD

SECONDS = 3
MOST_IMAGES = 500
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
    oracle_ap: float = 0.0  # with each candidate's true IoU as its score
    lost: list[Lost] = field(default_factory=list)
    loss_name: str = ""
    easy_shares: dict[str, float] = field(default_factory=dict)  # of the locations, of BCE, and of the loss used
    star: Star | None = None


@torch.no_grad()
def look_inside(evaluation: Evaluation, seconds: float | None = SECONDS) -> Inside | None:
    """On as many labelled images as fit in `seconds`, or on all. None unless the detector is a PyTorch one."""
    if not evaluation.detector or not isinstance(evaluation.detector.runner, TorchRunner):
        return None
    inspection = _Inspection(evaluation)
    labelled = np.flatnonzero(np.diff(evaluation.split.starts))
    first, *others = np.random.default_rng(0).permutation(labelled).tolist()
    inspection.add(first)
    began = time.monotonic()  # only now, as the first image may have to wait for kernels to compile
    for image in others:
        if seconds is not None and (time.monotonic() - began > seconds or len(inspection.images) == MOST_IMAGES):
            break
        inspection.add(image)
    return inspection.summary()


class _Inspection:
    def __init__(self, evaluation: Evaluation) -> None:
        assert evaluation.detector
        self.split = evaluation.split
        self.classes = evaluation.classes
        self.runner = torch_runner_of(evaluation.detector)
        self.metadata = with_limit(evaluation.detector, detection_limit(self.split)).metadata
        model_labels = {name: label for label, name in enumerate(self.metadata.classes)}
        self.to_model_labels = np.array([model_labels.get(name, -1) for name in self.classes])
        self.to_data_labels = np.array([self.classes.index(name) for name in self.metadata.classes])

        self.result = Inside()
        self.images: list[int] = []
        self.actual: list[Scored] = []
        self.oracle: list[Scored] = []
        self.totals: Counter[str] = Counter()
        self.easy_totals: Counter[str] = Counter()

    def add(self, image: int) -> None:
        rows = self.split.rows(image)
        labels = self.to_model_labels[self.split.labels[rows]]
        known = (self.split.kinds[rows] != CROWD) & (labels >= 0)
        true_boxes = self.split.boxes[rows][known]
        labels = labels[known]

        settings = self.metadata.postprocess
        prepared = prepare(self.split.paths[image], self.metadata.preprocessing)
        scale = np.tile(np.divide(prepared.original, prepared.resized), 2)
        images = self.runner.images([prepared], self.metadata)
        predictions = self.runner.detect(images, settings.min_score, settings.per_level)
        (candidates,) = per_image(predictions, [prepared], settings, settings.min_score)
        proposed = candidates.boxes * scale
        overlaps = ious(proposed, true_boxes) * (candidates.labels[:, None] == labels)

        kept, found = suppress(candidates, settings)
        self.actual.append(self._scored(found, scale))
        ranked_by_iou = candidates._replace(scores=overlaps.max(1, initial=0).astype(np.float32), ious=None)
        _, found = suppress(ranked_by_iou, replace(settings, vote=False))  # votes would blur the best box
        self.oracle.append(self._scored(found, scale))
        if settings.method != "none":
            self.result.lost += _lost(image, true_boxes, proposed, overlaps, kept, settings.iou)
        self.result.objects += len(true_boxes)
        self.images.append(image)

        if len(true_boxes):
            targets = Truth.of([torch.from_numpy(true_boxes / scale)], [torch.from_numpy(labels)])
            with evaluating(self.runner.network):
                diagnostics = self.runner.network.diagnose(images, targets.to(self.runner.device))
            if diagnostics is not None:
                self._add_losses(diagnostics)
                if diagnostics.star and self.result.star is None:
                    self.result.star = _star(diagnostics.star, image, scale)

    def _scored(self, found: Found, scale: ndarray) -> Scored:
        boxes, scores, labels = found
        images = np.full(len(scores), len(self.images))
        return Scored(images, boxes * scale, scores, self.to_data_labels[labels], np.full_like(scores, np.nan))

    def _add_losses(self, diagnostics: Diagnostics) -> None:
        logits = diagnostics.logits
        is_background = diagnostics.labels == logits.shape[2]
        is_easy = is_background & (logits.amax(2).sigmoid() < EASY)
        per_location = {
            "locations": torch.ones_like(is_easy),
            "cross_entropy": sigmoid_cross_entropy(logits, diagnostics.labels, **label_layout(logits)).sum(2),
            "used": diagnostics.class_losses,
        }
        self.totals.update({name: values.sum().item() for name, values in per_location.items()})
        self.easy_totals.update({name: values[is_easy].sum().item() for name, values in per_location.items()})
        self.result.loss_name = diagnostics.loss_name

    def summary(self) -> Inside:
        return replace(
            self.result,
            images=len(self.images),
            ap=self._average_precision(self.actual),
            oracle_ap=self._average_precision(self.oracle),
            lost=sorted(self.result.lost, key=lambda lost: lost.kept_iou - lost.dropped_iou),
            easy_shares={name: self.easy_totals[name] / (total or 1) for name, total in self.totals.items()},
        )

    def _average_precision(self, per_image: list[Scored]) -> float:
        found = Scored(*map(np.concatenate, zip(*per_image)))
        coco = run_coco(self.split.subset(self.images), len(self.classes), found)
        return coco_figures(coco, self.classes)["AP"] or 0.0


def _lost(
    image: int, true_boxes: ndarray, proposed: ndarray, overlaps: ndarray, kept: ndarray, nms_iou: float
) -> list[Lost]:
    if not len(kept):
        return []
    lost = []
    for true_box, true_ious in zip(true_boxes, overlaps.T):
        best = true_ious.argmax()
        winner = kept[true_ious[kept].argmax()]
        is_better = true_ious[best] >= max(true_ious[winner] + CLEARLY_BETTER, MATCH_IOU)
        if is_better and ious(proposed[[best]], proposed[[winner]]).item() > nms_iou:
            lost.append(Lost(image, true_box, proposed[winner], proposed[best], true_ious[winner], true_ious[best]))
    return lost


def _star(example: StarExample, image: int, scale: ndarray) -> Star:
    x, y = example.point.numpy(force=True) * scale[:2]
    first = example.first.numpy(force=True) * scale
    left, top, right, bottom = first
    points = np.array([(across, down) for down in (top, y, bottom) for across in (left, x, right)])
    return Star(image, first, example.refined.numpy(force=True) * scale, points)
