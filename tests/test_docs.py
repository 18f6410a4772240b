import doctest
import re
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


@pytest.mark.parametrize("page", ["losses.md", "detectors.md"])
def test_examples_in_the_manual(page):
    text = (ROOT / "docs" / page).read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names := {})
    assert "torch" in names


def test_the_manual_names_every_loss_and_operator():
    text = (ROOT / "docs/losses.md").read_text()
    assert [name for name in varifocal.losses.__all__ + varifocal.ops.__all__ if f"`{name}" not in text] == []
