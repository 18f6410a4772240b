import doctest
import re
import runpy
import shlex
import shutil
from importlib import import_module
from importlib.util import find_spec

import cv2
import pytest
import torch
import torchvision
from helpers import ROOT, TINY, write

import varifocal.losses

MODULES = [f"losses.{name}" for name in ("sigmoid", "softmax", "iou", "reweighting", "modules")]
MODULES += ["ops.star", "ops.suppression", "models.registry"]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    result = doctest.testmod(import_module(f"varifocal.{name}"), extraglobs={"torch": torch})
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", ["README.md", "docs/losses.md", "docs/detectors.md"])
def test_examples_in_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names := {})
    assert "torch" in names


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/training.md"])
def test_recipes_that_train(page, shapes, tmp_path, monkeypatch):
    """As written, but cut short."""
    train = varifocal.train

    def briefly(data, minutes=None, **options):
        tiny = {"size": 64, "report": False} if "network" in options else TINY
        return train(shapes, steps=2, batch_size=2, **options | tiny)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(varifocal, "train", briefly)
    names = {}
    for program in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        program = program.replace("self.classify", "self.any_name")  # a head needs no layer of a certain name
        if "albumentations" not in program or find_spec("albumentations"):
            exec(program, names)
            assert names.pop("detector").metadata.training["step"] > 0


def test_the_prediction_examples(trained, tmp_path, monkeypatch):
    shutil.copy(trained / "data/images/val/0001.jpg", tmp_path / "photo.jpg")
    write(tmp_path / "run/model.safetensors", (trained / "model.safetensors").read_bytes())
    monkeypatch.chdir(tmp_path)
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 5, (192, 128))
    for _ in range(4):
        video.write(cv2.imread("photo.jpg"))
    video.release()
    page = (ROOT / "docs/prediction.md").read_text("utf-8")
    *examples, tracking = re.findall(r"```python\n(.*?)```", page, re.S)
    exec("\n".join(examples), names := {})
    assert names["found"].names and names["found"].frame == 2
    pytest.importorskip("trackers")
    exec(tracking, names)
    assert (names["tracked"].tracker_id >= 0).any()


def test_commands_in_the_manual(run, shapes, tmp_path, monkeypatch):
    """As written, but cut short, and with random weights for published ones."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "my-dataset")
    photo = shapes / "images/val/0001.jpg"
    for name in "photo.jpg", "photos/a.jpg", "more/b/c.png":
        write(tmp_path / name, photo.read_bytes())
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 5, (192, 128))
    video.write(cv2.imread(str(photo)))
    video.release()
    weights = torchvision.models.detection.fcos_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: weights)
    torch.save(weights, "vfnet_r50_fpn_1x_coco.pth")

    topics = "data", "prediction", "training", "evaluation", "detectors"
    pages = ["README.md", *(f"docs/{name}.md" for name in topics)]
    lines = re.findall(r"^varifocal (.*)", "".join((ROOT / page).read_text("utf-8") for page in pages), re.M)
    commands = list(dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines))
    assert {command[0] for command in commands} == {
        *["check", "convert", "train", "evaluate", "predict", "export", "compare", "import", "info"]
    }
    for command in commands:
        if command[0] == "export" and not find_spec("onnxruntime"):  # Python 3.15 has none
            continue
        quick = "--steps 1 --size 64 --batch-size 2 --no-report" if command[0] in ("train", "compare") else ""
        if "--init" in command:
            shutil.rmtree("run")
        elif quick:
            quick += " --no-pretrained --backbone test_resnet" + " --seeds 1" * (command[0] == "compare")
        assert run(*command, *quick.split())[0] == 0, command


def test_the_tutorial(run, trained, tmp_path, monkeypatch):
    """As written, but each training is one step on from a trained model."""
    monkeypatch.chdir(tmp_path)
    varifocal.predict(trained, trained / "data/images/val", to="labelme", out="labelled")
    shutil.move("labelled/images", "photos")
    shutil.copytree(trained / "data/images/test", "more-photos")
    shutil.copy(trained / "data/images/val/0001.jpg", "photo.jpg")
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for line in re.findall(r"^varifocal (.*)", page, re.M):
        command = shlex.split(line.replace("--minutes 10", "--steps 1 --size 192"))
        if command[0] == "train" and "--init" not in command:
            command += ["--init", trained]
        assert run(*command)[0] == 0, command
    assert all((tmp_path / name).is_file() for name in re.findall(r"`([\w-]+/[\w.-]+)`", page))
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert names["found"].names
    assert varifocal.info("second")["training_images"] > varifocal.info("first")["training_images"]


def test_the_torchvision_example_learns(capsys):
    runpy.run_path(ROOT / "examples/torchvision_retinanet.py", run_name="__main__")
    losses = [float(value) for value in re.findall(r"class loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.7 * losses[0]


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_manual_names_every_loss_and_operator():
    text = (ROOT / "docs/losses.md").read_text("utf-8")
    assert [name for name in varifocal.losses.__all__ + varifocal.ops.__all__ if f"`{name}" not in text] == []
