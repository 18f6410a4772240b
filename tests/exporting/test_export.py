import json
from copy import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, TINY, example, python, random_boxes
from hypothesis import given
from hypothesis import strategies as st

import varifocal
from varifocal.exporting import verification
from varifocal.inference import numpy_nms, torch_runner
from varifocal.inference.metadata import PostprocessConfig
from varifocal.models import DetectionModel, Predictions
from varifocal.models.registry import MODELS


@pytest.fixture(params=["any_size", "static"])
def exported(request):
    return request.getfixturevalue(request.param)


def test_is_one_standard_file_that_scores_as_pytorch_does(trained, exported):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert str(ROOT).encode() not in exported.read_bytes()
    ours, theirs = (varifocal.evaluate(path, trained / "data") for path in (trained, exported))
    assert abs(ours["AP"] - theirs["AP"]) < 0.001
    assert ours["F1"] == pytest.approx(theirs["F1"])


def test_runs_without_torch_or_telemetry(trained, any_size, tmp_path):
    script = """
import os, sys, varifocal
model, data, out = sys.argv[1:]
del os.environ["ORT_DISABLE_TELEMETRY"]
seen = []
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        seen.append(os.getenv("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(watch)
assert varifocal.predict(model, data + "/images/val", out=out).detections
assert varifocal.evaluate(model, data, report=out + "/report.html")["AP"] and "torch" not in sys.modules
assert set(seen) == {"1"}
"""
    python("-c", script, any_size, trained / "data", tmp_path)


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_a_file_of_each_format_version_finds_what_its_model_found(version):
    saved = ROOT / "tests/saved"
    expected = json.loads((saved / version / "detections.json").read_text())
    found = varifocal.load(saved / version / "model.onnx").predict(saved / expected[0]["image"])
    assert found.names == [each["label"] for each in expected]
    np.testing.assert_allclose(found.boxes, [each["box"] for each in expected], atol=0.01)


def test_a_model_cannot_read_other_files(static, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(static), "model.onnx", save_as_external_data=True, location="private.bin")
    with pytest.raises(varifocal.DataError, match=r"private\.bin"):
        varifocal.load("model.onnx")


def test_takes_any_batch_and_size(any_size):
    session = varifocal.load(any_size).runner.session
    for shape in (1, 3, 1, 1), (3, 3, 33, 500), (2, 3, 700, 64):
        assert session.run(None, {"images": np.zeros(shape, np.float32)})[0].shape[0] == shape[0]


def test_a_static_file_fits_other_shapes_into_its_own(trained, static):
    photo = varifocal.data.images.read_image(trained / "data/images/val/0001.jpg").pixels
    large = photo[:110].repeat(2, 0).repeat(2, 1)
    expected, found = (varifocal.load(path).predict(large) for path in (trained, static))
    assert found.names == expected.names != []
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)
    tall = varifocal.load(static).predict(photo[:, :70], threshold=0)
    assert len(tall) and tall.boxes[:, 2].max() <= 70


def test_the_json_file_is_written_but_never_over_a_strangers(trained, static, tmp_path):
    described = json.loads(static.with_suffix(".json").read_text())
    metadata = varifocal.load(trained).metadata
    assert described["classes"] == metadata.classes
    assert described["preprocessing"]["stretch"] is False
    assert described["thresholds"] == metadata.calibration.thresholds
    (tmp_path / "model.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"model\.json"):
        varifocal.export(trained, out=tmp_path / "model.onnx")
    assert (tmp_path / "model.json").read_text() == "mine"
    assert not (tmp_path / "model.onnx").exists()


def test_half_without_nms_from_the_command(run, trained, static, tmp_path):
    out = tmp_path / "model.onnx"
    assert run("export", trained, "--out", out, "--size", "192x128", "--half", "--no-nms")[0] == 0
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(out).graph.node}
    assert out.stat().st_size < 0.8 * static.stat().st_size
    half, full = (varifocal.evaluate(path, trained / "data")["AP"] for path in (out, static))
    assert half == pytest.approx(full, abs=0.005)


def untrained(model):
    """Shaken, so that its scores differ and its layers that start at zero count."""
    varifocal.register_model("detr", example("detr")["Detr"])
    network = varifocal.create(model, num_classes=3, pretrained=False, backbone="test_resnet", width=16, depth=1)
    for parameter in network.parameters():
        parameter.data[parameter < -4] = -2  # the prior of the classes, so that some pass the lowest score
        parameter.data += 0.05 * torch.randn_like(parameter)
    return varifocal.Detector.from_network(network.eval(), ["a", "b", "c"], 96)


@pytest.mark.parametrize(
    ("model", "size"),
    [(model, (90, 64)) for model in [*MODELS, "detr"] if model != "vfnet-lite"]
    + [(model, None) for model in ["vfnet", "iou-aware-retinanet", "fcos", "yolov3", "centernet", "detr"]],
    ids=str,
)
def test_other_detectors_export(tmp_path, capfd, model, size):
    detector = untrained(model)
    assert detector.network.detect(torch.randn(1, 3, 64, 96), 0.0, 100).scores.any()
    varifocal.export(detector, out=tmp_path / "model.onnx", size=size)  # which compares their detections
    assert varifocal.load(tmp_path / "model.onnx").metadata == detector.metadata
    assert capfd.readouterr().out == ""


def test_a_barely_trained_centernet_exports(shapes, tmp_path):
    """Rounding decides which of its nearly equal peaks are taken."""
    detector = varifocal.train(shapes, out=tmp_path, model="centernet", steps=1, **TINY)
    assert varifocal.export(detector, out=tmp_path / "model.onnx", size=(96, 64))["nms"]["method"] == "soft"


def test_half_refuses_features_that_would_overflow(static):
    model = onnx.load(static)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weight = next(each for each in model.graph.initializer if each.name == first.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(np.full(weight.dims, 100, np.float32), weight.name))
    with pytest.raises(ValueError, match="too large for float16"):
        verification.check_fits_half(model, varifocal.load(static).metadata, (192, 128))


class Listed(DetectionModel):
    """Each column of the image is a candidate: a box in red, a score in green and a label in blue."""

    mean = 0, 0, 0
    std = 1, 1, 1

    def __init__(self):
        super().__init__()
        self.one = torch.nn.Parameter(torch.ones(()))

    def loss(self, images, targets):
        raise NotImplementedError

    def detect(self, images, min_score, top_k):
        boxes = images[:, 0, :4].mT * self.one
        return Predictions(boxes, images[:, 1, 0] / 255, (images[:, 2, 0] > 127).long())


@pytest.mark.parametrize(("method", "vote"), [("greedy", True), ("soft", True), ("soft", False), ("none", False)])
def test_nms_in_the_graph_and_in_numpy_is_that_of_pytorch(tmp_path, method, vote):
    settings = PostprocessConfig(method, 0.55, 0.1, max_detections=20, vote=vote)
    detector = varifocal.Detector.from_network(Listed(), ["a", "b"], 96)
    detector = replace(detector, metadata=replace(detector.metadata, postprocess=settings))
    varifocal.export(detector, out=tmp_path / "model.onnx")
    session = varifocal.load(tmp_path / "model.onnx").runner.session

    @given(st.integers(0, 1000), st.lists(st.integers(0, 96), min_size=1, max_size=3))
    def check(seed, counts):
        torch.manual_seed(seed)
        images = torch.zeros(len(counts), 3, 96, 96)
        for image, count in zip(images, counts):
            image[0, :4, :count] = random_boxes(count, extent=30, smallest=20, largest=60).T
            image[1:, 0, :count] = 255 * torch.rand(2, count)
        outputs = session.run(None, {"images": images.numpy()})
        for index, columns in enumerate(zip(*detector.network.detect(images, 0, 0)[:3])):
            passing = columns[1] > settings.min_score
            candidates = [column[passing].numpy(force=True) for column in columns]
            _, expected = torch_runner.suppress(torch_runner.Candidates(*candidates), settings)
            from_graph = [output[index][outputs[2][index] >= 0] for output in outputs]
            for found in from_graph, numpy_nms.suppress(candidates, settings):
                for ours, theirs in zip(found, expected):
                    np.testing.assert_allclose(ours, theirs, atol=1e-3)

    check()


def test_a_wrong_graph_or_an_impossible_one_is_refused(trained, static, tmp_path):
    detector = varifocal.load(trained)
    metadata = replace(detector.metadata, preprocessing=replace(detector.metadata.preprocessing, mean=(90, 90, 90)))
    with pytest.raises(ValueError, match="nothing was written"):
        verification.verify(detector.network, metadata, varifocal.load(static).runner)
    metadata = replace(metadata, postprocess=replace(metadata.postprocess, method="iou-guided"))
    with pytest.raises(ValueError, match="no standard operator"):
        varifocal.export(replace(detector, metadata=metadata), out=tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size 640x", "such as 640x480"),
        ("--size 16x640", "from 32"),
        ("--size 640x99999", "to 8192"),
        ("--half --int8 data", "not both"),
        ("--int8 missing", "missing"),
    ],
)
def test_bad_options_are_named(run, trained, tmp_path, options, message):
    status, _ = run("export", trained, "--out", tmp_path / "model.onnx", *options.split())
    assert message in status
    assert not (tmp_path / "model.onnx").exists()
