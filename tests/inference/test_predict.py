import json
import shutil

import numpy as np
import pytest
import torch
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import varifocal
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.inference import tiling


@pytest.fixture(scope="module")
def detector(trained):
    return varifocal.load(trained / "model.safetensors")


@pytest.fixture(scope="module")
def photo(trained, detector):
    return max((trained / "data/images/test").iterdir(), key=lambda path: len(detector.predict(path)))


def test_every_kind_of_source_gives_the_same_detections(detector, photo, tmp_path):
    image = Image.open(photo)
    expected = detector.predict(photo)
    tags = Image.Exif()
    tags[274] = 6
    image.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=tags)
    pixels = np.array(image)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    sideways = tmp_path / "sideways.png"
    sources = [
        str(photo),
        image,
        image.convert("RGBA"),
        pixels,
        pixels / 255,
        tensor,
        tensor / 255,
        sideways,
        Image.open(sideways),
    ]
    assert len(expected) > 2 and expected.names == [detector.classes[label] for label in expected.labels]
    for found in detector.predict([pixels[:50], *sources])[1:]:
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    with pytest.raises(TypeError):
        detector.predict(7)


@pytest.mark.filterwarnings("ignore:an image reached the limit")
def test_thresholds_only_cut_the_full_list(detector, photo):
    everything = detector.predict(photo, threshold=0)
    calibration = detector.metadata.calibration
    for threshold, cut in (None, np.array(calibration.thresholds)[everything.labels]), (0.2, 0.2):
        found = detector.predict(photo, threshold=threshold)
        np.testing.assert_allclose(found.boxes, everything.boxes[everything.scores >= cut], atol=1e-3)
        assert len(found) < len(everything) and ((found.probabilities >= 0) & (found.probabilities <= 1)).all()


def test_files_folders_and_globs(detector, photo, tmp_path):
    for name in "a/same.jpg", "b/SAME.jpg":
        write(tmp_path / "in" / name, photo.read_bytes())
    write(tmp_path / "in/b/broken.jpg", photo.read_bytes()[:900])
    sources = [tmp_path / "in", tmp_path / "in/*/*.jpg", tmp_path / "nowhere"]
    for _ in range(2):  # the second time, the first's drawings are among the sources' files
        summary = varifocal.predict(detector, sources, out=(out := tmp_path / "in/out"), yolo=True)
        assert (summary.images, len(summary.skipped)) == (2, 2) and "broken.jpg" in summary.skipped[1]
    entries = json.loads((out / "detections.json").read_text())
    expected = detector.predict(photo)
    assert [entry["label"] for entry in entries] == expected.names * 2 and len({e["image"] for e in entries}) == 2
    np.testing.assert_allclose([entry["box"] for entry in entries[: len(expected)]], expected.boxes, atol=0.01)
    assert sorted(path.name for path in (out / "images").iterdir()) == ["SAME-2.jpg", "same.jpg"]
    assert len((out / "labels/same.txt").read_text().splitlines()) == len(expected)


def test_a_data_sets_own_folders_are_safe(detector, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    with pytest.raises(FileExistsError, match="not written by predict"):
        varifocal.predict(detector, data / "images/val", out=data)


def test_coco_results_score_as_the_model_does(detector, trained, tmp_path):
    varifocal.predict(detector, trained / "data/images/val", out=tmp_path, coco=True, draw=False, threshold=0)
    # What is scored, and not the AP, which rounding a box can move by a step.
    read, direct = (run_evaluation(m, trained / "data", None, None) for m in (tmp_path / "coco_results.json", detector))
    for name, tolerance in {"images": 0, "labels": 0, "scores": 1e-5, "boxes": 2e-3}.items():
        np.testing.assert_allclose(getattr(read.found, name), getattr(direct.found, name), rtol=0, atol=tolerance)
    assert read.classes == direct.classes and read.figures["AP"] > 0.3


@given(st.integers(0, 1000), st.sampled_from([20, 70, 260]))
def test_a_perfect_detector_finds_each_object_once_across_seams(seed, largest):
    rng = np.random.default_rng(seed)
    tiles = tiling.windows((700, 500), 200)
    sizes = rng.uniform(10, largest, (12, 2))
    corners = rng.uniform(0, [700, 500] - sizes)
    objects = np.hstack([corners, corners + sizes])
    pieces = objects.clip(np.tile(tiles[..., :2], 2).reshape(-1, 1, 4), np.tile(tiles[..., 2:], 2).reshape(-1, 1, 4))
    owners, labels = np.nonzero((pieces[..., 2:] > pieces[..., :2]).all(-1))
    boxes, _, found = tiling.merge(tiles, owners, pieces[owners, labels], rng.random(len(owners)), labels)
    assert sorted(found) == list(range(12))
    np.testing.assert_allclose(boxes, objects[found], atol=2)


def test_tiles_find_what_the_whole_image_is_too_large_for(detector, photo):
    pixels = np.array(Image.open(photo))
    expected = detector.predict(photo)
    assert np.array_equal(detector.predict(pixels, tile=192).boxes, expected.boxes)
    large = np.tile(pixels, (6, 6, 1))
    assert abs(len(detector.predict(large, tile=192)) / (36 * len(expected)) - 1) < 0.3
