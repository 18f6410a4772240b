import cv2
import pytest
import torch
from helpers import write

import varifocal
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig, Preprocessing
from varifocal.training.choices import with_backbone_rate
from varifocal.training.planning import _images_per_pass
from varifocal.training.processes import Processes
from varifocal.training.settings import Settings


@pytest.mark.parametrize(("as_scans", "rate"), [(False, 0.04), (True, 0.2)])
def test_the_backbone_learns_faster_on_scans(shapes, tmp_path, as_scans, rate):
    for path in (shapes / "images/train").iterdir():
        pixels = cv2.imread(str(path))
        if as_scans:
            pixels = cv2.Canny(pixels, 50, 150)
        write(tmp_path / f"images/{path.stem}.png", cv2.imencode(".png", pixels)[1].tobytes())
        write(tmp_path / f"labels/{path.stem}.txt", "0 .5 .5 .2 .2")
    (split,) = varifocal.load_dataset(tmp_path).splits.values()
    metadata = ModelMetadata(["a"], [1], Preprocessing(96, (0,) * 3, (1,) * 3), PostprocessConfig("greedy", 0.5, 0.05))
    said = []
    assert with_backbone_rate(Settings(backbone_rate=0.04), split, metadata, said.append).backbone_rate == rate
    assert said[0].startswith(f"backbone_rate = {rate}: ")


@pytest.mark.parametrize(("num_images", "epochs", "batch"), [(400, None, 16), (400, 7, 6), (100_000, 12, 16)])
def test_a_gpu_does_not_spend_a_few_epochs_on_too_few_steps(num_images, epochs, batch):
    assert _images_per_pass(256, num_images, epochs, Processes(torch.device("cuda"))) == batch
