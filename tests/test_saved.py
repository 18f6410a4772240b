"""Files from each format version must open, whole, for ever. Add to `saved`, and never remake what is there."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT

import varifocal
from varifocal.inference import migration
from varifocal.models import registry
from varifocal.training import run_folder
from varifocal.training.processes import Processes
from varifocal.training.state import TrainState

SAVED = ROOT / "tests/saved"
pytestmark = pytest.mark.parametrize("folder", sorted(SAVED.glob("version*")), ids=lambda folder: folder.name)


def test_the_model_finds_what_it_found(folder):
    expected = json.loads((folder / "detections.json").read_text())
    found = varifocal.load(folder / "run", device="cpu").predict(SAVED / expected[0]["image"])
    assert found.names == [each["label"] for each in expected]
    for key, values in ("box", found.boxes), ("score", found.scores), ("probability", found.probabilities):
        np.testing.assert_allclose(values, [each[key] for each in expected], atol=5e-3)


def test_the_run_is_restored_whole_and_finishes(folder, tmp_path):
    tensors, checkpoint = run_folder.read_checkpoint(folder / "run")
    plan = checkpoint.plan
    network = registry.build(plan.architecture)
    network.freeze(trained=plan.from_weights)
    state = TrainState(network, plan.settings, Processes(torch.device("cpu")))
    state.restore(tensors)
    torch.testing.assert_close(state.tensors(), tensors, rtol=0, atol=0)

    run = shutil.copytree(folder / "run", tmp_path / "run")
    varifocal.train(SAVED / "data", out=run, resume=True, report=False, device="cpu")
    history = json.loads((run / "metrics.json").read_text())
    assert history["finished"] and checkpoint.history.step < history["step"] == plan.settings.steps
    assert history["validations"][-1]["AP"] > 0.8 * checkpoint.history.best["AP"] > 0


def test_every_detector_keeps_the_names_and_shapes_of_its_weights(folder):
    for model, expected in json.loads((folder / "weights.json").read_text()).items():
        model = migration.RENAMED_SINCE_VERSION_1.get(model, model) if folder.name == "version1" else model
        network = varifocal.create(model, num_classes=3, backbone="test_efficientnet", pretrained=False)
        shapes = {name: list(value.shape) for name, value in network.state_dict().items()}
        assert {name: shape for name, shape in shapes.items() if not name.startswith("backbone.")} == expected


def test_it_is_fine_tuned_under_the_name_that_it_was_trained_by(folder, tmp_path):
    name = json.loads((folder / "run/settings.json").read_text())["settings"]["model"]
    options = {"out": tmp_path, "init": folder / "run", "steps": 1, "report": False}
    with pytest.raises(ValueError, match="cannot become fcos"):
        varifocal.train(SAVED / "data", model="fcos", **options)
    for resume in False, True:
        tuned = varifocal.train(SAVED / "data", model=name, resume=resume, **options)
    assert tuned.network.architecture == varifocal.load(folder / "run").network.architecture
