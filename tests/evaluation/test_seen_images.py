import json
import re
import shutil
from copy import replace

import pytest
from helpers import ROOT, TINY

import varifocal
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.evaluation.leakage import leak_figures

SAVED = ROOT / "tests/saved"


@pytest.fixture(scope="module")
def unsplit(shapes, tmp_path_factory):
    """A run on 26 images without splits, whose file names repeat across folders."""
    folder = tmp_path_factory.mktemp("unsplit")
    shutil.copytree(shapes, folder / "data")
    for kind in "images", "labels":
        for split, camera in ("train", "a"), ("val", "b"), ("test", "c"):
            (folder / "data" / kind / split).rename(folder / "data" / kind / camera)
    varifocal.train(folder / "data", out=folder, steps=1, **TINY)
    return folder


def test_the_held_out_images_are_found_again_after_a_conversion(unsplit, tmp_path):
    before = varifocal.evaluate(unsplit, unsplit / "data")
    varifocal.convert(unsplit / "data", to="coco", out=tmp_path)
    for figures in before, varifocal.evaluate(unsplit, tmp_path):
        assert [figures[name] for name in ("split", "images", "trained_on", "near_copies")] == ["val", 5, 0, 0]


def test_evaluate_says_how_many_images_were_trained_on(unsplit, run):
    status, text = run("evaluate", unsplit, unsplit / "data", "--split", "train")
    assert status == 0 and "26 images, 21 trained on" in text and "on the 5 clean images: AP" in text


def test_a_leaking_validation_split_gets_a_clean_figure_in_training_and_after(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    for name in "0000", "0001":
        (data / f"images/val/{name}.jpg").write_bytes((data / f"images/train/{name}.jpg").read_bytes() + b"\0")
        shutil.copy(data / f"labels/train/{name}.txt", data / "labels/val")
    for path in data.glob("*/train/0002.*"):  # the same file, which is not trained on and so does not count
        shutil.copy(path, path.parent.with_name("val"))
    varifocal.train(data, out=tmp_path / "run", steps=1, **TINY | {"report": True})
    assert "2 of 6 val images have a near-copy in train" in capsys.readouterr().err
    best = json.loads((tmp_path / "run/metrics.json").read_text())["best"]
    figures = varifocal.evaluate(tmp_path / "run", data)
    assert best["near_copies"] == figures["near_copies"] == figures["trained_on"] == 2
    assert best["clean"]["images"] == figures["clean"]["images"] == 4
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "2 of 6 val images have a near-copy" in page and "On the 4 clean images" in page


def test_the_clean_figure_is_that_of_the_other_images_alone(tmp_path):
    whole = run_evaluation(SAVED / "version1/run", SAVED / "data", "train")
    clean = leak_figures(whole.split, whole.classes, whole.found, set(whole.split.paths[:6:2]))["clean"]
    data = shutil.copytree(SAVED / "data", tmp_path / "data")
    for path in data.glob("*/train/000[024].*"):
        path.unlink()
    assert clean["AP"] == pytest.approx(varifocal.evaluate(SAVED / "version1/run", data, split="train")["AP"], abs=1e-4)
    assert clean["AP"] != pytest.approx(whole.figures["AP"], abs=1e-4)


def test_a_threshold_changes_precision_and_recall_but_not_ap(run):
    outputs = [run("evaluate", SAVED / "version1/run", SAVED / "data", "--json", "--threshold", t)[1] for t in (0, 1)]
    low, high = map(json.loads, outputs)
    assert low["AP"] == high["AP"] > 0 and low["recall"] > high["recall"] == 0


def test_a_no_break_space_in_a_model_s_class_name_changes_nothing():
    detector = varifocal.load(SAVED / "version1/run")
    names = [f"{name}\u00a0" for name in detector.classes]
    padded = replace(detector, metadata=replace(detector.metadata, classes=names))
    assert varifocal.evaluate(padded, SAVED / "data")["AP"] == varifocal.evaluate(detector, SAVED / "data")["AP"]


def test_the_example_in_the_manual(tmp_path, monkeypatch):
    shutil.copytree(SAVED / "version1/run", tmp_path / "run")
    shutil.copytree(SAVED / "data", tmp_path / "my-dataset")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/evaluation.md").read_text("utf-8"), re.S)[1], names := {})
    assert names["figures"]["AP"] == pytest.approx(varifocal.evaluate("run", "my-dataset")["AP"])
