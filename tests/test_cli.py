import inspect
import json
import re
from dataclasses import fields

import typer
from helpers import ROOT, python, write

from varifocal import cli
from varifocal.models.heads.assignment import ASSIGNERS
from varifocal.models.heads.box_losses import BOX_LOSSES
from varifocal.models.heads.class_losses import CLASS_LOSSES
from varifocal.models.registry import MODELS
from varifocal.training.settings import Settings


def test_the_demo_runs_offline(tmp_path):
    result = python("-m", "varifocal", "demo", "--out", tmp_path, "--minutes", 0.03, HF_HUB_OFFLINE="1")
    assert "test: 100 images" in result.stdout and len(list((tmp_path / "predictions/images").iterdir())) == 12
    assert not re.search("warn|nanobind|leaked", result.stderr, re.I)
    assert {"model.safetensors", "metrics.json", "report.html"} < {path.name for path in tmp_path.iterdir()}


def test_json_is_alone_on_standard_output(run, trained):
    assert json.loads(run("evaluate", trained / "model.safetensors", trained / "data", "--json")[1]).keys() > {
        "AP",
        "F1",
    }
    assert json.loads(run("check", trained / "data", "--json")[1])["splits"]["val"]["images"] == 40


def test_each_command_prints_its_result(run, shapes, tmp_path):
    assert "  triangle" in run("check", shapes)[1]
    assert "train: 16 images" in run("convert", shapes, "--to", "csv", "--out", tmp_path / "csv")[1]
    options = (
        "--no-pretrained --backbone test_resnet --size 64 --steps 1 --no-refine --no-report --loss focal --gamma 1"
    )
    code, output = run("train", tmp_path / "csv", "--out", tmp_path / "run", *options.split())
    assert code == 0 and "AP50" in output


def test_predict_skips_a_bad_file_and_fails_at_the_end(run, trained, tmp_path):
    code, output = run(
        "predict", trained, write(tmp_path / "a.jpg", "x"), trained / "data/images/test", "--out", tmp_path
    )
    assert "could not read or draw 1" in code and "in 24 images" in output


def test_bad_input_gets_one_line_and_no_traceback(run, shapes, tmp_path):
    commands = ("check", "nowhere"), ("train", "nowhere", "--out", tmp_path), ("evaluate", "nowhere", shapes)
    commands += ("import", "nowhere", "--out", tmp_path / "m"), ("evaluate", "nowhere.json", shapes)
    for command in commands:
        code, output = run(*command)
        assert code.startswith("error: nowhere") and "\n" not in code and not output


def test_the_version_is_the_changelogs_latest(run):
    assert run("--version") == (0, re.search(r"## (.*\n)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1])


def test_usage_lines_show_what_to_type(run):
    assert "Usage: varifocal predict [OPTIONS] MODEL SOURCE...\n" in run("predict", "--help")[1]
    for command in typer.main.get_command(cli.app).commands:
        usage = run(command, "--help")[1].splitlines()[0]
        assert "{" not in usage and "...." not in usage


def test_help_is_complete(run):
    text = "".join(run("train", "--help")[1].split())
    assert all(name in text for name in [*MODELS, *CLASS_LOSSES, *BOX_LOSSES, *ASSIGNERS])
    others = {"data", "out", "resume", "config", "report", "device", "format", "tensorboard"}
    assert inspect.signature(cli.training.train).parameters.keys() - others == {
        field.name for field in fields(Settings)
    }
