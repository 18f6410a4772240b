"""Draws the pictures in these pages, from the library's own functions and a finished demo.

varifocal demo --out demo && python docs/figures.py demo

The picture of the report needs Chromium.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image

import varifocal
from varifocal import losses
from varifocal.assign import Truth
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.inference.preprocessing import prepare
from varifocal.report.inside import look_inside

HERE = Path(__file__).parent
GAMMAS = 0, 0.5, 1, 2, 5
CHANCES = torch.linspace(0.01, 0.99, 197)


def panels():
    return plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")[1]


def save(name):
    plt.savefig(HERE / name, dpi=100)


def imbalance(detector, split):
    """Where a trained model's locations lie, and where each loss comes from."""
    logits = []
    labels = []
    classes = len(detector.classes)
    for image, path in enumerate(split.paths):
        images = detector.runner.images([prepare(path, detector.metadata.preprocessing)], detector.metadata)
        rows = split.rows(image)
        truth = Truth.of([torch.from_numpy(split.boxes[rows])], [torch.from_numpy(split.labels[rows])])
        with torch.no_grad():
            diagnostics = detector.network.diagnose(images, truth)
        logits.append(diagnostics.logits[0])
        labels.append(diagnostics.labels[0])
    logits = torch.cat(logits)
    labels = torch.cat(labels)
    scores = logits.amax(1).sigmoid()
    background = labels == classes
    counts, shares = panels()
    for name, own in ("background", background), ("on an object", ~background):
        counts.hist(scores[own], np.linspace(0, 1, 41), log=True, alpha=0.7, label=f"{name}: {own.sum():,}")
    counts.set(xlabel="best score at a location", ylabel="locations")
    order = scores[background].argsort()
    for gamma in 0, 1, 2:
        loss = losses.sigmoid_focal_loss(logits, labels, alpha=-1, gamma=gamma).sum(1)
        shares.plot(scores[background][order], 100 * loss[background][order].cumsum(0) / loss.sum(), label=gamma)
    shares.set(xlabel="background up to this score", ylabel="% of the whole loss", xlim=(0, 1))
    counts.legend()
    shares.legend(title="gamma")
    save("imbalance.png")


def focal_curves():
    values, slopes = panels()
    for gamma in GAMMAS:
        logits = CHANCES.logit().requires_grad_()
        loss = losses.sigmoid_focal_loss(logits, torch.ones_like(logits), alpha=-1, gamma=gamma)
        loss.sum().backward()
        values.plot(CHANCES, loss.detach(), label=f"{gamma}" if gamma else "0: cross entropy")
        slopes.plot(CHANCES, logits.grad.abs())
    values.set(xlabel="chance given to the right answer", ylabel="loss")
    slopes.set(xlabel="chance given to the right answer", ylabel="size of the gradient on the logit")
    values.legend(title="gamma")
    save("focal.png")


def asymmetry():
    negatives, positives = panels()
    logits = CHANCES.logit()
    zeros = torch.zeros_like(CHANCES)
    negatives.plot(CHANCES, losses.sigmoid_cross_entropy(logits, zeros), "k--", label="cross entropy")
    negatives.plot(CHANCES, losses.varifocal_loss(logits, zeros), "C3", label="Varifocal")
    negatives.set(title="Background is damped", xlabel="score", ylabel="loss", ylim=(0, 2))
    for iou in 0.3, 0.6, 0.9:
        loss = losses.varifocal_loss(logits, zeros + iou)
        (line,) = positives.plot(CHANCES, loss, label=f"IoU {iou}")
        positives.plot(CHANCES[loss.argmin()], loss.min(), "o", color=line.get_color())
    positives.set(title="An object's score is drawn to its IoU", xlabel="score", ylim=(0, 2))
    negatives.legend()
    positives.legend()
    save("varifocal.png")


def star_and_refinement(evaluation):
    star = look_inside(evaluation).star
    middle = star.points[4]
    reach = 1.1 * (star.first[2:] - star.first[:2]).max()
    sampling, refining = plt.subplots(1, 2, figsize=(7, 3.7), layout="constrained")[1]
    for axes, title in (sampling, "The first box and its nine points"), (refining, "The refined box, in white"):
        image = Image.open(evaluation.split.paths[star.image])
        axes.imshow(image, extent=(0, *image.size, 0), interpolation="bicubic")
        axes.add_patch(plt.Rectangle(star.first[:2], *star.first[2:] - star.first[:2], fill=False, color="gold"))
        axes.set(title=title, xlim=(middle[0] - reach, middle[0] + reach), ylim=(middle[1] + reach, middle[1] - reach))
        axes.set_axis_off()
    sampling.plot(*star.points.T, "o", color="gold", markeredgecolor="black")
    refining.add_patch(plt.Rectangle(star.refined[:2], *star.refined[2:] - star.refined[:2], fill=False, color="white"))
    save("star.png")


def demo_pictures(demo):
    found = json.loads((demo / "predictions/detections.json").read_text())
    variety = Counter(stem for stem, _ in sorted({(Path(each["image"]).stem, each["label"]) for each in found}))
    drawn = [np.asarray(Image.open(demo / f"predictions/images/{stem}.jpg")) for stem, _ in variety.most_common(3)]
    Image.fromarray(np.hstack(drawn)).save(HERE / "detections.jpg", quality=88)
    options = "--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,900"
    page = (demo / "report.html").resolve().as_uri()
    subprocess.run(["chromium", *options, f"--screenshot={HERE / 'report.png'}", page], check=True, capture_output=True)


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
    demo = Path(sys.argv[1])
    evaluation = run_evaluation(varifocal.load(demo, device="cpu"), demo / "data", "val", None)
    focal_curves()
    asymmetry()
    with torch.no_grad():
        imbalance(evaluation.detector, evaluation.split)
    star_and_refinement(evaluation)
    demo_pictures(demo)
