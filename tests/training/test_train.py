import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import TINY, batches_of, write

import varifocal
from varifocal.training import trainer, validation
from varifocal.training.fine_tuning import match_classes
from varifocal.training.schedule import Schedule
from varifocal.training.settings import Settings, gather, parse_setting
from varifocal.training.state import TrainState


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_learns_and_keeps_its_best_weights(trained):
    history = metrics(trained)
    assert history["finished"] and history["epochs"][-1]["loss"] < history["epochs"][0]["loss"]
    best = max(each["AP"] for each in history["validations"])
    assert varifocal.evaluate(trained, trained / "data")["AP"] == pytest.approx(best, abs=1e-3) == history["best"]["AP"]
    assert varifocal.evaluate(trained, trained / "data", split="test")["per_class"]["disc"] > 0.4
    assert json.loads((trained / "settings.json").read_text())["versions"]["torch"] in torch.__version__


@pytest.mark.parametrize("crop", [32, 128, None])
def test_boxes_follow_their_pixels(tmp_path, crop):
    pixels = np.zeros((100, 160, 3), np.uint8)
    pixels[30:60, 10:70] = 255
    cv2.imwrite(str(tmp_path / "a.png"), pixels)
    write(tmp_path / "a.csv", "file,xmin,ymin,xmax,ymax\na.png,10,30,70,60")
    split = varifocal.load_dataset(tmp_path).splits["train"]
    batches = batches_of(split, 128, batch_size=16, crop=crop, augment=bool(crop), flip=True, flip_vertically=True)
    batch = batches.get(0, range(16))
    images = batch.images(torch.device("cpu"))
    truth = batch.truth
    for image, box in zip(images[truth.images], truth.boxes, strict=True):
        y, x = (image[0] > image[0].max() / 2).nonzero().T
        assert (torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box).abs().max() < 1
    assert len(truth.boxes.unique(dim=0)) in (range(12, 17) if crop else [4])


def test_without_a_validation_split_one_is_held_out_and_remembered(shapes, trained, tmp_path, capsys):
    for kind in "images", "labels":
        shutil.copytree(shapes / kind / "train", tmp_path / "data" / kind)
    shutil.copy(shapes / "classes.txt", tmp_path / "data")
    detector = varifocal.train(tmp_path / "data", out=tmp_path / "run", steps=1, **TINY)
    assert "3 of 16 images are held out" in capsys.readouterr().err
    varifocal.convert(tmp_path / "data", to="voc", out=tmp_path / "moved")
    assert [varifocal.evaluate(model, tmp_path / "moved")["images"] for model in (detector, trained)] == [3, 16]


def test_the_test_split_is_not_read_and_damaged_images_are_skipped(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    write(data / "labels/test/0000.txt", "not numbers")
    for split in "train", "val":
        path = data / f"images/{split}/0001.jpg"
        path.write_bytes(path.read_bytes()[:-2000])
    varifocal.train(data, out=tmp_path / "run", epochs=2, **TINY)
    assert (
        capsys.readouterr().err.count(str(data / "images/train/0001.jpg")) == 1
        and metrics(tmp_path / "run")["best"]["images"] == 5
    )


def test_an_image_in_val_is_not_trained_on(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "images/train/0003.jpg", data / "images/val/copy.jpg")
    varifocal.train(data, out=tmp_path / "run", steps=1, **TINY)
    assert "15 training and 7 validation images" in capsys.readouterr().err


def test_sixteen_bit_images_are_scaled_as_in_training(tmp_path):
    for index in range(5):
        cv2.imwrite(
            str(tmp_path / f"{index}.png"), np.linspace(300, 900 + 500 * index, 4096).astype(np.uint16).reshape(64, 64)
        )
        write(tmp_path / f"{index}.txt", "0 .5 .5 .4 .4")
    varifocal.train(tmp_path, out=tmp_path / "run", steps=1, **TINY)
    detector = varifocal.load(tmp_path / "run")
    assert detector.metadata.preprocessing.levels in [(300, 2900), (300, 2400)]
    black, white = detector.metadata.preprocessing.levels
    deep = cv2.imread(str(tmp_path / "0.png"), cv2.IMREAD_UNCHANGED)
    by_hand = ((deep - black) / (white - black) * 255).round().astype(np.uint8)
    expected = varifocal.inference.preprocessing.prepare(by_hand, detector.metadata.preprocessing).pixels
    for source in deep, tmp_path / "0.png":
        found = varifocal.inference.preprocessing.prepare(source, detector.metadata.preprocessing).pixels
        assert abs(found.astype(int) - expected).max() <= 1


def test_minutes_bound_the_run_and_carry_over_a_resume(shapes, tmp_path, monkeypatch):
    """On a clock that only steps move."""
    clock = [0.0]
    step = TrainState.step

    def timed_step(*arguments):
        clock[0] += 2
        if clock[0] == 30:
            raise ConnectionError
        return step(*arguments)

    monkeypatch.setattr(trainer.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(TrainState, "step", timed_step)
    with pytest.raises(ConnectionError):
        varifocal.train(shapes, out=tmp_path, minutes=1, **TINY)
    clock[0] += 1000
    varifocal.train(shapes, out=tmp_path, minutes=1, resume=True, **TINY)
    assert 27 <= metrics(tmp_path)["step"] <= 30 and metrics(tmp_path)["seconds"] <= 60


def test_slow_validations_do_not_follow_each_other_with_nothing_learnt(shapes, tmp_path, monkeypatch):
    clock = [0.0]

    def taking(seconds, function):
        def timed(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return timed

    monkeypatch.setattr(trainer.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(TrainState, "step", taking(1, TrainState.step))
    monkeypatch.setattr(validation, "detect", taking(10, validation.detect))
    varifocal.train(shapes, out=tmp_path, minutes=1, **TINY)
    steps = [each["step"] for each in metrics(tmp_path)["validations"]]
    assert len(set(steps[:-1])) == len(steps) - 1 and metrics(tmp_path)["seconds"] <= 60


@pytest.mark.parametrize("model", ["vfnet-lite", "retinanet", "yolov3", "centernet"])
def test_fine_tuning_carries_class_rows_over_by_name(shapes, tmp_path, model, capsys):
    old = varifocal.train(shapes, out=tmp_path / "old", model=model, steps=3, **TINY)
    data = shutil.copytree(shapes, tmp_path / "data")
    write(data / "classes.txt", "star\nnew\nDisc\nsquare\nother")
    new = varifocal.train(data, out=tmp_path / "new", init=tmp_path / "old", steps=1, lr=1e-12, report=False)
    said = "classes kept: star, Disc (from disc), square; new classes: new, other; classes dropped: triangle"
    assert said in capsys.readouterr().err
    assert new.metadata.training["init"] == "old"
    assert str(tmp_path).encode() not in (tmp_path / "new/model.safetensors").read_bytes()
    assert new.network.architecture.model == model
    for (before, others), (after, _) in zip(old.network.class_layers(), new.network.class_layers()):
        before = before.weight.unflatten(0, (-1, others + 4))
        after = after.weight.unflatten(0, (-1, others + 5))
        torch.testing.assert_close(after[:, others:][:, [0, 2, 3]], before[:, others:][:, [3, 0, 1]])
        torch.testing.assert_close(after[:, :others], before[:, :others])
        assert not torch.allclose(after[:, others + 1], before[:, others + 1])


def test_case_counts_only_where_it_tells_classes_apart():
    assert match_classes(["Stop Sign", "a", "B", "c_D"], ["A", "stop-sign", "a", "b", "c d", "C d"]) == {
        0: 1,
        1: 2,
        2: 3,
    }


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains(shapes, tmp_path, precision):
    with torch.backends.mkldnn.flags(enabled=False):  # oneDNN has no half-precision gradients on many CPUs
        varifocal.train(shapes, out=tmp_path, steps=2, precision=precision, batch_size=2, **TINY)
    assert metrics(tmp_path)["skipped_steps"] == 0 and metrics(tmp_path)["epochs"][0]["loss"] > 0


def test_the_published_recipe(shapes, tmp_path):
    settings = Settings(**gather("vfnet-r50-1x", {}))
    schedule = Schedule(settings, 7330)
    moments = (0, 0), (250, 0.003), (500, 0.006), (60_000, 8 / 12), (85_000, 11 / 12)
    assert [schedule.learning_rate(*moment) / 0.01 for moment in moments] == pytest.approx([0.1, 0.55, 1, 0.1, 0.01])
    detector = varifocal.train(shapes, out=tmp_path, config="vfnet-r50-1x", steps=2, short_side=48, **TINY)
    assert detector.network.architecture.model == "vfnet"
    assert detector.metadata.preprocessing.resized((192, 128)) == (72, 48)


def test_bad_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"s.toml: there is no setting 'epoch'"):
        gather(write(tmp_path / "s.toml", "epoch = 3"), {})
    for options in {"minutes": 0}, {"epochs": "3"}, {"precision": "int8"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            gather(None, options)


def test_settings_are_read_as_they_are_typed():
    typed = {
        "gamma": "2",
        "flip": "False",
        "width": " 32",
        "loss": "focal",
        "model_options": "top-k=3,kind=a,norm=True",
    }
    expected = [2.0, False, 32, "focal", {"top_k": 3, "kind": "a", "norm": True}]
    assert [parse_setting(*pair) for pair in typed.items()] == expected
    for name, text in ("width", "wide"), ("lr", "nan"), ("gama", "2"), ("model_options", "3"):
        with pytest.raises(ValueError, match=name.split("_")[0]):
            parse_setting(name, text)
