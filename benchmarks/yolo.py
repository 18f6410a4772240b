"""An exported model beside YOLO26n, in ONNX Runtime on one thread and the same pixels.

    pip install --no-deps --target peer ultralytics polars psutil requests ultralytics-thop
    PYTHONPATH=peer python benchmarks/yolo.py MODEL.safetensors FOLDER_OF_IMAGES

Ultralytics is under the AGPL, so it is installed apart. YOLO26n gets random weights and as many classes as our model.
It needs no NMS; our time includes normalisation, NMS and box voting.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import describe, heading, race, row

import varifocal
from varifocal.inference.onnx_runner import optional, session_options

onnxruntime = optional("onnxruntime")  # with its telemetry off

SIZES = (480, 384), (640, 640)


def export_yolo(num_classes, size, path):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo26n.yaml", nc=num_classes, verbose=False).eval()
    model.end2end = True
    model.fuse(verbose=False)
    model.model[-1].export = True
    model.model[-1].format = "onnx"
    example = torch.rand(1, 3, size[1], size[0])
    model(example)  # it lays out its anchors on the first call
    torch.onnx.export(model, (example,), path, external_data=False, verbose=False)


def runner(path, images):
    options = session_options()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda: [session.run(None, {name: image}) for image in images]


def main(model, photos, scratch):
    describe("cpu")
    num_classes = len(varifocal.load(model).classes)
    varifocal.export(model, out=scratch / "any-size.onnx")
    heading(f"ONNX Runtime {onnxruntime.__version__}, one thread", "Size", "Model", "ms an image", "Ratio")
    for width, height in SIZES:
        pixels = [Image.open(path).convert("RGB").resize((width, height)) for path in photos]
        images = [np.ascontiguousarray(np.asarray(each).transpose(2, 0, 1)[None], np.float32) for each in pixels]
        export_yolo(num_classes, (width, height), scratch / "yolo.onnx")
        varifocal.export(model, out=scratch / f"{width}.onnx", size=(width, height))
        contenders = {
            "YOLO26n": runner(scratch / "yolo.onnx", [image / 255 for image in images]),
            "ours, for any size": runner(scratch / "any-size.onnx", images),
            "ours, for this size": runner(scratch / f"{width}.onnx", images),
        }
        times = race(contenders.values(), "cpu", seconds=12, rounds=11)
        for name, milliseconds in zip(contenders, times):
            row(f"{width}x{height}", name, milliseconds / len(images), f"{times[0] / milliseconds:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], sorted(Path(sys.argv[2]).glob("*.jpg"))[:10], Path(folder))
