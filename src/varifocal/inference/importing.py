"""MMDetection's and torchvision's weights as models of ours."""

import os
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from varifocal import files
from varifocal.console import say
from varifocal.data.names import listed
from varifocal.devices import choose_device
from varifocal.inference import model_file
from varifocal.inference.detector import Detector
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig, Preprocessing
from varifocal.inference.torch_runner import TorchRunner, torch_runner_of
from varifocal.models import registry
from varifocal.models.contract import IMAGENET_MEAN, IMAGENET_STD, Architecture, DetectionModel
from varifocal.records import DataError, Id

TORCHVISION_MODELS = "retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn"
LONG_SIDE = 1333
SHORT_SIDE = 800
COCO_CATEGORY_IDS = 91  # torchvision has a class for each, used or not
_NORM_EPS = 1e-5
Weights = dict[str, Tensor]

# From the start of a source's key to ours. The first rule that matches applies.
_MMDETECTION = {
    r"backbone\.": "backbone.body.",
    r"neck\.lateral_convs\.(\d)\.conv": r"neck.laterals.\1",
    r"neck\.fpn_convs\.(\d)\.conv": r"neck.outputs.\1",
    r"bbox_head\.cls_convs": "head.class_tower",
    r"bbox_head\.reg_convs": "head.box_tower",
    r"bbox_head\.vfnet_reg_conv": "head.box_block.0",
    r"bbox_head\.vfnet_reg_refine_dconv": "head.refine_star",
    r"bbox_head\.vfnet_reg_refine": "head.refine",
    r"bbox_head\.vfnet_reg": "head.regress",
    r"bbox_head\.vfnet_cls_dconv": "head.class_star",
    r"bbox_head\.vfnet_cls": "head.classify",
}
_TORCHVISION = {
    r"backbone\.fpn\.inner_blocks\.(\d)(\.0)?": r"neck.laterals.\1",
    r"backbone\.fpn\.layer_blocks\.(\d)(\.0)?": r"neck.outputs.\1",
    r"backbone\.fpn\.extra_blocks\.p6": "neck.outputs.3",
    r"backbone\.fpn\.extra_blocks\.p7": "neck.outputs.4",
    r"head\.classification_head\.cls_logits": "head.classify",
    r"head\.regression_head\.bbox_reg": "head.regress",
    r"head\.regression_head\.bbox_ctrness": "head.centre",
}


def import_checkpoint(checkpoint: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> Detector:
    """Convert a checkpoint of MMDetection's VFNet, or of torchvision's RetinaNet or FCOS, and save it as `out`."""
    path = Path(checkpoint)
    out = Path(out)
    if out.exists():
        raise FileExistsError(f"{out} already exists; choose another name")
    if not path.exists() and str(checkpoint) in TORCHVISION_MODELS:
        detector = download_torchvision(str(checkpoint), "cpu")
    else:
        weights, meta = _read(path)
        if any(name.startswith(("bbox_head.", "neck.")) for name in weights):
            detector = _from_mmdetection(path, weights, meta)
        else:
            detector = _from_torchvision(path, weights)
    network = torch_runner_of(detector).network
    assert network.architecture
    files.save({out: model_file.encode(network, network.architecture, detector.metadata)}, "import")
    return detector


def download_torchvision(name: str, device: str | torch.device | None) -> Detector:
    from torchvision.models import get_model_weights

    published = get_model_weights(name)["COCO_V1"]
    try:
        weights = published.get_state_dict(check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"{name} could not be downloaded ({error}); get {published.url} and run `varifocal import` on it"
        ) from error
    detector = _from_torchvision(Path(name), weights)
    torch_runner_of(detector).network.to(choose_device(device))
    return detector


def _read(path: Path) -> tuple[Weights, dict[str, Any]]:
    """The state dict, and MMDetection's `meta` if there is one."""
    if not path.is_file():
        raise DataError(f"{path}: no such file")
    try:
        if path.suffix == ".safetensors":
            contents: Any = safetensors.torch.load_file(path)
        else:
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{path}: refused by weights_only=True: it is damaged or holds more than tensors and plain values, "
            "and opening it otherwise could run code. Save its state_dict alone, in the program that made it"
        ) from error
    except Exception as error:  # a file of another kind can fail in any way
        raise DataError(f"{path}: truncated or not a PyTorch checkpoint ({str(error)[:120]})") from error
    if not isinstance(contents, dict):
        contents = {}
    usual_keys = "state_dict", "model", "model_state_dict"
    weights = next((contents[key] for key in usual_keys if key in contents), contents)
    if not isinstance(weights, dict) or not weights or not all(isinstance(v, Tensor) for v in weights.values()):
        raise DataError(f"{path}: it holds no state dict; its keys are {listed([*map(str, contents)], 6) or 'none'}")
    weights = {str(name).removeprefix("module."): value for name, value in weights.items()}
    meta = contents.get("meta")
    return weights, meta if isinstance(meta, dict) else {}


def _renamed(name: str, rules: dict[str, str]) -> str:
    for old, new in rules.items():
        if re.match(old, name):
            return re.sub(f"^{old}", new, name)
    return name


def rename_mmdetection(weights: Weights) -> tuple[Weights, dict[str, str]]:
    """The weights under our names, and the source's name for each."""
    weights = dict(weights)
    for theirs, ours in ("scales", "scales"), ("scales_refine", "refine_scales"):
        names = [f"bbox_head.{theirs}.{level}.scale" for level in range(5)]
        if all(name in weights for name in names):
            weights[f"head.{ours}"] = torch.stack([weights.pop(name).squeeze() for name in names])
    sources = {_renamed(name, _MMDETECTION): name for name in weights}
    return {ours: weights[theirs] for ours, theirs in sources.items()}, sources


def _count_classes(weights: Weights, anchors_per_cell: int = 1) -> int:
    if "head.classify.bias" not in weights:
        return 1  # the missing key is reported with the others
    return max(1, weights["head.classify.bias"].numel() // anchors_per_cell)


def _resnet(weights: Weights) -> str:
    return "resnet101" if "backbone.body.layer3.22.conv1.weight" in weights else "resnet50"


def _from_mmdetection(path: Path, source: Weights, meta: dict[str, Any]) -> Detector:
    config = str(meta.get("cfg") or meta.get("config") or "")
    _check_mmdetection_config(path, config)
    weights, sources = rename_mmdetection(source)
    num_classes = _count_classes(weights)
    network = _filled(path, Architecture("vfnet", num_classes, {"backbone": _resnet(weights)}), weights, sources)
    if not config:
        say(f"{path} holds no config, so it is taken to have a PyTorch-style ResNet and ImageNet's RGB normalisation")

    dataset = meta.get("dataset_meta") or {}
    given = meta.get("CLASSES") or dataset.get("classes") or dataset.get("CLASSES") or range(num_classes)
    if isinstance(given, str):
        given = [given]
    names = [str(name) for name in given]
    if len(names) != num_classes:
        raise DataError(f"{path}: it lists {len(names)} class names, but its weights have {num_classes} classes")

    coco_ids = {name: category for category, name in enumerate(_coco_names())}
    ids: list[Id] = [coco_ids.get(name.replace("_", " "), 0) for name in names]
    if num_classes != 80 or not all(ids):
        ids = list(range(1, num_classes + 1))
    preprocessing = Preprocessing(LONG_SIDE, IMAGENET_MEAN, IMAGENET_STD, SHORT_SIDE, "mmdetection")
    metadata = ModelMetadata(names, ids, preprocessing, PostprocessConfig("greedy", 0.6, 0.05))
    return Detector(TorchRunner(network), metadata)


def _check_mmdetection_config(path: Path, config: str) -> None:
    """Refuse what the weights' names and shapes do not show. The config is Python, so it is only searched."""

    def values(key: str, pattern: str) -> list[str]:
        return re.findall(rf"""\b{key}['"]?\s*[=:]\s*{pattern}""", config)

    differences = []
    if "caffe" in values("style", r"""['"](\w+)"""):
        differences.append("a caffe-style ResNet")
    if "False" in values("(?:bgr_)?to_rgb", r"(\w+)"):
        differences.append("BGR input")
    for key, expected in ("mean", IMAGENET_MEAN), ("std", IMAGENET_STD):
        for text in values(key, r"[\[(]([-\d.,\s]+)[\])]"):
            numbers = [float(number) for number in text.replace(",", " ").split()]
            if len(numbers) == 3 and not np.allclose(numbers, expected, atol=0.01):
                differences.append(f"a {key} of {numbers}")
    if differences:
        raise DataError(
            f"{path}: it was trained with {', '.join(dict.fromkeys(differences))}. "
            "Only a PyTorch-style ResNet with ImageNet's RGB normalisation can be imported"
        )


def _from_torchvision(path: Path, source: Weights) -> Detector:
    is_fcos = "head.regression_head.bbox_ctrness.weight" in source
    rules = _TORCHVISION | _torchvision_tower_rules(layers_per_block=3 if is_fcos else 2)
    sources = {_renamed(name, rules): name for name in source}
    weights = {ours: source[theirs] for ours, theirs in sources.items()}
    if is_fcos:
        architecture = Architecture("torchvision-fcos", _count_classes(weights), {"backbone": _resnet(weights)})
        postprocess = PostprocessConfig("greedy", 0.6, 0.2, 100, drop_empty=False)
    else:
        is_v2 = "head.box_tower.0.gn.weight" in weights
        options = {"backbone": _resnet(weights), "norm": is_v2}
        architecture = Architecture("torchvision-retinanet", _count_classes(weights, 9), options)
        postprocess = PostprocessConfig("greedy", 0.5, 0.05, 300, drop_empty=False)
        has_frozen_norms = not any(name.endswith("num_batches_tracked") for name in weights)
        if has_frozen_norms and architecture.num_classes == COCO_CATEGORY_IDS and not is_v2:
            weights |= _scales_without_eps(weights)

    names = [str(label) for label in range(architecture.num_classes)]
    if architecture.num_classes == COCO_CATEGORY_IDS:
        names = [f"unused {label}" if name == "N/A" else name for label, name in enumerate(_coco_names())]
    preprocessing = Preprocessing(LONG_SIDE, IMAGENET_MEAN, IMAGENET_STD, SHORT_SIDE, "torchvision")
    metadata = ModelMetadata(names, list(range(len(names))), preprocessing, postprocess)
    return Detector(TorchRunner(_filled(path, architecture, weights, sources)), metadata)


def _torchvision_tower_rules(layers_per_block: int) -> dict[str, str]:
    rules = {}
    for theirs, ours in ("classification_head", "class_tower"), ("regression_head", "box_tower"):
        old = rf"head\.{theirs}\.conv\."
        rules[old + r"(\d)\.0\."] = rf"head.{ours}.\1.conv."
        rules[old + r"(\d)\.1\."] = rf"head.{ours}.\1.gn."
        for block in range(4):  # FCOS, and RetinaNet's published file, number their layers straight through
            first = block * layers_per_block
            rules[rf"{old}{first}\."] = f"head.{ours}.{block}.conv."
            rules[rf"{old}{first + 1}\."] = f"head.{ours}.{block}.gn."
    return rules


def _scales_without_eps(weights: Weights) -> Weights:
    """The published RetinaNet is trained and served with an eps of 0. These scales cancel the eps that we add."""
    scales = {}
    for name, variance in weights.items():
        scale_name = name.removesuffix("running_var") + "weight"
        if name.endswith("running_var") and scale_name in weights:
            variance = variance.double().clamp(min=torch.finfo(torch.float32).tiny)
            scales[scale_name] = (weights[scale_name] * (1 + _NORM_EPS / variance).sqrt()).float()
    return scales


def _coco_names() -> list[str]:
    """By category id."""
    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    return FCOS_ResNet50_FPN_Weights.COCO_V1.meta["categories"]


def _filled(path: Path, architecture: Architecture, weights: Weights, sources: dict[str, str]) -> DetectionModel:
    network = registry.build(architecture)
    wanted = network.state_dict()
    misfits = {
        "not expected": [sources[name] for name in weights if name not in wanted],
        "of another shape": [sources[n] for n in weights if n in wanted and weights[n].shape != wanted[n].shape],
        "missing": [name for name in wanted if name not in weights and not name.endswith("num_batches_tracked")],
    }
    if any(misfits.values()):
        details = "; ".join(f"{fault}: {listed(names, 5)}" for fault, names in misfits.items() if names)
        raise DataError(
            f"{path}: not MMDetection's VFNet on ResNet-50 or -101, nor torchvision's RetinaNet or FCOS. Keys {details}"
        )
    network.load_state_dict(wanted | weights)
    try:
        model_file.check_finite(network)
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error
    return network.eval()
