"""Whether a trained model's thresholds, tiling and label suspects can be trusted.

python benchmarks/trust.py MODEL DATA
"""

import sys
from dataclasses import replace

import numpy as np
from timing import heading, row

import varifocal
from varifocal.data.images import read_image
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.evaluation.matching import match
from varifocal.evaluation.scored import Scored
from varifocal.overlaps import ious
from varifocal.report.suspects import find_suspects


def best_f1(split, found):
    """With a threshold for each class, chosen on these very detections (Dinkelbach's iteration)."""
    right = match(split, found) >= 0
    f1 = 0
    ranked = [right[found.labels == c][np.argsort(-found.scores[found.labels == c])] for c in set(found.labels)]
    for _ in range(20):
        cuts = [np.r_[0, (2 * own - f1).cumsum()].argmax() for own in ranked]
        f1 = 2 * sum(own[:cut].sum() for own, cut in zip(ranked, cuts)) / (sum(cuts) + len(split.boxes))
    return f1


def tiled_ap50(detector, split, classes, columns=6):
    """Of the images taken singly, and of one picture stitched from them."""
    width, height = size = np.median(split.sizes, 0).astype(int)
    alike = np.flatnonzero((split.sizes == size).all(1))
    split = split.subset(alike[: len(alike) // columns * columns])
    pixels = np.stack([read_image(path).pixels for path in split.paths])
    picture = pixels.reshape(-1, columns, height, width, 3).swapaxes(1, 2).reshape(-1, columns * width, 3)
    shifts = np.tile(np.stack(np.divmod(split.box_images(), columns)[::-1], 1) * size, 2)
    one = {"paths": [""], "ids": [1], "sizes": size[None], "starts": np.array([0, len(split.boxes)])}
    stitched = replace(split, boxes=split.boxes + shifts, **one)
    singly = detector.predict([*pixels], threshold=0)
    tiled = detector.predict(picture, threshold=0, tile=max(size))
    pairs = (split, singly), (stitched, [tiled])
    return [coco_figures(run_coco(part, len(classes), Scored.of(found)), classes)["AP50"] for part, found in pairs]


def planted_mistakes_found(evaluation, seed):
    """Remove or relabel a tenth of the boxes. The share of those among as many top suspects."""
    split = evaluation.split
    rng = np.random.default_rng(seed)
    changed = rng.permutation(len(split.boxes))[: len(split.boxes) // 10]
    images = split.box_images()
    labels = split.labels.copy()
    keep = np.ones(len(split.boxes), bool)
    labels[changed[::2]] = [rng.choice(np.setdiff1d(split.labels, label)) for label in labels[changed[::2]]]
    keep[changed[1::2]] = False
    columns = {"boxes": split.boxes, "labels": labels, "kinds": split.kinds, "areas": split.areas}
    starts = np.searchsorted(images[keep], np.arange(len(split) + 1))
    spoilt = replace(split, starts=starts, **{name: column[keep] for name, column in columns.items()})
    top = find_suspects(spoilt, evaluation.found, evaluation.detector.metadata.thresholds())[: len(changed)]
    hits = ious(split.boxes[changed], np.array([s.box for s in top])) > 0.5
    return (hits & (images[changed, None] == [s.image for s in top])).any(1).mean()


if __name__ == "__main__":
    detector = varifocal.load(sys.argv[1])
    val, test = (run_evaluation(detector, sys.argv[2], split, None) for split in ("val", "test"))
    heading("Trust", "Measure", "Figure")
    row("Test AP, AP50", f"{100 * test.figures['AP']:.1f}, {100 * test.figures['AP50']:.1f}")
    row("Calibration error on test", test.figures["calibration_error"])
    row(
        "F1 on test: saved thresholds, best possible",
        f"{test.figures['F1']:.3f}, {best_f1(test.split, test.found):.3f}",
    )
    singly, tiled = tiled_ap50(detector, test.split, test.classes)
    row("Test AP50: singly, stitched and tiled", f"{100 * singly:.1f}, {100 * tiled:.1f}")
    shares = [planted_mistakes_found(val, seed) for seed in range(10)]
    row("Planted mistakes among top suspects: mean, worst of 10", f"{np.mean(shares):.0%}, {min(shares):.0%}")
