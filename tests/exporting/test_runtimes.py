"""The programs in the manual, as written, against PyTorch."""

import json
import re
import shutil
import subprocess
import sys
from copy import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from helpers import ROOT

import varifocal
from varifocal.inference.preprocessing import resized

# Those of TensorRT 10.15's list that a detector may need.
TENSORRT_OPERATORS = """
Add AveragePool Cast Clip Concat Conv Div Equal Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater
Identity LayerNormalization MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression Pad ReduceMin ReduceSum Relu Reshape
Resize ScatterND Sigmoid Slice Split Squeeze Sub TopK Transpose Unsqueeze Where
"""

NODE_PROGRAM = """
import { readFileSync } from "node:fs";
import { load } from "./detect.mjs";
const detect = await load(readFileSync("model.onnx"), JSON.parse(readFileSync("model.json")));
console.log(JSON.stringify(await detect({ data: readFileSync("photo.rgba"), width: 192, height: 120 })));
"""


def program(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / f"docs/export-{page}.md").read_text("utf-8"), re.S)[1]


@pytest.fixture
def expected(trained, tmp_path, monkeypatch):
    """What PyTorch finds in photo.jpg, which needs both resizing and padding."""
    monkeypatch.chdir(tmp_path)
    photo = cv2.imread(trained / "data/images/val/0001.jpg")
    # The programs clip boxes to the image after voting, and we before, so objects are kept from the padded edges.
    photo = cv2.copyMakeBorder(photo, 0, 22, 0, 48, cv2.BORDER_CONSTANT, value=cv2.mean(photo))
    cv2.imwrite("photo.jpg", cv2.resize(photo, (576, 360)))
    return varifocal.load(trained).predict("photo.jpg")


def printed_by(page):
    rows = []
    exec(program(page, "python"), {"print": lambda *row: rows.append(row)})
    return rows


def copy_here(model):
    shutil.copy(model, ".")
    shutil.copy(model.with_suffix(".json"), ".")


def assert_same(rows, expected):
    assert [row[0] for row in rows] == expected.names != []
    np.testing.assert_allclose([row[1] for row in rows], expected.scores, atol=1e-4)
    np.testing.assert_allclose([row[2:] for row in rows], expected.boxes, atol=0.05)


@pytest.mark.parametrize(
    ("page", "file"),
    [("onnxruntime", "any_size"), ("onnxruntime", "static"), ("openvino", "static"), ("opencv", "static")],
)
def test_in_python(request, monkeypatch, expected, page, file):
    if page == "openvino":
        monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
        pytest.importorskip("openvino")
    copy_here(request.getfixturevalue(file))
    assert_same(printed_by(page), expected)

    model = json.loads(Path("model.json").read_text())
    model["preprocessing"]["stretch"] = True
    Path("model.json").write_text(json.dumps(model))
    detector = varifocal.load("model.onnx")
    metadata = replace(detector.metadata, preprocessing=replace(detector.metadata.preprocessing, stretch=True))
    assert_same(printed_by(page), replace(detector, metadata=metadata).predict("photo.jpg"))


def test_in_node(static, expected, tmp_path):
    if not shutil.which("node") or not (ROOT / "node_modules/onnxruntime-web").is_dir():
        pytest.skip("needs Node.js and `npm install --no-save onnxruntime-web`")
    copy_here(static)
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    (tmp_path / "detect.mjs").write_text(program("browser", "js"))
    cv2.cvtColor(resized(cv2.imread("photo.jpg"), (192, 120)), cv2.COLOR_BGR2RGBA).tofile("photo.rgba")
    printed = subprocess.check_output(["node", "--input-type=module", "-e", NODE_PROGRAM], timeout=120)
    rows = [(each["name"], each["score"], *np.multiply(each["box"], 3)) for each in json.loads(printed)]
    assert_same(rows, expected)


def test_no_coordinate_reaches_a_layer_that_openvino_may_run_in_bfloat16(static):
    """It lowers the precision of matrix products and of all before them. Points come from large constants."""
    graph = onnx.load(static).graph
    lowered = set()
    for node in reversed(graph.node):
        if node.op_type in ("Conv", "Gemm", "MatMul") or lowered.intersection(node.output):
            lowered.update(node.input)
    floats = [each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT and each.name != "mean"]
    points = [each.name for each in floats if onnx.numpy_helper.to_array(each).max() > 100]
    assert len(points) > 1 and lowered.isdisjoint(points)


def test_the_operators_are_on_tensorrts_list(static):
    nodes = onnx.load(static).graph.node
    assert {node.op_type for node in nodes} <= set(TENSORRT_OPERATORS.split())
    assert all(each.i for node in nodes for each in node.attribute if each.name == "sorted")
