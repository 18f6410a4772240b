"""A made-up data set, and the whole job done on it with no network."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image, ImageDraw

from varifocal.console import say
from varifocal.data.formats.yolo import format_rows
from varifocal.overlaps import areas, intersections

SHARES = {"disc": 0.62, "square": 0.24, "triangle": 0.10, "star": 0.04}
SIZE = 192, 128
IMAGES = {"train": 600, "val": 100, "test": 100}
_FINE = 2  # shapes are drawn this much larger and then reduced, for smooth edges


def run_demo(out: Path, minutes: float) -> dict[str, Any]:
    """Make `out` a run folder, with the data in `data` and drawn test images in `predictions`."""
    if out.exists() and any(out.iterdir()):
        raise FileExistsError(f"{out} already holds something; choose another --out")
    say(f"drawing {sum(IMAGES.values())} cluttered pictures in {out / 'data'}")
    generate(out / "data", IMAGES)

    from varifocal.inference.predict_files import predict
    from varifocal.scoring import evaluate
    from varifocal.training.train import train

    detector = train(out / "data", out=out, minutes=minutes, pretrained=False, size=max(SIZE))
    predict(detector, sorted((out / "data/images/test").iterdir())[:12], out=out / "predictions")
    return evaluate(detector, out / "data", split="test")


def generate(folder: Path, images: dict[str, int], seed: int = 0) -> None:
    """Write a YOLO data set of filled shapes among lines, rings and specks."""
    rng = np.random.default_rng(seed)
    for split, count in images.items():
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            image, labels, boxes = _scene(rng)
            image.save(folder / f"images/{split}/{index:04}.jpg", quality=92)
            (folder / f"labels/{split}/{index:04}.txt").write_text(format_rows(labels, boxes, SIZE))
    (folder / "classes.txt").write_text("\n".join(SHARES))


def _scene(rng: np.random.Generator) -> tuple[Image.Image, ndarray, ndarray]:
    def colour(brightness: float) -> tuple[int, ...]:
        return tuple(
            round(255 * value) for value in colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.9), brightness)
        )

    size = np.multiply(SIZE, _FINE)
    image = Image.fromarray(rng.integers(20, 110, (4, 6, 3), np.uint8)).resize(tuple(size), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(25):
        start, reach, tint = rng.random(2) * size, rng.uniform(8, 70, 2), colour(rng.uniform(0.4, 0.9))
        kind = rng.integers(3)
        if kind == 0:
            pen.line([*start, *(start + reach * rng.choice([-1, 1], 2))], tint, 3)
        elif kind == 1:
            pen.arc([*start, *(start + reach)], 0, rng.uniform(150, 360), tint, 3)
        else:
            pen.ellipse([*start, *(start + reach / 8)], tint)
    labels, boxes = [], np.empty((0, 4))
    for _ in range(rng.integers(0, 9)):
        label, radius = int(rng.choice(len(SHARES), p=list(SHARES.values()))), rng.uniform(9, 24) * _FINE
        corners = (40, 4, 3, 10)[label]
        angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        radii = radius * np.where((corners == 10) & (np.arange(corners) % 2 == 1), 0.45, 1)
        points = rng.uniform(radius, size - radius - 1) + np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
        box = np.r_[points.min(0), points.max(0)][None]
        if (intersections(box, boxes) < 0.2 * np.minimum(areas(box), areas(boxes))).all():
            pen.polygon(points.ravel().tolist(), colour(rng.uniform(0.75, 1)))
            labels.append(label)
            boxes = np.vstack([boxes, box])
    return image.reduce(_FINE), np.array(labels), np.add(boxes, [0, 0, 1, 1]) / _FINE
