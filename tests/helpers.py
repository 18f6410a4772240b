import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("VARIFOCAL_SHARED", ROOT.parent / "shared"))
TINY = {"backbone": "test_resnet", "pretrained": False, "size": 96, "width": 16, "report": False}

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def python(*arguments, check=True, timeout=300, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=timeout)
    assert not check or result.returncode == 0, result.stderr
    return result


@cache
def example(name):
    """The names that a file in `examples` defines."""
    return runpy.run_path(ROOT / f"examples/{name}.py")


def assert_near(actual, expected, tolerance):
    """The largest error, relative to the largest expected value."""
    actual = torch.as_tensor(actual).detach().cpu().double()
    expected = torch.as_tensor(expected).detach().double()
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def random_boxes(count, extent=200.0, smallest=4.0, largest=80.0):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + smallest + torch.rand(count, 2) * (largest - smallest)], 1)


def plain_iou(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if union else 0


def write_image(path, size=(100, 50), **options):
    """Noise that depends on the path, so that no two files are the same image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(os.fsencode(path))).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def batches_of(split, size, transform=None, **settings):
    """With values from 0 to 1."""
    from varifocal.inference.metadata import ModelMetadata, PostprocessConfig, Preprocessing
    from varifocal.training.batches import Batches
    from varifocal.training.settings import Settings

    labels = range(split.labels.max() + 1)
    preprocessing = Preprocessing(size, (0,) * 3, (255,) * 3, stretch=settings.get("stretch", False))
    metadata = ModelMetadata([*map(str, labels)], [*labels], preprocessing, PostprocessConfig("greedy", 0.5, 0.05))
    return Batches(split, metadata, Settings(**settings), transform)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
