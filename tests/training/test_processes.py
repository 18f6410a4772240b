"""Two Gloo processes on loopback. Run as a script, this file is their job."""

import json
import os
import sys

import pytest
import torch
from helpers import ROOT, assert_near, python, random_boxes

import varifocal
from varifocal.assign import Truth
from varifocal.training.batches import Batch
from varifocal.training.processes import Processes, init_distributed
from varifocal.training.settings import Settings
from varifocal.training.state import TrainState

CASES = [(model, None) for model in ("vfnet-lite", "vfnet", "fcos", "yolov3")] + [("retinanet", "balanced-ce")]


def gradients(processes, model, loss, counts):
    torch.manual_seed(0)
    network = varifocal.create(
        model, backbone="test_resnet", num_classes=2, pretrained=False, loss=loss, width=16
    ).double()
    pixels = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)
    boxes = [random_boxes(count, 30, 8, 30) for count in counts]
    own = slice(processes.rank, None, processes.world_size)
    state = TrainState(network, Settings(precision="float32"), processes)
    network.eval()
    truth = Truth.of(boxes[own], [torch.arange(len(each)) % 2 for each in boxes[own]])
    tables = torch.linspace(-2, 2, 256)[:, None].repeat(2, 1, 3)
    state.gradients([Batch(pixels[own], tables[own], torch.tensor([[0, 0, 96, 64]] * 2)[own], truth, [])])
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad])


def torchrun(*arguments):
    if sys.platform == "win32":
        pytest.skip("torchrun asks for libuv, which PyTorch's Windows build lacks")
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return python(
        "-m",
        "torch.distributed.run",
        *options,
        *arguments,
        PYTHONPATH=os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]),
        timeout=400,
        GLOO_SOCKET_IFNAME=loopback,
    )


def all_gradients(processes):
    return [gradients(processes, *case, counts) for case in CASES for counts in [(3, 1), (1, 0), (0, 0)]]


def test_two_processes_give_the_gradients_of_one(tmp_path):
    torchrun(__file__, tmp_path / "gradients.pt")
    for pair in zip(torch.load(tmp_path / "gradients.pt"), all_gradients(Processes(torch.device("cpu"))), strict=True):
        assert_near(*pair, 1e-6)


def test_a_run_bounded_by_time_ends_together_and_counts_each_image_once(trained, tmp_path):
    options = ["--minutes", "0.05", "--device", "cpu", "--accumulate", "2", "--size", "192", "--lr", "1e-9"]
    result = torchrun("-m", "varifocal", "train", trained / "data", "--out", tmp_path, "--init", trained, *options)
    best = json.loads((tmp_path / "metrics.json").read_text())["best"]
    assert result.stdout.count("The model is") == 1 and "in 2 processes" in result.stderr
    sample = varifocal.load_dataset(trained / "data").splits["val"].sample(best["images"])
    detector = varifocal.load(tmp_path)
    alone = varifocal.evaluation.evaluate.score_detector(detector, detector.classes, sample, "val")
    assert abs(alone.figures["AP"] - best["AP"]) < 1e-3 < best["AP"]


if __name__ == "__main__":
    with init_distributed("cpu") as both:
        result = all_gradients(both)
        if both.is_main_process:
            torch.save(result, sys.argv[1])
