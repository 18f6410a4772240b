"""Every command, format and detector on usual inputs and on far larger ones, to show how each grows.

python benchmarks/scale.py [formats] [scoring] [detectors] [photos] [commands]
"""

import contextlib
import copy
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from other_operators import random_boxes
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import describe, heading, race, ratio, row
from torch.utils._pytree import tree_leaves
from torchvision.models.detection import fcos_resnet50_fpn

import varifocal
from varifocal.assign import Truth
from varifocal.demo import generate
from varifocal.inference.torch_runner import TorchRunner, default_metadata
from varifocal.models.registry import MODELS

BARE_EXPORT = """
import torch, varifocal
network, free = varifocal.load("run").network, torch.export.Dim.DYNAMIC
class Bare(torch.nn.Module):
    def forward(self, images):
        return self.network(images)[:2]
(bare := Bare().eval()).network = network
torch.onnx.export(bare, (torch.zeros(2, 3, 384, 640),), "bare.onnx", dynamic_shapes=({0: free, 2: free, 3: free},))
"""


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    with contextlib.redirect_stdout(None):
        function(*arguments, **options)
    return time.perf_counter() - start


def generate_coco(folder, images, *, objects=7, detections=20, categories=80, side=64, in_folder=10**9):
    """Tiny pictures, so that the labels' cost shows. Each folder has the same names, as the frames of videos do."""
    rng = np.random.default_rng(0)
    owners = np.arange(objects * images) // objects
    names = [f"{image // in_folder}/{image % in_folder}.jpg" for image in range(images)]
    Image.new("RGB", (side, side)).save(picture := io.BytesIO(), "JPEG")
    for name in names:
        (path := folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture.getvalue() + name.encode())
    sized = (rng.random((len(owners), 4)) * [side - 26, side - 26, 20, 20] + 3).round(2)
    classes = rng.integers(categories, size=len(owners))
    truth = [
        {"id": i + 1, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for i, (image, label, box) in enumerate(zip(owners.tolist(), classes.tolist(), sized.tolist()))
    ]
    document = {
        "info": {},
        "images": [{"id": i, "file_name": name, "width": side, "height": side} for i, name in enumerate(names)],
        "annotations": truth,
        "categories": [{"id": i, "name": f"class {i}"} for i in range(categories)],
    }
    near = rng.integers(len(truth), size=detections * images)
    results = [
        {"image_id": truth[i]["image_id"], "category_id": truth[i]["category_id"], "bbox": box, "score": score}
        for i, box, score in zip(
            near, (sized[near] + 2 * rng.random((len(near), 4))).tolist(), rng.random(len(near)).tolist()
        )
    ]
    (folder / "labels.json").write_bytes(msgspec.json.encode(document))
    (folder / "results.json").write_bytes(msgspec.json.encode(results))


def pycocotools_evaluate(folder, limit):
    truth = COCO(folder / "labels.json")
    evaluation = COCOeval(truth, truth.loadRes(str(folder / "results.json")), "bbox")
    evaluation.params.maxDets[-1] = limit
    evaluation.evaluate()
    evaluation.accumulate()


def time_formats(scratch):
    columns = []
    for images in 5_000, 50_000:
        generate_coco(source := scratch / f"source{images}", images)
        bound = seconds(lambda s=source: [Image.open(path).close() for path in s.rglob("*.jpg")])
        times = {"Lower bound: Pillow opens each picture": bound}
        for name in "coco", "voc", "yolo", "csv":
            out = scratch / f"{name}{images}"
            times[f"`convert` to {name}"] = seconds(varifocal.convert, source, to=name, out=out)
            times[f"`load_dataset`, {name}"] = seconds(varifocal.load_dataset, out)
        times["`check`, which decodes each picture"] = seconds(varifocal.check, source)
        generate_coco(videos := scratch / f"videos{images}", images, in_folder=50)
        times["`load_dataset`, coco, in folders of 50 frames"] = seconds(varifocal.load_dataset, videos)
        times["`evaluate` a results file"] = seconds(varifocal.evaluate, source / "results.json", source)
        columns.append(times)
    heading("Data sets", "Job", "5,000 images, s", "50,000 images, s")
    for job in columns[0]:
        row(job, *(times[job] for times in columns))


def time_scoring(scratch):
    heading("Scoring a results file", "Data", "Seconds", "vs pycocotools", "With `--report`, s")
    for name, shape in {
        "2,000 images, 80 classes": {"images": 2000},
        "2,000 images, 1,203 classes": {"images": 2000, "categories": 1203},
        "50 images of 1,000 objects": {"images": 50, "objects": 1000, "detections": 1500, "categories": 5, "side": 640},
    }.items():
        generate_coco(folder := scratch / name, **shape)
        ours = partial(varifocal.evaluate, folder / "results.json", folder)
        ours(report=scratch / "report.html")  # imports
        theirs = seconds(pycocotools_evaluate, folder, ours()["max_detections"])
        row(name, alone := seconds(ours), ratio(theirs, alone), seconds(ours, report=scratch / "report.html"))


def untrained(model, classes, size):
    network = varifocal.create(model, backbone="mobilenetv4_conv_small", num_classes=classes, pretrained=False)
    return varifocal.Detector(TorchRunner(network), default_metadata(network, [*map(str, range(classes))], size))


def time_detectors(_):
    columns = "Train, 3 classes, 10 objects", "1,000 objects", "1,203 classes", "Predict, 3 classes", "1,203 classes"
    heading("Detectors on mobilenetv4_conv_small, ms for one 512x384 image, and the lower bound", "Model", *columns)
    images = torch.randn(1, 3, 384, 512)
    pixels = np.random.default_rng(0).integers(0, 256, (384, 512, 3), np.uint8)

    def step(detector, objects):
        truth = Truth.of([random_boxes(objects, (512, 384))], [torch.randint(len(detector.classes), (objects,))])
        return lambda: sum(detector.runner.network(images, truth).values()).backward()

    def bare_step(detector):
        outputs = tree_leaves(detector.runner.network(images))
        sum(each.sum() for each in outputs if getattr(each, "requires_grad", False)).backward()

    for model in MODELS:
        few = untrained(model, 3, 512)
        many = untrained(model, 1203, 512)
        calls = step(few, 10), step(few, 1000), step(many, 10), *(partial(d.predict, pixels) for d in (few, many))
        bare_calls = [partial(bare_step, detector) for detector in (few, few, many)]
        bare_calls += [
            partial(torch.inference_mode()(copy.deepcopy(d.runner.network).eval()), images) for d in (few, many)
        ]
        times = race([*calls, *bare_calls], "cpu", seconds=0.1, rounds=5)
        row(f"`{model}`", *(f"{ours:.0f} ({bound:.0f})" for ours, bound in zip(times, times[len(calls) :])))


def time_photos(scratch):
    heading("Photographs, at size 512", "Megapixels", "Predict, ms", "Pillow decodes it, ms", "With `tile=512`, ms")
    detector = untrained("vfnet-lite", 3, 512)
    texture = np.random.default_rng(0).integers(0, 256, (300, 450, 3), "u1")
    for size in (1920, 1280), (6000, 4000):
        Image.fromarray(texture).resize(size).save(path := scratch / "photo.jpg", quality=90)
        predict = partial(detector.predict, path)
        times = race([predict, lambda p=path: Image.open(p).load(), partial(predict, tile=512)], "cpu", rounds=1)
        row(size[0] * size[1] / 1e6, *map(round, times))


def time_commands(scratch):
    def run(folder, *arguments):
        return seconds(subprocess.run, [sys.executable, *arguments], cwd=folder, check=True, capture_output=True)

    small, large = scratch / "small", scratch / "large"
    generate(small / "data", {"train": 200, "val": 100})
    generate(large / "data", {"train": 2000, "val": 1000})
    torch.save(fcos_resnet50_fpn(weights=None, weights_backbone=None).state_dict(), small / "fcos.pth")
    heading("Commands, from start to exit", "Command", "300 small pictures, s", "3,000, s")
    bound = min(run(small, "-c", "import timm") for _ in range(2))  # the first fills the disk cache
    row("Lower bound for those that need PyTorch: `import timm`", bound)
    for line in "--help", "import fcos.pth --out fcos.safetensors":
        row(f"`{line}`", run(small, "-m", "varifocal", *line.split()))
    for line in (
        "check data",
        "convert data --to coco --out coco",
        "train data --out run --steps 10",
        "evaluate run data",
        "predict run data/images/val --out found",
        "compare data --out study --losses focal,varifocal --seeds 1 --steps 10",
        "export run --out model.onnx",
        "predict model.onnx data/images/val --out found",
    ):
        row(f"`{line}`", *(run(folder, "-m", "varifocal", *line.split()) for folder in (small, large)))
    row("`torch.onnx.export` of that network alone", run(small, "-c", BARE_EXPORT))


if __name__ == "__main__":
    jobs = time_formats, time_scoring, time_detectors, time_photos, time_commands
    parts = {job.__name__.removeprefix("time_"): job for job in jobs}
    torch.manual_seed(0)
    describe("cpu")
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))
