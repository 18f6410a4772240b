"""Kills, full disks, divergence and clashes."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from helpers import TINY, write

import varifocal
from varifocal.models import DenseDetector
from varifocal.training import run_folder

KILLS = int(os.environ.get("VARIFOCAL_KILLS", 2))
on_posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def start(data, out, **options):
    """A run that saves after every step, so that a kill often lands in the middle of a write."""
    script = f"""
import varifocal, varifocal.training.checkpoints as checkpoints
checkpoints.Checkpointer.due = lambda *_: True
varifocal.train({str(data)!r}, out={str(out)!r}, resume=True, **{TINY | options!r})"""
    return subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE)


def step_of(out):
    return json.loads((out / "metrics.json").read_text())["step"] if (out / "metrics.json").exists() else 0


def wait_for_progress(process, out):
    before = step_of(out)
    deadline = time.monotonic() + 120
    while step_of(out) == before:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_weights(a, b):
    for name in "model.safetensors", "checkpoint.safetensors":
        torch.testing.assert_close(*(safetensors.torch.load_file(folder / name) for folder in (a, b)), rtol=0, atol=0)


@on_posix
def test_a_run_that_is_killed_or_stopped_ends_with_the_same_weights(shapes, tmp_path):
    options = {"epochs": 8 * (KILLS + 2), "seed": 3, "batch_size": 6}
    out = tmp_path / "broken"
    chance = random.Random(0)
    for number in [signal.SIGTERM, signal.SIGINT] + [signal.SIGKILL] * KILLS:
        with start(shapes, out, **options) as process:
            wait_for_progress(process, out)
            with pytest.raises(FileExistsError, match="in use by another run"):
                varifocal.train(shapes, out=out, resume=True)
            time.sleep(chance.uniform(0, 0.6))
            process.send_signal(number)
            messages = process.communicate()[1]
        assert process.returncode != 0 and not json.loads((out / "metrics.json").read_text())["finished"]
        if number != signal.SIGKILL:
            assert b"add --resume" in messages and varifocal.load(out).classes
    varifocal.train(shapes, out=out, resume=True, report=False)
    varifocal.train(shapes, out=tmp_path / "whole", **TINY, **options)
    assert_same_weights(out, tmp_path / "whole")


def test_a_folder_is_never_written_over_and_changes_are_refused(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    out = tmp_path / "run"
    varifocal.train(data, out=out, steps=2, **TINY)
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    varifocal.train(data, out=out, steps=2, resume=True, **TINY)
    with pytest.raises(FileExistsError, match="already holds a run"):
        varifocal.train(data, out=out, steps=2, **TINY)
    with pytest.raises(ValueError, match="seed from 0 to 1"):
        varifocal.train(data, out=out, resume=True, seed=1)
    write(data / "labels/train/0000.txt", "0 .5 .5 .1 .1")
    with pytest.raises(ValueError, match="the train labels from"):
        varifocal.train(data, out=out, resume=True)
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_a_full_disk_leaves_the_last_checkpoint_whole(shapes, tmp_path, monkeypatch):
    out = tmp_path / "full"

    def fsync(_):
        if step_of(out) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        patch.setattr("varifocal.training.checkpoints.Checkpointer.due", lambda *_: True)
        varifocal.train(shapes, out=out, steps=5, **TINY)
    assert run_folder.read_checkpoint(out)[1].history.step == 2 and not list(out.glob(".*.partial"))
    for folder in out, tmp_path / "whole":
        varifocal.train(shapes, out=folder, steps=5, resume=True, **TINY)
    assert_same_weights(out, tmp_path / "whole")


def spoil(monkeypatch, effect):
    loss = DenseDetector.loss
    calls = iter(range(10**6))
    monkeypatch.setattr(
        DenseDetector, "loss", lambda self, images, truth: loss(self, effect(next(calls), images), truth)
    )


def test_bad_steps_are_skipped_and_many_stop_the_run(shapes, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda step, images: images * torch.nan if step == 1 or step > 4 else images)
    with pytest.raises(FloatingPointError, match=r"last batch was .*images.train.\d+.jpg"):
        varifocal.train(shapes, out=tmp_path, steps=200, **TINY)
    tensors, checkpoint = run_folder.read_checkpoint(tmp_path)
    assert (checkpoint.history.skipped_steps, checkpoint.history.step) == (21, 25)
    assert all(t.isfinite().all() for t in [*tensors.values(), *varifocal.load(tmp_path).network.parameters()])


def test_running_out_of_memory_says_what_to_lower_and_allows_a_retry(shapes, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda step, images: images if step else torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match="lower --batch-size from 8"):
        varifocal.train(shapes, out=tmp_path, steps=1, **TINY)
    varifocal.train(shapes, out=tmp_path, steps=1, batch_size=4, **TINY)


@pytest.mark.parametrize("change", [{"batch_size": 4}, {"size": 64}, {"accumulate": 2}])
def test_a_run_that_ran_out_of_memory_resumes_as_advised(shapes, tmp_path, monkeypatch, change):
    monkeypatch.setattr("varifocal.training.checkpoints.Checkpointer.due", lambda *_: True)
    spoil(monkeypatch, lambda step, images: torch.empty(2**60, dtype=torch.uint8) if step == 2 else images)
    with pytest.raises(MemoryError, match="add --resume"):
        varifocal.train(shapes, out=tmp_path, epochs=2, **TINY)
    varifocal.train(shapes, out=tmp_path, resume=True, report=False, **change)
    plan = run_folder.read_checkpoint(tmp_path)[1].plan
    assert vars(plan.settings).items() >= change.items() and plan.metadata.preprocessing.long_side == plan.settings.size
    assert [each["epoch"] for each in json.loads((tmp_path / "metrics.json").read_text())["epochs"]] == [1, 2]


def test_a_run_that_kept_roboflows_project_as_a_class_resumes(shapes, tmp_path):
    """Version 1 read that category as a class. Here, it is read as one until it is marked as a parent."""

    def with_project(supercategory):
        for path in (tmp_path / "data/annotations").iterdir():
            document = json.loads(path.read_text())
            categories = [each | {"supercategory": "shapes"} for each in document["categories"] if each["id"]]
            document["categories"] = [{"id": 0, "name": "shapes", "supercategory": supercategory}, *categories]
            path.write_text(json.dumps(document))
        return tmp_path / "data"

    varifocal.convert(shapes, to="coco", out=tmp_path / "data")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("varifocal.training.checkpoints.Checkpointer.due", lambda *_: True)
        spoil(patch, lambda step, images: torch.empty(2**60, dtype=torch.uint8) if step else images)
        varifocal.train(with_project("other"), out=tmp_path / "run", steps=2, **TINY)
    assert "shapes" not in varifocal.load_dataset(with_project("none")).classes
    detector = varifocal.train(tmp_path / "data", out=tmp_path / "run", resume=True, report=False)
    assert detector.classes == ["shapes", "disc", "square", "triangle", "star"] and step_of(tmp_path / "run") == 2
