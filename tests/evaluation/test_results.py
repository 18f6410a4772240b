import json
import multiprocessing
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import write, write_image

import varifocal
from varifocal.evaluation.average_precision import run_coco
from varifocal.evaluation.evaluate import run_evaluation


def perfect(data, split="val"):
    """Results as `predict --coco` writes them."""
    dataset = varifocal.load_dataset(data)
    part = dataset.splits[split]
    return [
        {
            "image_id": int(Path(part.paths[image]).stem),
            "file_name": part.paths[image],
            "category_id": label + 1,
            "category_name": dataset.classes[label],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": 0.9,
        }
        for image, label, (x1, y1, x2, y2) in zip(part.box_images(), part.labels.tolist(), part.boxes.tolist())
    ]


def without(results, *keys):
    return [{key: value for key, value in result.items() if key not in keys} for result in results]


@pytest.fixture
def score(tmp_path):
    def score(results, data, **options):
        return varifocal.evaluate(write(tmp_path / "results.json", json.dumps(results)), data, **options)["AP"]

    return score


def numbered(folder, names):
    for place, name in enumerate(names):
        write_image(folder / f"images/{name}.jpg")
        write(folder / f"labels/{name}.txt", f"0 {0.1 + place * 0.07} 0.5 0.06 0.4")
    return folder


@pytest.mark.parametrize("dropped", [(), ("image_id",), ("file_name",), ("category_id",), ("category_name",)])
def test_an_image_or_a_class_may_be_named_in_either_way(shapes, score, dropped):
    assert score(without(perfect(shapes), *dropped), shapes) == 1


def test_an_integer_id_is_a_name_and_never_a_place(tmp_path, score):
    data = numbered(tmp_path / "data", range(1, 13))
    results = without(perfect(data, "train"), "file_name")
    assert score(results, data) == 1
    with pytest.raises(ValueError, match="not in this split: 1, "):
        score(results, numbered(tmp_path / "lettered", "abcdefghijkl"))


def test_classes_are_matched_by_name_after_a_conversion_has_sorted_them(shapes, score, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    write(data / "classes.txt", "d\nc\nb\na")
    varifocal.convert(data, to="voc", out=tmp_path / "voc")
    results = perfect(data, "train")
    assert score(results, tmp_path / "voc", split="train") == 1
    if varifocal.load_dataset(tmp_path / "voc").classes != ["d", "c", "b", "a"]:
        with pytest.raises(ValueError, match="category 1 is 'a' in this data, but its boxes lie on 'd'"):
            score(without(results, "category_name"), tmp_path / "voc", split="train")


def test_class_names_are_read_as_those_in_labels_are_and_never_mixed_with_numbers(shapes, score):
    results = [result | {"category_name": f" {result['category_name']}\u00a0"} for result in perfect(shapes)]
    assert score(results, shapes) == 1
    with pytest.raises(ValueError, match="every result a category_name"):
        score(results[1:] + without(results[:1], "category_name"), shapes)


def test_classes_numbered_from_zero_are_refused(shapes, score):
    results = [result | {"category_id": result["category_id"] - 1} for result in perfect(shapes)]
    with pytest.raises(ValueError, match="category ids 0 are not among"):
        score(without(results, "category_name"), shapes)


@pytest.mark.parametrize("dropped", [(), ("file_name",)])
def test_results_of_another_split_with_the_same_file_names_are_refused(shapes, score, dropped):
    results = without(perfect(shapes, "test"), *dropped)
    assert score(results, shapes, split="test") == 1
    with pytest.raises(ValueError, match="try --split test"):
        score(results, shapes)


def test_folders_tell_files_of_one_name_apart(tmp_path, score):
    data = numbered(tmp_path / "data", ["cam1/0", "cam2/0", "cam1/1"])
    results = perfect(data, "train")
    moved = [each | {"file_name": "D:\\x\\" + "\\".join(Path(each["file_name"]).parts[-2:])} for each in results]
    assert score(moved, data) == 1
    with pytest.raises(ValueError, match="0 could be any of"):
        score(without(results, "file_name"), data)
    with pytest.raises(ValueError, match="not in this split: cam2/1"):
        score([results[0] | {"file_name": "cam2/1.jpg"}], data)
    with pytest.raises(ValueError, match="could both be"):
        score([results[0] | {"file_name": name} for name in ("a/1.jpg", "b/1.jpg")], data)


def test_fractions_nans_and_unfinished_results_are_refused(shapes, score, tmp_path):
    with pytest.raises(ValueError, match="fractions of the image"):
        score([result | {"bbox": [0.1, 0.1, 0.5, 0.5]} for result in perfect(shapes)], shapes)
    with pytest.raises(ValueError, match="not finite"):
        score([perfect(shapes)[0] | {"score": "NaN"}], shapes)
    with pytest.raises(ValueError, match="cut short"):
        varifocal.evaluate(write(tmp_path / "coco_results.partial.json", "[]"), shapes)


def test_detections_in_memory(shapes):
    dataset = varifocal.load_dataset(shapes)
    val = dataset.splits["val"]
    by_name = {}
    for image, path in enumerate(val.paths):
        boxes = val.boxes[val.rows(image)]
        names = [dataset.classes[label] for label in val.labels[val.rows(image)]]
        scores = np.full(len(boxes), 0.5)
        by_name[Path(path).name] = varifocal.Detections(
            boxes, scores, np.zeros(len(boxes), int), names, scores, (192, 128)
        )
    assert varifocal.evaluate(by_name, shapes)["AP"] == 1
    assert [varifocal.evaluate(by_name, shapes, threshold=least)["recall"] for least in (0.5, 0.6)] == [1, 0]

    first = by_name["0000.jpg"]
    with pytest.raises(ValueError, match="seen at 96x64 pixels, but is labelled at 192x128"):
        varifocal.evaluate({"0000.jpg": replace(first, image_size=(96, 64))}, shapes)
    with pytest.raises(ValueError, match="not finite"):
        varifocal.evaluate({"0000.jpg": replace(first, scores=first.scores * np.nan)}, shapes)
    with pytest.raises(TypeError, match="expected Detections"):
        varifocal.evaluate({"0000.jpg": first.boxes}, shapes)


def test_unused_classes_cost_no_memory(shapes, tmp_path):
    evaluation = run_evaluation(write(tmp_path / "results.json", json.dumps(perfect(shapes))), shapes)
    found = evaluation.found._replace(labels=4999 - np.arange(len(evaluation.found.labels)))
    result = run_coco(evaluation.split, 5000, found, with_errors=True)
    assert result.precision.shape[2] <= 4 and result.precision.max() == 0


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_score_after_its_parent(shapes, tmp_path):
    arguments = write(tmp_path / "results.json", json.dumps(perfect(shapes)[::2])), shapes
    expected = varifocal.evaluate(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(varifocal.evaluate, arguments).get(timeout=60) == expected
