import math
import os
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, TINY, assert_near, python

import varifocal
from varifocal.training import checkpoints, muon
from varifocal.training.processes import Processes
from varifocal.training.run_folder import History
from varifocal.training.settings import Settings
from varifocal.training.state import TrainState


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_on_a_simulated_device(shared, device):
    if torch.accelerator.is_available():
        pytest.skip("the simulator takes the place of a real device")
    tests = ROOT / "tests/on_simulated_device.py"
    result = python("-m", "pytest", "-q", "--tb=short", tests, check=False, timeout=900, SIMULATED_DEVICE=device)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("seconds_to_write", [0.01, 0.3, 20])
def test_checkpoints_take_little_of_a_fast_run(monkeypatch, tmp_path, seconds_to_write):
    history = History()
    saved_at = []

    def write(*_):
        saved_at.append(history.seconds)
        history.seconds += seconds_to_write

    monkeypatch.setattr(checkpoints.run_folder, "write_checkpoint", write)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: history.seconds))
    checkpointer = checkpoints.Checkpointer(tmp_path, None, SimpleNamespace(tensors=dict), history, True)
    while history.seconds < 3000:
        history.seconds += 0.5  # an epoch
        if checkpointer.due(end_of_epoch=True):
            checkpointer.save()
    assert len(saved_at) > 2 and len(saved_at) * seconds_to_write < 0.05 * history.seconds


@pytest.mark.parametrize("shape", [(32, 32), (32, 48), (48, 32), (32, 200), (64, 32, 3, 3), (160, 32, 1, 1)])
@pytest.mark.parametrize("rank", [2, 32])
def test_muon_applies_its_polynomial_to_each_singular_value(shape, rank):
    rows = shape[0]
    columns = math.prod(shape[1:])
    grad = torch.randn(rows, rank) @ torch.randn(rank, columns)
    left, values, right = torch.linalg.svd(grad.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    step = 0.2 * math.sqrt(max(rows, columns)) * (left * values) @ right

    weight = torch.zeros(shape)
    if weight.ndim == 4:
        weight = weight.to(memory_format=torch.channels_last)
    weight.grad = grad.view(shape)
    optimizer = muon.Muon([{"params": [weight], "lr": 1.0, "weight_decay": 0.0}])
    optimizer.dtype = torch.float32
    optimizer.step()
    assert_near(weight, -step.reshape(shape), 2e-3)


def test_a_run_keeps_its_cpu_plans_and_leaves_the_environment_as_it_was(shapes, tmp_path, monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "2000")
    seen = []

    def look(_):
        seen.append((os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY"), os.environ.get("LRU_CACHE_CAPACITY")))

    varifocal.train(shapes, out=tmp_path, steps=1, callbacks=[look], **TINY)
    look(None)
    assert seen[0] == ("16384", "2000") and seen[-1] == (None, "2000")


def test_machines_with_other_data_are_refused(shapes, tmp_path, monkeypatch):
    def with_another(_, value):
        return [value, value | {"the train images": "3"} if isinstance(value, dict) else value]

    monkeypatch.setattr(Processes, "all_gather", with_another)
    with pytest.raises(ValueError, match=r"differ in the train images: 16 .* and 3 in process 1"):
        varifocal.train(shapes, out=tmp_path, steps=1, **TINY)


def test_unlike_devices_train_in_float32(monkeypatch):
    monkeypatch.setattr(Processes, "all_gather", lambda *_: ["bfloat16", "float16"])
    monkeypatch.setattr("varifocal.training.state.best_precision", lambda _: "bfloat16")
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: True)
    network = varifocal.create("fcos", backbone="test_resnet", num_classes=1, pretrained=False, width=32)
    state = TrainState(network, Settings(optimizer="muon"), Processes(torch.device("cpu")))
    assert state.precision == "float32"
    assert [each.dtype for each in state.optimizers if isinstance(each, muon.Muon)] == [torch.float32]
