"""Validation AP against minutes of training, beside torchvision's detectors, one after another.

Each peer starts from an ImageNet backbone and trains in one plain loop: AdamW, a cosine schedule, flips and scale
jitter. It has our image size, precision and loader, at whole images, and its validations are off the clock. Each of our
points is a whole run of that length with default settings, validations on the clock.

python benchmarks/race.py DATA [--minutes 5] [--ours 0.25 0.5 1] [--plot race.png]
"""

import argparse
import itertools
import json
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from matplotlib.figure import Figure
from timing import describe, heading, row
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import varifocal
from varifocal.detections import Detections
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.scored import Scored
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig
from varifocal.inference.preprocessing import prepare, to_batch
from varifocal.training.batches import Batches
from varifocal.training.settings import Settings

BATCH, RATE, MARKS = 4, 4e-4, (0.2, 0.4, 0.6, 0.8, 1)


def with_weights(body, name):
    """timm's weights, which come in the same order under other names."""
    trained = timm.create_model(name, pretrained=True).state_dict()
    trained = (value for key, value in trained.items() if "num_batches" not in key)
    for own, value in zip((value for key, value in body.state_dict().items() if "num_batches" not in key), trained):
        assert own.shape == value.shape
        own.copy_(value)
    for module in body.modules():
        if hasattr(module, "eps"):
            module.eps = 1e-5


def one_stage(kind, classes):
    pyramid = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **pyramid)
    with_weights(backbone.body, "resnet18.a1_in1k")
    return kind(backbone, classes + 1, score_thresh=0.05)


def two_stage(classes):
    # The settings of torchvision's own small-image model, which is its fastest.
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=classes + 1)
    with_weights(model.backbone.body, "mobilenetv3_large_100.ra_in1k")
    return model


PEERS = {
    "FCOS, ResNet-18": lambda classes: one_stage(detection.FCOS, classes),
    "RetinaNet, ResNet-18": lambda classes: one_stage(detection.RetinaNet, classes),
    "Faster R-CNN, MobileNetV3": two_stage,
}


@torch.no_grad()
def peer_ap(model, dataset, preprocessing):
    split, found = dataset.splits["val"], []
    for path in split.paths:
        image = prepare(path, preprocessing)
        (out,) = model(
            [torch.from_numpy(to_batch([image.pixels], preprocessing))[0, :, : image.resized[1], : image.resized[0]]]
        )
        boxes = out["boxes"].numpy() * np.tile(np.divide(image.original, image.resized), 2)
        scores, labels = out["scores"].numpy(), (out["labels"].numpy() - 1).clip(0)
        found.append(Detections(boxes, scores, labels, [], scores, image.original))
    return 100 * coco_figures(run_coco(split, len(dataset.classes), Scored.of(found)), dataset.classes)["AP"]


def train_peer(model, dataset, preprocessing, precision, minutes):
    model.transform.resize = lambda image, target: (image, target)  # the batches are resized and normalised already
    model.transform.normalize = lambda image: image
    model.to(memory_format=torch.channels_last)
    split, whole = dataset.splits["train"], preprocessing.long_side
    metadata = ModelMetadata(dataset.classes, dataset.category_ids(), preprocessing, PostprocessConfig("none", 0, 0))
    batches = Batches(split, metadata, Settings(batch_size=BATCH, crop=whole, flip=True))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.05, fused=True)
    spent, steps = 0, itertools.count()
    for mark in MARKS:
        model.train()
        while spent < mark * minutes:
            start, step = time.perf_counter(), next(steps)
            batch = batches.get(step, range(BATCH))
            images = batch.images(torch.device("cpu"))
            truth = batch.truth
            owned = [truth.images == image for image in range(BATCH)]
            targets = [{"boxes": truth.boxes[own], "labels": truth.labels[own] + 1} for own in owned]
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                loss = sum(model(list(images), targets).values())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.param_groups[0]["lr"] = (
                RATE * min(1, (step + 1) / 30) * math.cos(math.pi / 2 * spent / minutes) ** 2
            )
            optimizer.step()
            spent += (time.perf_counter() - start) / 60
        yield mark * minutes, peer_ap(model.eval(), dataset, preprocessing)


def plot(curves, path):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points), "o-", label=name)
    axes.set(xlabel="minutes of training", ylabel="validation AP", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--ours", type=float, nargs="+", default=[0.25, 0.5, 1])
    parser.add_argument("--plot", default="race.png")
    options = parser.parse_args()
    describe("cpu")
    heading("Validation AP against minutes", "Model", "Minutes: AP")
    dataset, curves = varifocal.load_dataset(options.data, with_test=False), {"varifocal": []}
    for minutes in options.ours:
        with tempfile.TemporaryDirectory() as run:
            detector = varifocal.train(options.data, out=run, minutes=minutes, report=False, device="cpu")
            precision = json.loads(Path(run, "settings.json").read_text())["settings"]["precision"]
        curves["varifocal"].append((minutes, 100 * varifocal.evaluate(detector, options.data)["AP"]))
    for name in "varifocal", *PEERS:
        if name in PEERS:
            torch.manual_seed(0)
            model = PEERS[name](len(dataset.classes))
            curves[name] = list(train_peer(model, dataset, detector.metadata.preprocessing, precision, options.minutes))
        row(name, ", ".join(f"{minutes:g}: {ap:.1f}" for minutes, ap in curves[name]))
    plot(curves, options.plot)
