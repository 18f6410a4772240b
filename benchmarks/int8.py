"""An int8 export beside the float32 one: validation AP, and time in ONNX Runtime on one thread.

    python benchmarks/int8.py MODEL DATA

AP is that of the files for any size. Both are timed on the same images, with NMS.
"""

import sys
import tempfile
from pathlib import Path

import torch
from timing import describe, heading, race, row

import varifocal
from varifocal.exporting.quantizing import read_samples
from varifocal.inference.onnx_runner import optional, session_options


def runner(path, images):
    options = session_options()
    options.intra_op_num_threads = 1
    session = optional("onnxruntime").InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: [session.run(None, {"images": image}) for image in images]


def main(model, data, scratch):
    describe("cpu")
    detector = varifocal.load(model, device="cpu")
    varifocal.export(detector, out=scratch / "float32.onnx")
    figures = varifocal.export(detector, out=scratch / "int8.onnx", int8=data)["int8"]
    images = read_samples(data, None, detector.metadata, None).calibration[:8]
    contenders = [runner(scratch / f"{name}.onnx", images) for name in ("float32", "int8")]
    full_time, int8_time = (each / len(images) for each in race(contenders, "cpu", seconds=6, rounds=9))

    vnni = [name for name, has in torch.cpu.get_capabilities().items() if "vnni" in name and has]
    heading(f"VNNI: {', '.join(vnni) or 'none'}", "Precision", "Layers in int8", "Val AP", "ms an image", "Ratio")
    row("float32", "0", f"{100 * figures['float32_AP']:.1f}", full_time, "1.00x")
    layers = f"{figures['int8_layers']} of {figures['int8_layers'] + figures['float_layers']}"
    row("int8", layers, f"{100 * figures['AP']:.1f}", int8_time, f"{full_time / int8_time:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], sys.argv[2], Path(folder))
