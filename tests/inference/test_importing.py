import json
import os
import re

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models import detection

import varifocal


def randomised(name, num_classes, image):
    """With statistics and scores spread out, so that there are many distinct detections."""
    model = getattr(detection, name)(weights=None, weights_backbone=None, num_classes=num_classes)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.backbone.train()(model.transform([image / 255])[0].tensors)
        model.head.classification_head.cls_logits.weight *= 2
        model.head.classification_head.cls_logits.bias += 1.6
    return model.eval()


@pytest.mark.parametrize("name", ["retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn"])
@pytest.mark.filterwarnings("ignore:an image reached the limit")
@torch.no_grad()
def test_gives_torchvisions_own_detections(name, tmp_path):
    image = torchvision.transforms.functional.resize(torch.randint(256, (3, 9, 40), dtype=torch.uint8), [91, 417])
    model = randomised(name, 4, image)
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "theirs.pth")
    varifocal.import_checkpoint(tmp_path / "theirs.pth", out=tmp_path / "ours.safetensors")
    limit = model.detections_per_img
    model.detections_per_img += 5  # rounding decides which of two equal scores takes the last place
    found = varifocal.load(tmp_path / "ours.safetensors").predict(image, threshold=0)
    (expected,) = model([image / 255])
    assert len(found) == len(expected["boxes"][:limit]) >= 50
    gaps = abs(expected["boxes"].numpy()[:, None] - found.boxes).max(2) + (
        expected["labels"].numpy()[:, None] != found.labels
    )
    assert gaps.min(0).max() < 0.01 and len(set(gaps.argmin(0))) == len(found)
    np.testing.assert_allclose(found.scores, expected["scores"][:limit], atol=1e-4)


def test_published_weights_work_by_name(monkeypatch):
    """The published RetinaNet file has frozen statistics and an older numbering of its layers."""
    model = detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None)
    weights = {}
    for name, value in model.state_dict().items():
        name = re.sub(r"(_blocks\.\d)\.0", r"\1", re.sub(r"conv\.(\d)\.0", lambda m: f"conv.{2 * int(m[1])}", name))
        weights |= {} if "num_batches" in name else {name: value}
    weights["backbone.body.bn1.running_var"][0] = 1e-6  # under the eps that it was trained without
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: weights)
    detector = varifocal.load("retinanet_resnet50_fpn")
    assert detector.classes[1] == "person" and len(set(detector.classes)) == 91
    assert torch.equal(detector.network.head.box_tower[3].conv.weight, model.head.regression_head.conv[3][0].weight)
    norm = detector.network.backbone.body.bn1
    assert norm(torch.ones(1, 64, 1, 1)).flatten()[:2].tolist() == pytest.approx([1e3, 1], rel=1e-6)


@pytest.mark.parametrize("modern", [False, True])
def test_reads_mmdetections_vfnet(shared, tmp_path, modern):
    lines = (shared / "reference/vfnet_r50_state_dict_keys.txt").read_text().splitlines()
    weights = {name: torch.rand(json.loads(shape)) for name, shape in (line.split(" ", 1) for line in lines)}
    for name in [name for name in weights if name.startswith("backbone.layer3.5.")] if modern else ():
        weights |= {name.replace(".5.", f".{block}."): weights[name] for block in range(6, 23)}
    config = "dict(style='pytorch', mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)"
    names = tuple(f"thing {i}" for i in range(80))
    meta = {"dataset_meta": {"classes": names}, "cfg": config} if modern else {"CLASSES": names}
    torch.save({"state_dict": weights, "meta": meta}, tmp_path / "theirs.pth")
    detector = varifocal.import_checkpoint(tmp_path / "theirs.pth", out=tmp_path / "ours.safetensors")
    assert detector.network.architecture.options["backbone"] == ("resnet101" if modern else "resnet50")
    assert detector.classes == list(names) and detector.metadata.preprocessing.resized((640, 480)) == (1067, 800)
    assert detector.network.head.refine_scales[3] == weights["bbox_head.scales_refine.3.scale"]
    assert torch.equal(detector.network.neck.outputs[4].weight, weights["neck.fpn_convs.4.conv.weight"])


@pytest.mark.parametrize(
    "config, message",
    [
        ("backbone=dict(depth=50, style='caffe')", "a caffe-style ResNet"),
        ("img_norm_cfg = dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], to_rgb=False)", "BGR.*std of"),
        ("data_preprocessor=dict(\n bgr_to_rgb=False)", "BGR input"),
    ],
)
def test_weights_trained_under_other_preprocessing_are_refused(tmp_path, config, message):
    weights = {"bbox_head.vfnet_cls.bias": torch.zeros(3)}
    torch.save({"state_dict": weights, "meta": {"config": config}}, tmp_path / "theirs.pth")
    with pytest.raises(varifocal.DataError, match=message):
        varifocal.import_checkpoint(tmp_path / "theirs.pth", out=tmp_path / "ours.safetensors")


def test_code_is_never_run_and_other_kinds_are_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    cases = {
        "weights_only=True": {"state_dict": {"weight": torch.zeros(1)}, "meta": Trap()},
        "not expected: conv1.weight": torchvision.models.resnet18().state_dict(),
        "not expected: bbox_head.retina_cls.weight": {"bbox_head.retina_cls.weight": torch.zeros(1)},
        "no state dict": [1, 2],
    }
    for message, contents in cases.items():
        torch.save(contents, tmp_path / "theirs.pth")
        with pytest.raises(varifocal.DataError, match=message):
            varifocal.import_checkpoint(tmp_path / "theirs.pth", out=tmp_path / "ours.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.pth"]
