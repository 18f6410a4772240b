import doctest
import re
import runpy
import shutil
from importlib import import_module

import pytest
import torch
from helpers import ROOT

import varifocal.losses

MODULES = [f"losses.{name}" for name in ("sigmoid", "softmax", "iou", "reweighting", "modules")]
MODULES += ["ops.star", "ops.suppression", "models.network"]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    result = doctest.testmod(import_module(f"varifocal.{name}"), extraglobs={"torch": torch})
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", ["README.md", "docs/losses.md", "docs/detectors.md"])
def test_examples_in_the_manual(page):
    text = (ROOT / page).read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names := {})
    assert "torch" in names


def test_the_prediction_example(trained, tmp_path, monkeypatch):
    shutil.copy(trained / "data/images/val/0001.jpg", tmp_path / "photo.jpg")
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("data"))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/prediction.md").read_text(), re.S)[1], names := {})
    assert names["found"].names


def test_the_torchvision_example_learns(capsys):
    runpy.run_path(ROOT / "examples/torchvision_retinanet.py", run_name="__main__")
    losses = [float(value) for value in re.findall(r"class loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.7 * losses[0]


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_manual_names_every_loss_and_operator():
    text = (ROOT / "docs/losses.md").read_text()
    assert [name for name in varifocal.losses.__all__ + varifocal.ops.__all__ if f"`{name}" not in text] == []
