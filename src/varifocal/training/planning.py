"""Turning a data set and the options given into a full plan and its first network."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from varifocal.data.checks import has_pictures, shared_images
from varifocal.data.holdout import fingerprints, hold_out
from varifocal.data.images import Levels, read_header, value_range
from varifocal.data.sizing import suitable_size
from varifocal.evaluation.scored import detection_limit
from varifocal.inference.card import Card, Preprocessing, Suppression
from varifocal.inference.detector import Detector
from varifocal.inference.loading import load
from varifocal.models.catalog import DEFAULT_MODEL
from varifocal.models.network import Architecture, Network
from varifocal.records import CROWD, ORDINARY, DataError, Dataset, Split
from varifocal.training.processes import Processes
from varifocal.training.run_folder import Plan, describe
from varifocal.training.settings import SWITCHES, Settings

DEFAULT_STEPS, DEFAULT_EPOCHS = 2500, (12, 150)  # about this many steps, within these bounds
MIN_CROP, CROP_SHARE = 224, 0.4  # in pixels, and of the size
LEVEL_SAMPLES = 500


def train_and_val(dataset: Dataset) -> tuple[Split, Split, bool]:
    """Two splits with no image in common, and whether the second was held out. Notes go to the data set."""
    splits = dataset.splits if dataset.has_splits else dict(zip(["train"], dataset.splits.values()))
    train, val = splits.get("train"), splits.get("val")
    if train is None or not has_pictures(train) or (train.kinds == CROWD).all():
        lack = "training split" if train is None else "labelled object" if has_pictures(train) else "training image"
        raise DataError("; ".join([f"{dataset.root}: found no {lack} to learn from", *dataset.remarks()]))
    if val is not None and (val.kinds == ORDINARY).any():
        shared = {path for (_, path), _ in shared_images({"train": train, "val": val})}
        rest = train.subset([image for image, path in enumerate(train.paths) if path not in shared])
        if len(rest.boxes):
            if shared:
                dataset.notes.append(f"{len(shared)} training images are also in val, and are not trained on")
            return rest, val, False
    reason = "there is no validation split" if val is None else "the validation split repeats train or has no object"
    if (np.diff(train.starts) > 0).sum() < 2:
        dataset.notes.append(f"{reason}, and with one labelled image none can be held out: AP is on the training data")
        return train, train, False
    train, val = hold_out(train)
    dataset.notes.append(f"{reason}, so {len(val)} of {len(train) + len(val)} images are held out by a fixed shuffle")
    return train, val, True


def make_plan(
    settings: Settings, dataset: Dataset, train: Split, held_out: Split | None, processes: Processes
) -> tuple[Plan, Network]:
    start = load(settings.init, device="cpu") if settings.init else None
    architecture = choose_architecture(settings, len(dataset.classes), start)
    family = architecture.family
    method: Any = settings.nms or family.nms[0]
    if method not in family.nms:
        raise ValueError(f"{architecture.model} cannot use the NMS {method!r}; it takes {', '.join(family.nms)}")
    pretrained = Path(settings.backbone_weights) if settings.backbone_weights else settings.pretrained
    network = Network(architecture, pretrained if start is None else False)
    if start:
        _carry_over(start, network, dataset.classes)
    architecture, size = network.architecture, settings.size or suitable_size(train, settings.detail)

    colours: Any = start.card.preprocessing if start else network.backbone
    limit = detection_limit(train)
    card = Card(
        dataset.classes,
        dataset.category_ids(),
        Preprocessing(size, colours.mean, colours.std, settings.short_side, levels=_levels(train)),
        Suppression(method, family.nms_iou, family.min_score, limit, 10 * limit, vote=family.vote),
        held_out=fingerprints(held_out) if held_out else [],
    )
    # A CPU pays for every pixel, so it learns fastest from small crops. A GPU would sit idle on them.
    crop = settings.crop or (
        min(size, max(MIN_CROP, round(CROP_SHARE * size))) if processes.device.type == "cpu" else size
    )
    each = _batch_size(crop if settings.augment else size, len(train), processes)
    batch_size = settings.batch_size or each * processes.count * settings.accumulate
    optimizer = settings.optimizer or ("adamw" if network.large else "muon")
    epochs = settings.epochs
    if not (settings.minutes or settings.epochs or settings.steps):
        epochs = int(np.clip(DEFAULT_STEPS / math.ceil(len(train) / batch_size), *DEFAULT_EPOCHS))
    settings = replace(
        settings,
        **{name: getattr(architecture, name) for name in ("model", "backbone", "width", "depth", "loss")},
        nms=method,
        size=size,
        epochs=epochs,
        batch_size=batch_size,
        crop=crop,
        optimizer=optimizer,
        lr=settings.lr or _learning_rate(optimizer, network, batch_size),
        backbone_rate=settings.backbone_rate or (0.3 if network.large else 0.04),
    )
    return Plan(settings, architecture, card, describe(dataset), bool(start or pretrained)), network


def choose_architecture(settings: Settings, classes: int, start: Detector | None) -> Architecture:
    base = start.network.architecture if start else Architecture(settings.model or DEFAULT_MODEL, classes)
    given = {k: v for k in ("model", "backbone", "width", "depth") if (v := getattr(settings, k)) is not None}
    for name, value in given.items() if start else ():
        if value != getattr(base, name):
            raise ValueError(f"{settings.init} has the {name} {getattr(base, name)}, which cannot become {value}")
    if settings.loss not in (None, base.loss):
        base = replace(base, loss=settings.loss, alpha=None, gamma=None)
    given |= {k: v for k in ("alpha", "gamma") if (v := getattr(settings, k)) is not None}
    switches = base.switches | {k: v for k in SWITCHES if (v := getattr(settings, k)) is not None}
    return replace(base, num_classes=classes, cover=settings.cover, switches=switches, **given)


@torch.no_grad()
def _carry_over(start: Detector, network: Network, classes: list[str]) -> None:
    """Copy every weight, and of the class layers the rows whose class has the same name."""
    class_layers = {id(p) for layer, _ in network.head.class_layers() for p in layer.parameters()}
    old = start.network.state_dict()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if id(tensor) not in class_layers and name in old:
            tensor.copy_(old[name])
    known = {name: label for label, name in enumerate(start.classes)}
    shared = [(label, known[name]) for label, name in enumerate(classes) if name in known]
    for (layer, others), (source, _) in zip(network.head.class_layers(), start.network.head.class_layers()):
        to, origin = ([*range(others), *(pair[side] + others for pair in shared)] for side in (0, 1))
        for new, trained in zip(layer.parameters(), source.parameters()):
            rows = trained.unflatten(0, (-1, others + len(start.classes)))
            new.unflatten(0, (-1, others + len(classes)))[:, to] = rows[:, origin].to(new.device)


def _levels(split: Split) -> Levels | None:
    """The range of values in the images of more than 8 bits, so that all are scaled alike, now and later."""
    ranges = []
    for path in split.paths[:: math.ceil(len(split) / LEVEL_SAMPLES)]:
        with suppress(DataError):  # it is reported when training meets it
            if read_header(path).deep:
                ranges.append(value_range(path))
    black, white = min((low for low, _ in ranges), default=0), max((high for _, high in ranges), default=0)
    return (black, white) if white > black else None


def _batch_size(size: int, images: int, processes: Processes) -> int:
    """For each process. On a CPU, more steps of fewer images learn faster."""
    pixels, most = (300_000, 8) if processes.device.type == "cpu" else (7_000_000, 16)
    return max(2, min(max(round(pixels / size**2), 4), most, images // processes.count))


def _learning_rate(optimizer: str, network: Network, batch_size: int) -> float:
    if optimizer == "sgd":
        return 0.01 * batch_size / 16
    return (4e-4 if network.large else 5e-3 if optimizer == "muon" else 2e-3) * math.sqrt(batch_size / 8)
