"""MMDetection's and torchvision's weights as models of ours."""

import os
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from varifocal.data.names import listed
from varifocal.devices import choose_device
from varifocal.inference import model_file
from varifocal.inference.card import Card, Preprocessing, Suppression
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.network import Architecture, Network
from varifocal.records import DataError, Id

TORCHVISION_MODELS = "retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn"
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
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
    path, out = Path(checkpoint), Path(out)
    if out.exists():
        raise FileExistsError(f"{out} already exists; choose another name")
    if not path.exists() and str(checkpoint) in TORCHVISION_MODELS:
        detector = download_torchvision(str(checkpoint), "cpu")
    else:
        weights, meta = _read(path)
        from_mmdetection = any(name.startswith(("bbox_head.", "neck.")) for name in weights)
        detector = _from_mmdetection(path, weights, meta) if from_mmdetection else _from_torchvision(path, weights)
    out.parent.mkdir(parents=True, exist_ok=True)
    model_file.save(detector, out)
    return detector


def download_torchvision(name: str, device: str | torch.device | None) -> Detector:
    from torchvision.models import get_model_weights

    try:
        weights = get_model_weights(name)["COCO_V1"].get_state_dict(check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        url = get_model_weights(name)["COCO_V1"].url
        raise OSError(
            f"{name} could not be downloaded ({error}); get {url} and run `varifocal import` on it"
        ) from error
    detector = _from_torchvision(Path(name), weights)
    return Detector(TorchRunner(detector.network.to(choose_device(device))), detector.card)


def _read(path: Path) -> tuple[Weights, dict[str, Any]]:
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
    contents = contents if isinstance(contents, dict) else {}
    weights = next((contents[k] for k in ("state_dict", "model", "model_state_dict") if k in contents), contents)
    if not isinstance(weights, dict) or not weights or not all(isinstance(v, Tensor) for v in weights.values()):
        raise DataError(f"{path}: it holds no state dict; its keys are {listed([*map(str, contents)], 6) or 'none'}")
    meta = contents.get("meta")
    return {str(k).removeprefix("module."): v for k, v in weights.items()}, meta if isinstance(meta, dict) else {}


def _renamed(name: str, rules: dict[str, str]) -> str:
    return next((re.sub(f"^{old}", new, name) for old, new in rules.items() if re.match(old, name)), name)


def rename_mmdetection(weights: Weights) -> tuple[Weights, dict[str, str]]:
    """The weights under our names, and the source's name for each."""
    weights = dict(weights)
    for theirs, ours in ("scales", "scales"), ("scales_refine", "refine_scales"):
        names = [f"bbox_head.{theirs}.{level}.scale" for level in range(5)]
        if all(name in weights for name in names):
            weights[f"head.{ours}"] = torch.stack([weights.pop(name).squeeze() for name in names])
    sources = {_renamed(name, _MMDETECTION): name for name in weights}
    return {ours: weights[theirs] for ours, theirs in sources.items()}, sources


def _rows(weights: Weights, per_class: int = 1) -> int:
    return max(1, weights["head.classify.bias"].numel() // per_class) if "head.classify.bias" in weights else 1


def _resnet(weights: Weights) -> str:
    return "resnet101" if "backbone.body.layer3.22.conv1.weight" in weights else "resnet50"


def _from_mmdetection(path: Path, source: Weights, meta: dict[str, Any]) -> Detector:
    weights, sources = rename_mmdetection(source)
    count, dataset = _rows(weights), meta.get("dataset_meta") or {}
    network = _filled(path, Architecture("vfnet", count, _resnet(weights)), weights, sources)
    given = meta.get("CLASSES") or dataset.get("classes") or dataset.get("CLASSES")
    names = [str(name) for name in ([given] if isinstance(given, str) else given or range(count))]
    if len(names) != count:
        raise DataError(f"{path}: it lists {len(names)} class names, but its weights have {count} classes")
    coco = {name: category for category, name in enumerate(_coco_names())}
    ids: list[Id] = [coco.get(name.replace("_", " "), 0) for name in names]
    ids = ids if count == 80 and all(ids) else list(range(1, count + 1))
    preprocessing = Preprocessing(1333, _MEAN, _STD, 800, "mmdetection")
    return Detector(TorchRunner(network), Card(names, ids, preprocessing, Suppression("greedy", 0.6, 0.05)))


def _from_torchvision(path: Path, source: Weights) -> Detector:
    is_fcos = "head.regression_head.bbox_ctrness.weight" in source
    rules = dict(_TORCHVISION)
    for theirs, ours in ("classification_head", "class_tower"), ("regression_head", "box_tower"):
        old, new = rf"head\.{theirs}\.conv\.", f"head.{ours}."
        rules |= {old + r"(\d)\.0\.": new + r"\1.conv.", old + r"(\d)\.1\.": new + r"\1.gn."}
        for block in range(4):  # FCOS, and RetinaNet's published file, number their layers straight through
            first = block * (3 if is_fcos else 2)
            rules |= {rf"{old}{first}\.": f"{new}{block}.conv.", rf"{old}{first + 1}\.": f"{new}{block}.gn."}
    sources = {_renamed(name, rules): name for name in source}
    weights = {ours: source[theirs] for ours, theirs in sources.items()}
    count = _rows(weights, 1 if is_fcos else 9)
    switches = {"torchvision": True} | ({} if is_fcos else {"norm": "head.box_tower.0.gn.weight" in weights})
    frozen = not any(name.endswith("num_batches_tracked") for name in weights)
    if frozen and count == 91 and not is_fcos and not switches["norm"]:  # trained, and served, with an eps of 0
        weights |= {name: value - _NORM_EPS for name, value in weights.items() if name.endswith("running_var")}
    architecture = Architecture("fcos" if is_fcos else "retinanet", count, _resnet(weights), switches=switches)
    names = _coco_names() if count == 91 else [str(label) for label in range(count)]
    iou, min_score, limit = (0.6, 0.2, 100) if is_fcos else (0.5, 0.05, 300)
    card = Card(
        [f"unused {label}" if name == "N/A" else name for label, name in enumerate(names)],
        list(range(count)),
        Preprocessing(1333, _MEAN, _STD, 800, "torchvision"),
        Suppression("greedy", iou, min_score, limit, drop_empty=False),
    )
    return Detector(TorchRunner(_filled(path, architecture, weights, sources)), card)


def _coco_names() -> list[str]:
    """By category id."""
    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    return FCOS_ResNet50_FPN_Weights.COCO_V1.meta["categories"]


def _filled(path: Path, architecture: Architecture, weights: Weights, sources: dict[str, str]) -> Network:
    network = Network(architecture)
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
    return network.eval()
