import cv2
import numpy as np
import pytest
from helpers import TINY, batches_of, write

import varifocal
from varifocal.data.stretching import choose_stretch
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


def resize_images(folder, size):
    for path in (folder / "images").iterdir():
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), size))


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
    ("drawn", "saved", "name", "stretches"),
    [
        ((160, 90), (128, 128), "{}", True),
        ((90, 160), (128, 128), "{}", True),
        ((128, 128), (128, 128), "{}", False),
        ((160, 90), (160, 90), "{}", False),
        ((136, 128), (128, 128), "{}_jpg.rf." + 32 * "a", True),
    ],
)
def test_only_a_stretched_set_stretches(tmp_path, drawn, saved, name, stretches):
    draw_set(tmp_path, {"hook": HOOK, "triangle": TRIANGLE}, size=drawn, images=12)
    resize_images(tmp_path, saved)
    for path in list(tmp_path.glob("*/*")):
        path.rename(path.with_stem(name.format(path.stem)))
    (split,) = varifocal.load_dataset(tmp_path).splits.values()
    assert choose_stretch(split, None).value == stretches


def test_a_set_that_was_padded_to_squares_is_not_stretched(tmp_path):
    (split,) = draw_set(tmp_path, {"hook": HOOK}, size=(128, 128), images=8).splits.values()
    for path in (tmp_path / "images").iterdir():
        pixels = cv2.imread(str(path))
        pixels[:16] = pixels[-16:] = 114
        cv2.imwrite(str(path), pixels)
    assert choose_stretch(split, None) == (False, "the images were padded to squares")


def test_stretched_boxes_stay_on_their_objects(tmp_path):
    (split,) = draw_set(tmp_path, {"square": SQUARE}, size=(160, 120), turn=0, images=8).splits.values()
    batch = batches_of(split, 160, batch_size=24, crop=160, zoom=1, stretch=True).get(0, range(24))
    sides = batch.truth.boxes[:, 2:] - batch.truth.boxes[:, :2]
    aspects = sides[:, 0] / sides[:, 1]
    assert (aspects - 0.75).abs().max() < 0.05
    for image, (left, top, right, bottom) in zip(batch.truth.images, batch.truth.boxes.round().int()):
        assert batch.pixels[image, top + 2 : bottom - 2, left + 2 : right - 2].min() >= 100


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
    resize_images(tmp_path / "squares", (96, 96))
    detector = varifocal.train(tmp_path / "squares", out=tmp_path / "run", steps=200, batch_size=4, **TINY)
    assert varifocal.evaluate(detector, tmp_path / "frames")["AP"] > 0.7
