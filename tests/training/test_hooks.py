"""Transforms and callbacks."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import TINY, batches_of, write
from PIL import Image

import varifocal

QUICK = TINY | {"size": 64, "batch_size": 2}


@pytest.fixture
def white_box(tmp_path):
    pixels = np.zeros((200, 320, 3), np.uint8)
    pixels[60:120, 20:140] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    write(tmp_path / "a.csv", "file,xmin,ymin,xmax,ymax\na.png,20,60,140,120")
    return varifocal.load_dataset(tmp_path).splits["train"]


@pytest.mark.parametrize("augment", [False, True])
def test_boxes_follow_a_transform_that_changes_the_frame(white_box, augment):
    def transposed(pixels, boxes, labels, rng):
        return pixels.transpose(1, 0, 2)[:-8], boxes[:, [1, 0, 3, 2]], labels

    batch = batches_of(white_box, 128, transposed, batch_size=8, crop=128, augment=augment).get(0, range(8))
    assert len(batch.truth.boxes) >= 4
    for pixels, box in zip(batch.pixels[batch.truth.images], batch.truth.boxes):
        y, x = (pixels[..., 0] > 127).nonzero().T
        assert (torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box).abs().max() < 1.5


def test_a_transform_may_drop_objects_and_write_on_its_pixels(white_box):
    def erased(pixels, boxes, labels, rng):
        assert pixels.max() == 255
        pixels[:] = 0
        return pixels, [], []

    batch = batches_of(white_box, 128, erased, batch_size=8, crop=64).get(0, range(8))
    assert not len(batch.truth.boxes) and not batch.pixels.any()


@pytest.mark.parametrize(
    "transform, message",
    [
        (lambda pixels, boxes, labels, rng: (pixels / 255, boxes, labels), "uint8 pixels"),
        (lambda pixels, boxes, labels, rng: (pixels, boxes, []), r"labels \[n\]"),
        (lambda pixels, boxes, labels, rng: (pixels, boxes[:, ::-1], labels), "x2 > x1"),
        (lambda pixels, boxes, labels, rng: (pixels, boxes, labels + 1), "from 0 to 0"),
    ],
)
def test_a_faulty_transform_is_named(white_box, transform, message):
    with pytest.raises(ValueError, match=message):
        batches_of(white_box, 128, transform, batch_size=1).get(0, range(1))


def test_a_run_with_a_random_transform_resumes_exactly(shapes, tmp_path, monkeypatch):
    def noisy(pixels, boxes, labels, rng):
        return pixels + rng.integers(9, dtype=np.uint8) + torch.randint(9, ()).item(), boxes, labels

    def crash(event):
        if event.step == 2:
            raise ConnectionError

    monkeypatch.setattr("varifocal.training.checkpoints.Checkpointer.due", lambda *_: True)
    options = QUICK | {"steps": 3, "resume": True}
    with pytest.raises(ConnectionError):
        varifocal.train(shapes, out=tmp_path / "broken", transform=noisy, callbacks=[crash], **options)
    with pytest.raises(ValueError, match=r"began with the Python objects \['transform'\]"):
        varifocal.train(shapes, out=tmp_path / "broken", **options)
    weights = []
    for folder in tmp_path / "broken", tmp_path / "whole":
        varifocal.train(shapes, out=folder, transform=noisy, **options)
        weights.append(safetensors.torch.load_file(folder / "checkpoint.safetensors"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_callbacks_see_everything_and_can_stop_the_run(shapes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def stop_early(event):
        if event.step == 2:
            event.stop()

    events = []
    callbacks = [events.append, stop_early, varifocal.TensorBoard()]
    varifocal.train(shapes, out=tmp_path, steps=1000, callbacks=callbacks, **QUICK)
    assert [(event.kind, event.step) for event in events] == [("step", 1), ("step", 2), ("validation", 2), ("end", 2)]
    assert json.loads((tmp_path / "metrics.json").read_text())["finished"]

    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = [event.metrics["loss"] for event in events[:2]]
    assert [each.value for each in logged.Scalars("train/loss")] == pytest.approx(losses)
    assert [each.step for each in logged.Scalars("val/AP")] == [2]
