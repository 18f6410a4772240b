import cv2
import numpy as np
import pytest
from helpers import TINY, batches_of, write

import varifocal
from varifocal.data.symmetry import Symmetries

HOOK = np.array([[-1, -1], [-0.3, -1], [-0.3, 0.3], [1, 0.3], [1, 1], [-1, 1]])
SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
TRIANGLE = np.array([[0, -1], [1, 1], [-1, 1]])


def draw_set(folder, outlines, *, size=(160, 120), turn=0.15, images=60, seed=0):
    """Four polygons to an image, in any colour, each turned by up to `turn` radians."""
    rng = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    write(folder / "classes.txt", "\n".join(outlines))
    for image in range(images):
        pixels = cv2.resize(rng.integers(0, 90, (6, 6, 3), np.uint8), size)
        rows = []
        for cell in np.ndindex(2, 2):
            label = rng.integers(len(outlines))
            angle = rng.uniform(-turn, turn)
            rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            centre = (np.add(cell, 0.5) + rng.uniform(-0.1, 0.1, 2)) / 2 * size
            corners = (list(outlines.values())[label] @ rotation * rng.uniform(11, 16) + centre).round()
            cv2.fillPoly(pixels, [corners.astype(np.int32)], rng.integers(120, 256, 3).tolist())
            low, high = corners.min(0) / size, (corners.max(0) + 1) / size
            rows.append(" ".join(map(str, [label, *(low + high) / 2, *(high - low)])))
        cv2.imwrite(str(folder / f"images/{image}.png"), pixels)
        write(folder / f"labels/{image}.txt", "\n".join(rows))
    return varifocal.load_dataset(folder)


def symmetries_of(dataset):
    (split,) = dataset.splits.values()
    return Symmetries(split, dataset.classes, None, 160)


@pytest.mark.parametrize(
    ("outlines", "turn", "flip", "flip_vertically"),
    [
        ({"left": HOOK, "right": HOOK * [-1, 1], "square": SQUARE}, 0.15, False, False),
        ({"up": TRIANGLE, "down": -TRIANGLE}, 0.15, True, False),
        ({"hook": HOOK, "triangle": TRIANGLE}, 0.15, True, False),
        ({"alike": HOOK, "just alike": HOOK}, 0.15, True, False),
        ({"square": SQUARE, "triangle": TRIANGLE}, np.pi, True, True),
    ],
)
def test_flips_follow_the_objects(tmp_path, outlines, turn, flip, flip_vertically):
    symmetries = symmetries_of(draw_set(tmp_path, outlines, turn=turn))
    assert (symmetries.flip().value, symmetries.flip_vertically().value) == (flip, flip_vertically)


@pytest.mark.parametrize(
    ("outlines", "size", "squeezes"),
    [
        ({"hook": HOOK, "triangle": TRIANGLE}, (128, 128), True),
        ({"hook": HOOK, "triangle": TRIANGLE}, (160, 120), False),
        ({"square": SQUARE, "oblong": SQUARE * [1, 0.6]}, (128, 128), False),
    ],
)
def test_square_sets_are_squeezed_unless_proportions_are_the_class(tmp_path, outlines, size, squeezes):
    assert (symmetries_of(draw_set(tmp_path, outlines, size=size)).squeeze().value > 1) == squeezes


def test_squeezed_boxes_stay_on_their_objects(tmp_path):
    (split,) = draw_set(tmp_path, {"square": SQUARE}, size=(128, 128), turn=0, images=8).splits.values()
    batch = batches_of(split, 128, batch_size=16, crop=128, zoom=1, squeeze=1.9).get(0, range(16))
    sides = batch.truth.boxes[:, 2:] - batch.truth.boxes[:, :2]
    aspects = sides[:, 0] / sides[:, 1]
    assert aspects.max() > 1.5 and aspects.min() < 0.8 and (abs(aspects - 1) < 0.1).any()
    for image, (left, top, right, bottom) in zip(batch.truth.images, batch.truth.boxes.round().int()):
        assert batch.pixels[image, top + 1 : bottom - 1, left + 1 : right - 1].min() >= 100


@pytest.mark.parametrize(("name", "flip_vertically"), [("bccd", True), ("chess", False)])
def test_real_sets(shared, name, flip_vertically):
    dataset = varifocal.load_dataset(shared / "data" / name)
    symmetries = Symmetries(dataset.splits["train"], dataset.classes, None, 400)
    assert (symmetries.flip().value, symmetries.flip_vertically().value) == (True, flip_vertically)


def test_by_default_mirror_images_are_told_apart_in_frames_that_were_never_square(tmp_path):
    """The set was stretched from 16:9, and the model is scored on such frames."""
    outlines = {"left": HOOK, "right": HOOK * [-1, 1]}
    draw_set(tmp_path / "frames", outlines, size=(160, 90), images=12, seed=1)
    draw_set(tmp_path / "squares", outlines, size=(160, 90))
    for path in (tmp_path / "squares/images").iterdir():
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), (96, 96)))
    detector = varifocal.train(tmp_path / "squares", out=tmp_path / "run", steps=200, batch_size=4, **TINY)
    assert varifocal.evaluate(detector, tmp_path / "frames")["AP50"] > 0.9
