"""A model is what it says it is."""

import json
import sys
from copy import deepcopy, replace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT

import varifocal
from varifocal.inference import model_file, onnx_runner
from varifocal.inference.preprocessing import Prepared
from varifocal.inference.torch_runner import TorchRunner, default_metadata
from varifocal.models import DetectionModel, Predictions

OLD = ROOT / "tests/saved/version1/run/model.safetensors"
PHOTO = ROOT / "tests/saved" / json.loads((OLD.parents[1] / "detections.json").read_text())[0]["image"]


def test_any_changed_byte_is_noticed(tmp_path):
    path = tmp_path / "model.safetensors"
    varifocal.load(OLD).save(path)
    assert varifocal.load(path).metadata == varifocal.load(OLD).metadata
    whole = path.read_bytes()
    half = len(whole) // 2
    for damaged in whole[:half].ljust(len(whole), b"\0"), whole.replace(b"disc", b"disk"), whole[:half]:
        path.write_bytes(damaged)
        with pytest.raises(varifocal.DataError, match="checksum is wrong"):
            varifocal.load(path)


def test_weights_that_are_not_finite_are_neither_loaded_saved_nor_exported(tmp_path):
    weights = safetensors.torch.load_file(OLD)
    weights["head.regress.bias"][0] = torch.nan
    with safetensors.safe_open(OLD, "pt") as old:  # which has no checksum
        safetensors.torch.save_file(weights, tmp_path / "nan.safetensors", old.metadata())
    message = r"not finite, as in head\.regress\.bias"
    with pytest.raises(varifocal.DataError, match=message):
        varifocal.load(tmp_path / "nan.safetensors")

    detector = varifocal.load(OLD)
    detector.network.head.regress.bias.data[0] = torch.inf
    with pytest.raises(ValueError, match=message):
        detector.save(tmp_path / "model.safetensors")
    pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match=message):
        varifocal.export(detector, out=tmp_path / "model.onnx")


def test_save_and_export_replace_only_their_own_files(tmp_path):
    detector = varifocal.load(OLD)
    for _ in range(2):
        detector.save(tmp_path / "own.safetensors")
    for name in "m.safetensors", "m.onnx":
        (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError):
        detector.save(tmp_path / "m.safetensors")
    with pytest.raises(FileExistsError):
        varifocal.export(detector, out=tmp_path / "m.onnx")
    assert {path.read_text() for path in tmp_path.glob("m.*")} == {"mine"}


def test_changes_to_the_network_apply_at_once():
    detector = varifocal.load(OLD)
    assert len(detector.predict(PHOTO))
    bias = detector.network.head.classify.bias
    assert len(detector.predict(PHOTO))
    bias.data.fill_(-100)
    assert not len(detector.predict(PHOTO))


def test_a_crowd_is_not_cut_by_the_limit_on_candidates():
    class Crowd(DetectionModel):
        """160 objects, each with ten candidates."""

        def __init__(self):
            super().__init__()
            self.scores = torch.nn.Parameter(torch.linspace(0.99, 0.9, 1600))

        def detect(self, images, min_score, top_k):
            left = torch.arange(1600.0)[:top_k] // 10 * 2
            boxes = torch.stack([left, left * 0, left + 1, left * 0 + 9], 1)
            return Predictions(boxes[None], self.scores[None, :top_k], torch.zeros_like(left).long()[None])

    metadata = default_metadata(Crowd(), ["person"], 320)
    metadata = replace(metadata, postprocess=replace(metadata.postprocess, max_detections=1000))
    (found,) = TorchRunner(Crowd())([Prepared(np.zeros((32, 320, 3), np.uint8), (320, 32))], metadata, 0.5)
    assert len(found[0]) == 160


def test_export_on_a_python_without_onnxruntime_names_one_that_has_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(onnx_runner, "NEWEST_RUNTIME_PYTHON", (3, 13))
    with pytest.raises(ImportError, match=r"under Python 3\.13"):
        varifocal.export(OLD, out=tmp_path / "model.onnx")


@pytest.mark.parametrize(("loss", "centerness"), [("focal", True), ("varifocal", False), ("quality-focal", False)])
def test_an_atss_file_from_before_the_centerness_option_opens_whole(loss, centerness, tmp_path):
    options = {"backbone": "test_efficientnet", "loss": loss, "centerness": centerness}
    network = varifocal.create("atss", num_classes=1, pretrained=False, **options)
    older = deepcopy(network.architecture)
    del older.options["centerness"]
    path = tmp_path / "model.safetensors"
    path.write_bytes(model_file.encode(network, older, varifocal.Detector.from_network(network, ["a"], 64).metadata))
    torch.testing.assert_close(varifocal.load(path).network.state_dict(), network.state_dict(), rtol=0, atol=0)
