import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import ROOT, TINY, example, python

import varifocal
from varifocal.inference import export


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    varifocal.export(trained, out=path)
    return path


def test_is_one_standard_file_that_scores_as_pytorch_does(trained, exported):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""} and str(ROOT).encode() not in exported.read_bytes()
    ours, theirs = (varifocal.evaluate(path, trained / "data") for path in (trained, exported))
    assert abs(ours["AP"] - theirs["AP"]) < 0.001 and ours["F1"] == pytest.approx(theirs["F1"])


def test_runs_without_torch(trained, exported, tmp_path):
    script = """
import sys, varifocal
model, data, out = sys.argv[1:]
assert varifocal.predict(model, data + "/images/val", out=out).detections
assert varifocal.evaluate(model, data, report=out + "/report.html")["AP"] and "torch" not in sys.modules
"""
    python("-c", script, exported, trained / "data", tmp_path)


def test_a_model_cannot_read_other_files(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(exported), "model.onnx", save_as_external_data=True, location="private.bin")
    with pytest.raises(varifocal.DataError, match=r"private\.bin"):
        varifocal.load("model.onnx")


def test_takes_any_batch_and_size(exported):
    session = varifocal.load(exported).runner.session
    for shape in (1, 3, 1, 1), (3, 3, 33, 500), (2, 3, 700, 64):
        assert session.run(None, {"images": np.zeros(shape, np.float32)})[0].shape[0] == shape[0]


def test_the_program_in_the_docs_agrees(trained, exported, monkeypatch):
    photo = trained / "data/images/val/0001.jpg"
    (exported.parent / "photo.jpg").write_bytes(photo.read_bytes())
    monkeypatch.chdir(exported.parent)
    program = next(
        p
        for p in re.findall(r"```python\n(.*?)```", (ROOT / "docs/prediction.md").read_text("utf-8"), re.S)
        if "onnxruntime" in p
    )
    printed = []
    exec(program, {"print": lambda *line: printed.append(line)})
    expected = varifocal.load(trained).predict(photo)
    assert [line[0] for line in printed] == expected.names != []
    np.testing.assert_allclose([line[2] for line in printed], expected.boxes, atol=0.05)


@pytest.mark.parametrize("model", ["vfnet", "retinanet", "iou-aware-retinanet", "fcos", "atss", "yolov3", "detr"])
def test_other_detectors_export(shapes, tmp_path, model):
    varifocal.register_model("detr", example("detr")["Detr"])
    detector = varifocal.train(shapes, out=tmp_path, model=model, steps=10, **TINY)
    varifocal.export(detector, out=tmp_path / "model.onnx")  # which compares their detections
    assert varifocal.load(tmp_path / "model.onnx").card == detector.card


def test_a_wrong_graph_or_an_impossible_one_is_refused(trained, exported, tmp_path):
    detector = varifocal.load(trained)
    card = replace(detector.card, preprocessing=replace(detector.card.preprocessing, mean=(90, 90, 90)))
    with pytest.raises(ValueError, match="nothing was written"):
        export._verify(detector.network, card, exported.read_bytes())
    card = replace(card, suppression=replace(card.suppression, method="soft"))
    with pytest.raises(ValueError, match="no standard operator"):
        varifocal.export(replace(detector, card=card), out=tmp_path / "model.onnx")
