"""Tests on a device that computes on the CPU. It patches PyTorch for good, so `test_devices.py` runs them apart."""

import math
import os
import runpy

import pytest
import torch
from helpers import SHARED, TINY, assert_near, random_boxes
from test_assign import ANCHORS, GRID, LOGITS, PREDICTED, RANGES

import varifocal
from varifocal import assign, devices
from varifocal.assign import Truth, matching
from varifocal.demo import generate
from varifocal.inference.preprocessing import Prepared
from varifocal.inference.torch_runner import TorchRunner, default_metadata
from varifocal.models.registry import MODELS
from varifocal.training import run_folder
from varifocal.training.muon import Muon
from varifocal.training.processes import init_distributed
from varifocal.training.state import TrainState

DEVICE = os.environ["SIMULATED_DEVICE"]
QUICK = TINY | {"size": 64, "batch_size": 2, "steps": 1, "device": DEVICE}
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="concerns CUDA")


@pytest.fixture(scope="session", autouse=True)
def log():
    simulate = runpy.run_path(SHARED / "tools/simulated_device.py")["simulate"]
    with simulate(DEVICE, tf32=True) as log:
        yield log


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    generate(folder, {"train": 16, "val": 1})
    return folder


@only_cuda
def test_a_default_step_waits_twice_and_uploads_pinned_bytes(log, few, tmp_path, monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.dtype) or tensor)
    steps = []

    def count(event):
        if event.kind == "step":
            steps.append((log.syncs.total(), log.launches.total(), log.uploaded))
        log.reset()

    monkeypatch.setattr("varifocal.training.checkpoints.Checkpointer.due", lambda *_: False)
    options = {"size": 64, "batch_size": 4, "steps": 3, "pretrained": False, "report": False}
    varifocal.train(few, out=tmp_path, callbacks=[count], **options)
    waits, operators, uploaded = steps[-1]
    assert waits <= 2 and 500 < operators <= 1500, steps
    assert torch.uint8 in pinned and uploaded < 2 * 4 * 64 * 64 * 3


@pytest.mark.parametrize("model", MODELS)
def test_every_detector_trains_and_predicts(model, few, tmp_path):
    detector = varifocal.train(few, out=tmp_path, model=model, **QUICK)
    assert detector.runner.device.type == DEVICE
    assert run_folder.read_checkpoint(tmp_path)[1].history.skipped_steps == 0
    assert varifocal.evaluate(detector, few, split="val")["AP"] >= 0

    with torch.no_grad():
        for layer, _ in detector.network.class_layers():
            layer.bias += 4  # so that there is something to find
    detector.save(tmp_path / "bold.safetensors")
    loaded = [varifocal.load(tmp_path / "bold.safetensors", device=device) for device in (DEVICE, "cpu")]
    scores = [each.predict(few / "images/val/0000.jpg", threshold=0, max_detections=3).scores for each in loaded]
    assert len(scores[0]) == 3
    assert_near(*scores, 0.02)


@only_cuda
def test_a_model_on_a_gpu_with_tf32_exports(few, tmp_path):
    pytest.importorskip("onnxruntime")
    detector = varifocal.train(few, out=tmp_path, **QUICK)
    varifocal.export(detector, out=tmp_path / "model.onnx")
    assert varifocal.load(tmp_path / "model.onnx").classes == detector.classes
    assert detector.runner.device.type == "cuda"


def assigned(rule, truth, device):
    anchors, logits, predicted, ranges = (tensor.to(device) for tensor in (ANCHORS, LOGITS, PREDICTED, RANGES))
    arguments = {
        "atss": (anchors, GRID.level_sizes()),
        "max_iou": (GRID.squares(3).to(device),),
        "fcos": (anchors, ranges),
        "task_aligned": (anchors, logits, predicted),
    }
    truth = truth.to(device)
    return lambda: getattr(assign, rule)(*arguments[rule], truth)


@pytest.mark.parametrize("rule", ["atss", "max_iou", "fcos", "task_aligned"])
@pytest.mark.parametrize(("counts", "pairs"), [((0, 0), 10**6), ((9, 0), 10**6), ((12, 7), 50)])
def test_assigners_give_the_cpus_result_with_no_wait(log, monkeypatch, rule, counts, pairs):
    monkeypatch.setattr(matching, "PAIRS_AT_ONCE", pairs)
    boxes = [random_boxes(count, 40, 1, 25) for count in counts]
    crowds = [random_boxes(count % 2, 20, 20, 40) for count in counts]
    truth = Truth.of(boxes, [torch.randint(3, (count,)) for count in counts], crowds=crowds)
    on_device = assigned(rule, truth, DEVICE)
    log.reset()
    matched = on_device()
    assert not log.syncs
    assert torch.equal(matched.cpu(), assigned(rule, truth, "cpu")())


def test_a_pile_of_equal_objects_is_covered():
    pile = torch.tensor([[70.0, 9, 75, 14]] * 30)
    truth = Truth.of([pile[:11], pile], [torch.zeros(11), torch.zeros(30)])
    first, second = assigned("atss", truth, DEVICE)().tolist()
    assert set(first) == {-1, *range(11)} and set(second) == {-1, *range(11, 41)}


def test_muons_padded_batches_give_the_cpus_result():
    shapes = (40, 32, 3, 3), (64, 32, 1, 1), (32, 48), (130, 140), (200, 33)
    grads = [torch.randn(shape) for shape in shapes]
    results = []
    for device in "cpu", DEVICE:
        weights = [torch.ones(shape, device=device) for shape in shapes]
        for weight, grad in zip(weights, grads):
            weight.grad = grad.to(device)
        muon = Muon([{"params": weights, "lr": 1.0, "weight_decay": 0.1}])
        muon.dtype = torch.float32
        muon.step()
        results.append(weights)
    for expected, actual in zip(*results):
        assert_near(actual, expected, 1e-4)


def test_images_are_normalised_as_on_the_cpu():
    network = varifocal.create("fcos", backbone="test_resnet", num_classes=1, pretrained=False, width=16)
    metadata = default_metadata(network, ["a"], 64)
    sizes = (64, 40), (20, 33)
    batch = [Prepared(torch.randint(256, (*size[::-1], 3), dtype=torch.uint8).numpy(), size) for size in sizes]
    expected = TorchRunner(network).images(batch, metadata)
    assert_near(TorchRunner(network.to(DEVICE)).images(batch, metadata), expected, 1e-6)


@only_cuda
@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "float32"), ((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_precision_follows_the_gpu(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    assert devices.best_precision(torch.device("cuda")) == precision


@only_cuda
def test_a_network_that_overflows_float16_goes_on_in_float32(few, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr("varifocal.training.trainer.MAX_BAD_STEPS", 2)
    forward = TrainState._forward

    def overflowing(state, batch):
        factor = math.inf if state.precision == "float16" else 1
        return {name: term * factor for name, term in forward(state, batch).items()}

    monkeypatch.setattr(TrainState, "_forward", overflowing)
    varifocal.train(few, out=tmp_path, **QUICK | {"steps": 3})
    assert "goes on in float32" in capsys.readouterr().err
    assert run_folder.read_checkpoint(tmp_path)[1].history.skipped_steps == 2


@only_cuda
def test_a_gpu_without_kernels_is_passed_over(monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.Tensor, "add", fail)
    assert devices.choose_device().type == "cpu" and "no kernel image" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"cuda cannot be used.*no kernel image"):
        devices.choose_device("cuda")


@only_cuda
def test_a_process_touches_only_its_own_gpu(monkeypatch):
    touched = []
    monkeypatch.setattr(devices, "_fault_of", lambda name: touched.append(str(name)))
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 4}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with init_distributed(None) as processes:
        assert touched == [str(processes.device)] == ["cuda:3"]


@only_cuda
def test_the_batch_fits_the_memory(few, tmp_path, monkeypatch):
    class Planned(Exception):
        pass

    def stop(self, network, settings, processes):
        raise Planned(settings.batch_size)

    monkeypatch.setattr(TrainState, "__init__", stop)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda *_: 0)
    batch_sizes = []
    for free in 0.1e9, 1.2e9, 24e9:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_, free=free: (free, 24e9))
        with pytest.raises(Planned) as planned:
            varifocal.train(few, out=tmp_path, size=640, pretrained=False)
        batch_sizes += planned.value.args
    assert 2 == batch_sizes[0] < batch_sizes[1] < batch_sizes[2] == 16
