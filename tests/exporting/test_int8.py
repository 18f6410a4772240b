import json

import numpy as np
import onnx
import pytest

import varifocal
from varifocal.exporting import quantizing
from varifocal.exporting.layers import constants_of, inner_convolutions


@pytest.fixture(scope="module")
def samples(trained):
    samples = quantizing.read_samples(trained / "data", None, varifocal.load(trained).metadata, (192, 128))
    return samples._replace(calibration=samples.calibration[:16])


def test_the_file_is_small_and_scores_as_it_says(run, trained, static, tmp_path):
    out = tmp_path / "model.onnx"
    status, printed = run("export", trained, "--out", out, "--size", "192x128", "--int8", trained / "data")
    assert status == 0
    onnx.checker.check_model(onnx.load(out))
    assert out.stat().st_size < 0.7 * static.stat().st_size
    int8, full = (varifocal.evaluate(path, trained / "data")["AP"] for path in (out, static))
    figures = json.loads(out.with_suffix(".json").read_text())["int8"]
    assert (figures["AP"], figures["float32_AP"]) == pytest.approx((int8, full))
    assert int8 >= full - 0.01
    assert f"{100 * int8:.1f}" in printed


def with_a_fragile_layer(path):
    """The same function, but half of one layer's channels are so large that 8 bits leave nothing for the rest."""
    model = onnx.load(path)
    constants = constants_of(model.graph)
    producers = {node.output[0]: node for node in model.graph.node}
    dense = [node for node in inner_convolutions(model.graph)[1:] if constants[node.input[1]].shape[1] > 1]
    second = next(node for node in reversed(dense) if producers[node.input[0]].op_type == "Conv")
    first = producers[second.input[0]]
    factors = np.ones(len(constants[first.input[1]]), np.float32)
    factors[::2] = 1e4
    constants[first.input[1]] = constants[first.input[1]] * factors[:, None, None, None]
    constants[second.input[1]] = constants[second.input[1]] / factors[:, None, None]
    for initializer in model.graph.initializer:
        initializer.CopyFrom(onnx.numpy_helper.from_array(constants[initializer.name], initializer.name))
    return model, second.output[0]


def test_sensitive_layers_stay_in_float(static, samples, capsys):
    model, fragile = with_a_fragile_layer(static)
    quantized, figures = quantizing.quantize(model, varifocal.load(static).metadata, samples, has_nms=True)
    assert "AP falls" in capsys.readouterr().err
    assert figures["AP"] >= figures["float32_AP"] - 0.01
    (layer,) = [node for node in quantized.graph.node if node.output[0] == fragile]
    assert constants_of(quantized.graph)[layer.input[1]].dtype == np.float32


def test_a_file_that_loses_much_is_refused(static, samples, monkeypatch):
    monkeypatch.setattr(quantizing, "FLOAT_SHARES", [0.1])
    blank = samples._replace(calibration=[np.full_like(samples.calibration[0], 115)])
    with pytest.raises(ValueError, match="nothing was written: int8 lowers AP"):
        quantizing.quantize(onnx.load(static), varifocal.load(static).metadata, blank, has_nms=True)


def test_data_that_cannot_show_a_loss_is_refused(static, samples):
    unrelated = samples._replace(classes=[f"other {name}" for name in samples.classes])
    with pytest.raises(ValueError, match="too low to show"):
        quantizing.quantize(onnx.load(static), varifocal.load(static).metadata, unrelated, has_nms=True)
