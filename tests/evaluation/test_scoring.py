import json

import numpy as np
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import varifocal
from varifocal.evaluation.calibration import calibrate
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.evaluation.matching import EXCUSED, match
from varifocal.evaluation.thresholds import at_thresholds, best_threshold

TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def save(folder, annotations, results):
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 300, "height": 300} for i in range(6)]
    categories = [{"id": i, "name": f"class {i}"} for i in (0, 4, 90)]
    truth = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return write(folder / "results.json", json.dumps(results)), write(folder / "truth.json", json.dumps(truth))


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_agrees_with_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    annotations = []
    results = []
    for number in range(1, 60):
        box = np.r_[rng.uniform(0, 200, 2), rng.uniform(8, 160, 2)]
        where = {"image_id": int(rng.integers(5)), "category_id": int(rng.choice([0, 4, 90]))}
        annotations.append(
            where | {"id": number, "bbox": box.tolist(), "area": box[2] * box[3] * 0.7, "iscrowd": number % 9 == 0}
        )
        for _ in range(rng.integers(3)):
            results.append(where | {"bbox": (box * rng.normal(1, 0.08, 4)).tolist(), "score": round(rng.random(), 2)})
    files = save(tmp_path, annotations, results)
    truth = COCO(str(files[1]))
    oracle = COCOeval(truth, truth.loadRes(str(files[0])), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    ours = run_evaluation(*files, None, None)
    assert [-1 if ours.figures[name] is None else ours.figures[name] for name in TWELVE] == pytest.approx(oracle.stats)
    cells = [cell for cell in oracle.evalImgs if cell and cell["aRng"] == [0, 1e10]]
    excused = sum(cell["dtIgnore"][0].sum() for cell in cells)
    matches = match(ours.split, ours.found)
    assert (matches == EXCUSED).sum() == excused
    assert (matches >= 0).sum() == sum((cell["dtMatches"][0] > 0).sum() for cell in cells) - excused


def grid(count):
    return [
        {"id": 0, "image_id": 0, "category_id": 0, "bbox": [i % 20 * 15, i // 20 * 15, 10, 10], "score": 0.9}
        for i in range(count)
    ]


@pytest.mark.parametrize("count, limit", [(4, 100), (100, 100), (300, 500)])
def test_perfect_results_score_one_whatever_the_ids_and_the_count(tmp_path, count, limit):
    figures = varifocal.evaluate(*save(tmp_path, grid(count), grid(count)))
    assert (figures["AP"], figures["max_detections"], figures["per_class"]) == (1, limit, {"class 0": 1})


def test_no_results_score_zero_and_foreign_ones_are_refused(tmp_path):
    assert varifocal.evaluate(*save(tmp_path, grid(3), []))["AP"] == 0
    with pytest.raises(ValueError, match="not in this split: 77"):
        varifocal.evaluate(*save(tmp_path, grid(3), [grid(1)[0] | {"image_id": 77}]))


def test_a_difficult_object_is_neither_needed_nor_wrong_to_find(tmp_path):
    easy, hard = grid(2)
    for results in [easy], [hard | {"score": 1}, easy]:
        assert varifocal.evaluate(*save(tmp_path, [easy, hard | {"difficult": 1}], results))["AP"] == pytest.approx(1)


def test_gives_the_published_figures(shared):
    folder = shared / "data/coco-eval"
    expected = (
        "0.504581 0.696973 0.572982 0.585626 0.519400 0.501398 0.386813 0.593680 0.595353 0.639811 0.566421 0.564291"
    )
    for data in folder, folder / "instances_val2014_100.json":
        figures = varifocal.evaluate(folder / "instances_val2014_fakebbox100_results.json", data)
        assert " ".join(f"{figures[name]:.6f}" for name in TWELVE) == expected


def test_a_threshold_comes_from_the_middle_of_a_plateau():
    scores = np.array([0.02] * 50 + [0.9] * 50)
    assert best_threshold(scores, scores > 0.5, 50, 0.3) == pytest.approx(0.46, abs=0.02)


def test_calibration_recovers_a_known_curve(tmp_path):
    rng = np.random.default_rng(0)
    places = [box | {"image_id": image} for image in range(6) for box in grid(400)]
    results = [place | {"score": rng.random()} for place in places]
    real = [result for result in results if rng.random() < result["score"] ** 2]
    evaluation = run_evaluation(*save(tmp_path, real, results), None, None)
    split = evaluation.split
    found = evaluation.found
    fitted = calibrate(split, found, 3)
    chances = fitted.probabilities(found.scores, found.labels)
    assert abs(chances - found.scores**2).mean() < 0.03 and (np.diff(fitted.curves) >= 0).all()
    assert fitted.thresholds[1] == fitted.thresholds[0]  # a class with no examples takes the pooled one
    honest, raw = (at_thresholds(split, found._replace(probabilities=p)) for p in (chances, found.scores))
    assert honest["calibration_error"] < 0.03 and raw["calibration_error"] == pytest.approx(1 / 6, abs=0.03)
    assert (honest["precision"], honest["recall"]) == (len(real) / len(results), 1)
