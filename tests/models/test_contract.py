"""What every detector must do, and a detector from outside the package too."""

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import assert_near, example, plain_iou

import varifocal
from varifocal.assign import Truth
from varifocal.inference.folding import folded
from varifocal.inference.metadata import PostprocessConfig
from varifocal.inference.torch_runner import Candidates, suppress
from varifocal.models.heads import centernet, yolov3
from varifocal.models.heads.class_losses import CLASS_LOSSES
from varifocal.models.heads.corner_pooling import running_max
from varifocal.models.registry import MODELS

BOXES = torch.tensor([[[6.0, 10, 42, 50], [58, 5, 86, 33]], [[45, 21, 90, 58], [5, 6, 35, 30]]])
LABELS = torch.tensor([[0, 1], [1, 2]])
TRUTH = Truth.of([*BOXES], [*LABELS])
NOTHING = Truth.of([*BOXES[:, :0]], [*LABELS[:, :0]])
PIXELS = np.full((2, 64, 96, 3), 40, np.uint8)
for (x1, y1, x2, y2), label, image in zip(TRUTH.boxes.int().tolist(), TRUTH.labels, TRUTH.images):
    PIXELS[image, y1:y2, x1:x2, label] = 250
IMAGES = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) - 128.0) / 64
ONLY_LOSSES = {
    "iou-aware-retinanet": [name for name, loss in CLASS_LOSSES.items() if not loss.predicts_iou],
    "yolov3": yolov3.LOSSES,
    "centernet": [centernet.LOSS],
}


@pytest.fixture(autouse=True)
def with_the_example(monkeypatch):
    monkeypatch.setattr("varifocal.models.registry._registered", {})
    varifocal.register_model("detr", example("detr")["Detr"])


def create(model="vfnet-lite", backbone="test_resnet", **options):
    return varifocal.create(model, backbone=backbone, num_classes=3, pretrained=False, width=32, **options)


def assert_all_learn(network, truth):
    network.zero_grad()
    terms = network.loss(IMAGES, truth)
    sum(terms.values()).backward()
    assert 0 < sum(terms.values()) < torch.inf
    for name, parameter in network.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("model", [*MODELS, "detr"])
def test_overfits_and_predicts_the_same_after_saving(model, tmp_path):
    network = create(model)
    network.mean = (128,) * 3
    network.std = (64,) * 3
    assert_all_learn(network, NOTHING)
    assert_all_learn(network, TRUTH)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    for step in range(150):
        optimizer.zero_grad()
        sum(network.loss(IMAGES, TRUTH).values()).backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (150 - step) / 80)
        optimizer.step()
    detector = varifocal.Detector.from_network(network, list("abc"), 96)
    detector.save(tmp_path / "model.safetensors")
    loaded = varifocal.load(tmp_path)
    for pixels, boxes, labels in zip(PIXELS, BOXES.tolist(), LABELS.tolist()):
        found = detector.predict(pixels, threshold=0.1)
        again = loaded.predict(pixels, threshold=0.1)
        np.testing.assert_allclose(found.boxes, again.boxes, atol=1e-2)
        np.testing.assert_allclose(found.scores, again.scores, atol=1e-4)
        for box, label in zip(boxes, labels):
            assert plain_iou(found.boxes[found.labels == label][0], box) > 0.75
        assert loaded.predict(pixels, threshold=0).scores.min() >= network.min_score


@pytest.mark.parametrize("model, loss", [(m, loss) for m in MODELS for loss in ONLY_LOSSES.get(m, CLASS_LOSSES)])
def test_every_pairing_with_a_loss_trains(model, loss):
    network = create(model, loss=loss)
    assert_all_learn(network, TRUTH)
    assert_all_learn(network, NOTHING)


@pytest.mark.parametrize("model", [*MODELS, "detr"])
def test_a_diverged_network_gives_nan_and_no_error(model):
    assert not sum(create(model).loss(IMAGES * torch.nan, TRUTH).values()).isfinite()


@pytest.mark.parametrize("model", MODELS)
def test_labels_that_count_from_one_are_refused(model):
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        create(model).loss(IMAGES, TRUTH._replace(labels=TRUTH.labels + 1))


@pytest.mark.parametrize("model", ["vfnet", "vfnet-lite"])
@pytest.mark.parametrize("star, refine", [(False, False), (True, False), (False, True)])
def test_star_and_refinement_switch_off(model, star, refine):
    network = create(model, star=star, refine=refine)
    assert ("refined_box" in network(IMAGES, TRUTH)) == refine
    network.eval()
    before = network.diagnose(IMAGES, TRUTH).logits
    first_box = network.head.regress if model == "vfnet" else network.head.propose
    first_box.bias.data[:4] += 1  # the scores follow the box only through the star
    assert torch.equal(network.diagnose(IMAGES, TRUTH).logits, before) != star
    assert_all_learn(network, TRUTH)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model": "yolov3", "loss": "varifocal"}, "it takes ce, alpha-ce, focal"),
        ({"model": "centernet", "loss": "focal"}, "it takes gaussian-focal"),
        ({"model": "fcos", "star": False}, "models that do: vfnet-lite, vfnet"),
        ({"loss": "ce", "gamma": 1}, "has no gamma"),
        ({"loss": "focal", "alpha": 2}, "alpha from 0 to 1"),
        ({"loss": "typo"}, "no loss named 'typo'"),
        ({"model": "ssd"}, "choose from vfnet-lite"),
        ({"backbone": "hf-hub:someone/model"}, "no backbone named"),
    ],
)
def test_senseless_choices_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        create(**options)


@pytest.mark.parametrize(
    "name", ["mobilenetv4_conv_small", "test_convnext", "test_vit", "densenet121", "swin_tiny_patch4_window7_224"]
)
def test_other_kinds_of_backbone_train_and_fold(name):
    network = create(backbone=name)
    assert_all_learn(network, TRUTH)
    assert_near(folded(network)(IMAGES).features, network.eval()(IMAGES).features, 1e-3)


def test_pretrained_early_layers_stay_fixed():
    backbone = create(backbone="resnet18").backbone
    backbone.freeze(trained=True)
    fixed = {name.split(".")[0] for name, parameter in backbone.body.named_parameters() if not parameter.requires_grad}
    assert fixed == {"conv1", "bn1", "layer1"}
    assert not backbone.train().body.layer2[0].bn1.training
    backbone.freeze(trained=False)
    assert backbone.body.conv1.weight.requires_grad and backbone.body.layer2[0].bn1.training


def test_iou_guided_nms_keeps_the_box_with_the_best_predicted_iou():
    boxes = np.float32([[0, 0, 10, 10], [1, 0, 11, 10]])
    rivals = Candidates(boxes, np.float32([0.75, 0.5]), np.zeros(2, np.int64), ious=np.float32([0.6, 0.9]))
    for method, winner in ("greedy", 0), ("iou-guided", 1):
        kept, (_, scores, _) = suppress(rivals, PostprocessConfig(method, 0.5, 0.05))
        assert (kept.item(), scores.item()) == (winner, 0.75)
    network = create("iou-aware-retinanet")
    network.head.classify.bias.data.fill_(0)
    network.head.predict_iou.weight.data.fill_(0)
    network.head.predict_iou.bias.data.fill_(1)
    assert_near(network.detect(IMAGES, 0, 10).ious.unique(), torch.ones(1).sigmoid(), 1e-6)


def test_a_hub_that_is_down_is_asked_once_and_the_way_out_is_given(monkeypatch):
    requests = []

    def offline(url, **_):
        requests.append(url)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", offline)
    with pytest.raises(OSError, match=r"no route.*--backbone-weights.*--no-pretrained"):
        varifocal.create(num_classes=1)
    assert len(requests) == 1


@pytest.mark.parametrize("axis", [2, 3])
def test_corner_pooling_is_a_running_maximum(axis):
    x = torch.randn(2, 3, 5, 7, requires_grad=True)
    grad = torch.randn(2, 3, 5, 7)
    for from_end, expected in (False, x.cummax(axis)[0]), (True, x.flip(axis).cummax(axis)[0].flip(axis)):
        found = running_max(x, axis, from_end)
        assert torch.equal(found, expected)
        assert_near(*(torch.autograd.grad(y, x, grad)[0] for y in (found, expected)), 1e-6)


def test_centernet_finds_the_best_peaks_of_all_its_many_classes():
    maps = torch.randn(200, 6, 7)
    is_peak = maps == torch.nn.functional.max_pool2d(maps, 3, 1, 1)
    expected, best = maps[is_peak].topk(centernet.PEAKS)
    keypoints = centernet.Keypoints(maps.flatten(1).T[None], torch.zeros(1, 42, 2), torch.zeros(1, 42))
    found = centernet._peaks(keypoints, 6, 7, centernet.PEAKS)
    places = is_peak.nonzero()[best]
    assert torch.equal(found.scores[0], expected.sigmoid()) and torch.equal(found.labels[0], places[:, 0])
    assert torch.equal(found.points[0], places[:, [2, 1]].float() * centernet.STRIDE)


@pytest.mark.parametrize("backbone", ["levit_128s", "inception_v3"])  # one image size; maps off the strides' grid
def test_an_unfit_backbone_is_refused(backbone):
    with pytest.raises(ValueError, match=f"{backbone} cannot serve as a backbone"):
        varifocal.create(backbone=backbone, num_classes=1, pretrained=False)


def test_the_iou_estimate_is_also_taught_on_confident_boxes_that_fit_nothing():
    network = create("iou-aware-retinanet")
    network.head.predict_iou.weight.data.fill_(0)
    network.head.classify.weight.data.fill_(0)
    pushes = []
    for class_logit in -20, 20:
        network.head.classify.bias.data.fill_(class_logit)
        (grad,) = torch.autograd.grad(network.loss(IMAGES, TRUTH)["iou"], network.head.predict_iou.bias)
        pushes.append(grad.sum())
    assert pushes[1] > pushes[0] + 0.5  # three rivals to a positive, each estimated at 0.5 and fitting badly
