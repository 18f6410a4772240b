"""A made-up data set, and the whole job done on it with no network."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image, ImageDraw

from varifocal import files
from varifocal.console import say
from varifocal.data.formats.yolo import format_rows
from varifocal.overlaps import areas, intersections

SHARES = {"disc": 0.62, "square": 0.24, "triangle": 0.10, "star": 0.04}
SIZE = 192, 128
IMAGES = {"train": 600, "val": 100, "test": 100}
CORNERS = 40, 4, 3, 10  # of each shape, as a polygon
STAR = 3
_FINE = 2  # shapes are drawn this much larger and then reduced, for smooth edges


def run_demo(out: Path, minutes: float) -> dict[str, Any]:
    """Make `out` a run folder, with the data in `data` and drawn test images in `predictions`."""
    files.check_empty(out)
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
    size = np.multiply(SIZE, _FINE)
    patches = Image.fromarray(rng.integers(20, 110, (4, 6, 3), np.uint8))
    image = patches.resize(tuple(size), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(25):
        _draw_clutter(pen, size, rng)

    labels = []
    boxes = np.empty((0, 4))
    for _ in range(rng.integers(0, 9)):
        label = int(rng.choice(len(SHARES), p=list(SHARES.values())))
        points = _outline(label, size, rng)
        box = np.concatenate([points.min(0), points.max(0)])[None]
        is_clear = intersections(box, boxes) < 0.2 * np.minimum(areas(box), areas(boxes))
        if is_clear.all():
            pen.polygon(points.ravel().tolist(), _colour(rng.uniform(0.75, 1), rng))
            labels.append(label)
            boxes = np.vstack([boxes, box])
    return image.reduce(_FINE), np.array(labels), np.add(boxes, [0, 0, 1, 1]) / _FINE


def _draw_clutter(pen: ImageDraw.ImageDraw, size: ndarray, rng: np.random.Generator) -> None:
    start = rng.random(2) * size
    reach = rng.uniform(8, 70, 2)
    colour = _colour(rng.uniform(0.4, 0.9), rng)
    kind = rng.integers(3)
    if kind == 0:
        pen.line([*start, *(start + reach * rng.choice([-1, 1], 2))], colour, 3)
    elif kind == 1:
        pen.arc([*start, *(start + reach)], 0, rng.uniform(150, 360), colour, 3)
    else:
        pen.ellipse([*start, *(start + reach / 8)], colour)


def _outline(label: int, size: ndarray, rng: np.random.Generator) -> ndarray:
    radius = rng.uniform(9, 24) * _FINE
    corners = CORNERS[label]
    angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    radii = np.full((corners, 1), radius)
    if label == STAR:
        radii[1::2] *= 0.45
    centre = rng.uniform(radius, size - radius - 1)
    return centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)


def _colour(brightness: float, rng: np.random.Generator) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.9), brightness)
    return tuple(round(255 * value) for value in rgb)
