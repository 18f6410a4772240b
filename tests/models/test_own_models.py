"""Networks and parts that come from outside the package."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, assert_near, example
from torch import nn

import varifocal
from varifocal import losses
from varifocal.assign import Truth
from varifocal.inference.folding import folded
from varifocal.models import DetectionModel, Predictions, registry
from varifocal.models.heads.fcos import FCOSHead

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
TRUTH = Truth.of([torch.tensor([[6.0, 10, 42, 50]]), torch.tensor([[45.0, 21, 90, 58]])], torch.tensor([[0], [3]]))
CLASSES = ["disc", "square", "triangle", "star"]
QUICK = {"size": 64, "batch_size": 2, "steps": 2, "report": False}


def create(model="fcos", **options):
    torch.manual_seed(0)
    return varifocal.create(model, num_classes=4, backbone="test_resnet", width=16, pretrained=False, **options)


class Tiny(DetectionModel):
    """One box to an image. Its convolution is read twice, so its normalisation must not be folded into it."""

    nms = None

    def __init__(self, num_classes, most_objects=1):
        super().__init__()
        self.conv = nn.Conv2d(3, num_classes, 1)
        self.norm = nn.BatchNorm2d(num_classes)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, images):
        features = self.conv(images)
        return (features + self.norm(features)).mean((2, 3))

    def loss(self, images, targets):
        return {"size": self(images).square().mean()}

    def detect(self, images, min_score, top_k):
        scores, labels = self(images).sigmoid().max(1, keepdim=True)
        return Predictions(torch.tensor([1.0, 2, 30, 40]).expand(len(images), 1, 4), scores, labels)

    def recipe(self, facts):
        return {"optimizer": "sgd", "lr": 0.4, "flip": False, "epochs": 7, "clip": float(facts.images)}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_the_detr_example_is_trained_scored_and_reported_by_name(shapes, tmp_path):
    varifocal.register_model("detr", example("detr")["Detr"])
    options = TINY | QUICK | {"report": True, "model_options": {"queries": 7}}
    varifocal.train(shapes, out=tmp_path, model="detr", **options)
    detector = varifocal.load(tmp_path)
    assert detector.metadata.postprocess.method == "none" and detector.network.num_queries == 7
    assert varifocal.evaluate(detector, shapes)["images"] == 6 and (tmp_path / "report.html").exists()

    registry._registered.clear()
    with pytest.raises(varifocal.DataError, match=r"register_model\('detr', build\)"):
        varifocal.load(tmp_path)


def test_the_short_example_trains_a_model_that_loads_without_its_parts(shapes, tmp_path, monkeypatch):
    train = varifocal.train
    monkeypatch.setattr(varifocal, "train", lambda data, **options: train(data, **options | TINY | QUICK))
    monkeypatch.setattr(sys, "argv", ["example", str(shapes), str(tmp_path)])
    runpy.run_path(ROOT / "examples/own_loss_and_assigner.py", run_name="__main__")
    assert varifocal.load(tmp_path).network.architecture.custom == ["loss", "assigner"]


def test_a_recipe_gives_defaults_and_a_builder_gets_facts(shapes, tmp_path):
    varifocal.register_model("tiny", Tiny)
    detector = varifocal.train(shapes, out=tmp_path, model="tiny", **QUICK)
    settings = json.loads((tmp_path / "settings.json").read_text())["settings"]
    expected = {"optimizer": "sgd", "lr": 0.1, "flip": False, "epochs": None, "steps": 2, "clip": 16}
    assert settings.items() >= expected.items()
    most = np.diff(varifocal.load_dataset(shapes).splits["train"].starts).max()
    assert detector.network.architecture.options == {"most_objects": most}


def test_a_network_is_trained_in_place_once_it_is_registered(shapes, tmp_path):
    network = Tiny(4)
    before = network.conv.weight.clone()
    with pytest.raises(ValueError, match="register_model"):
        varifocal.train(shapes, out=tmp_path, network=network, **QUICK)
    varifocal.register_model("tiny", Tiny)
    with pytest.raises(ValueError, match="width cannot apply"):
        varifocal.train(shapes, out=tmp_path, network=network, width=8, **QUICK)
    with pytest.raises(ValueError, match="has 3 classes, but the data 4"):
        varifocal.train(shapes, out=tmp_path, network=varifocal.create("tiny", num_classes=3), **QUICK)
    detector = varifocal.train(shapes, out=tmp_path, network=network, **QUICK)
    assert torch.equal(detector.network.conv.weight, network.conv.weight) and not torch.equal(
        network.conv.weight, before
    )


def test_a_network_that_would_load_as_another_is_not_saved(tmp_path):
    class Louder(FCOSHead):
        pass

    subclassed = create()
    subclassed.head.__class__ = Louder
    patched = create()
    patched.head.strides = 4, 8, 16, 32, 64
    for network, difference in (subclassed, r"its head is .*Louder"), (patched, "other detections"):
        with pytest.raises(ValueError, match=f"{difference}.*register_model"):
            varifocal.Detector.from_network(network, CLASSES, 64).save(tmp_path / "model.safetensors")
    assert not list(tmp_path.glob("[!.]*"))


def test_folding_leaves_a_convolution_that_is_read_twice():
    network = Tiny(4)
    network(3 * IMAGES + 1)  # moves the statistics
    assert_near(folded(network)(IMAGES), network.eval()(IMAGES), 1e-6)


@pytest.mark.parametrize(
    "model, named, functions",
    [
        (
            "fcos",
            {"loss": "focal", "box_loss": "ciou"},
            {"loss": losses.sigmoid_focal_loss, "box_loss": losses.ciou_loss},
        ),
        ("atss", {"loss": "matchability"}, {"loss": losses.matchability_aware_loss}),
        ("vfnet-lite", {"loss": "varifocal"}, {"loss": losses.VarifocalLoss(reduction="none")}),
    ],
)
def test_a_function_gives_what_its_name_gives(model, named, functions):
    expected = create(model, **named).loss(IMAGES, TRUTH)
    torch.testing.assert_close(create(model, **functions).loss(IMAGES, TRUTH), expected)


@pytest.mark.parametrize(
    "part, message",
    [
        ({"loss": lambda logits, targets: logits.sum()}, "one value for each logit"),
        ({"box_loss": lambda predicted, true: predicted.sum()}, "one value for each box"),
        ({"assigner": lambda locations, truth: locations.logits[..., 0]}, "must return int64"),
    ],
)
def test_a_part_that_returns_the_wrong_thing_is_named(part, message):
    with pytest.raises(ValueError, match=message):
        create(**part).loss(IMAGES, TRUTH)
