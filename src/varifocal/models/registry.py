"""Models by name. A model file holds a name from here and JSON options, so it can never make us import code."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from varifocal.models.contract import Architecture, DetectionModel, check_is_model, evaluating
from varifocal.models.depthwise import Depthwise
from varifocal.models.heads import (
    atss,
    centernet,
    fcos,
    retinanet,
    torchvision_heads,
    vfnet,
    vfnet_lite,
    vfnet_lite_v1,
    yolov3,
)

Builder = Callable[..., DetectionModel]

DEFAULT_MODEL = "vfnet-lite"
MAX_CLASSES = 100_000
MODELS: dict[str, Builder] = {
    "vfnet-lite": vfnet_lite.build,
    "vfnet": vfnet.build,
    "retinanet": retinanet.build,
    "iou-aware-retinanet": retinanet.build_iou_aware,
    "fcos": fcos.build,
    "atss": atss.build,
    "yolov3": yolov3.build,
    "centernet": centernet.build,
}
_FOR_EXISTING_WEIGHTS: dict[str, Builder] = {
    "vfnet-lite-v1": vfnet_lite_v1.build,
    "torchvision-retinanet": torchvision_heads.build_retinanet,
    "torchvision-fcos": torchvision_heads.build_fcos,
}
_registered: dict[str, Builder] = {}


def register_model(name: str, build: Builder) -> None:
    """Make a model of your own usable by name in `create`, `train`, `compare` and `load`.

    `build(num_classes=..., **options)` returns a `varifocal.models.DetectionModel`; its class will do. Its keywords
    are the model's options. If it takes `pretrained`, that is False when the weights are about to be loaded.
    If it has the option `most_objects`, `train` sets that to the most objects in one training image.
    """
    if not isinstance(name, str) or not callable(build):
        raise TypeError("register_model takes a name, and a function or class that builds the network")
    if name in MODELS or name in _FOR_EXISTING_WEIGHTS:
        raise ValueError(f"{name!r} is a built-in model; choose another name")
    _registered[name] = build


def create(
    model: str = DEFAULT_MODEL, *, num_classes: int, pretrained: bool | Path = True, **options: Any
) -> DetectionModel:
    """Build a detector as an `nn.Module`, for `train(network=...)` or for a training loop of your own.

    `options` are the model's own, such as `backbone`, `width` and `loss`.

    >>> from varifocal.assign import Truth
    >>> network = create("vfnet", num_classes=3, backbone="resnet18", pretrained=False)
    >>> truth = Truth.of([torch.tensor([[8.0, 8, 40, 56]])], [torch.tensor([2])])
    >>> list(network.loss(torch.randn(1, 3, 64, 96), truth))
    ['class', 'box', 'refined_box']
    """
    given = {name: value for name, value in options.items() if value is not None}
    network = build(Architecture(model, num_classes, given), pretrained)
    network.freeze(trained=network.starts_trained)
    return network


def build(architecture: Architecture, pretrained: bool | Path = False) -> DetectionModel:
    """The network, with its options as resolved in `network.architecture`."""
    model = architecture.model
    if not 1 <= architecture.num_classes <= MAX_CLASSES:
        raise ValueError(f"num_classes must be from 1 to {MAX_CLASSES:,}, not {architecture.num_classes}")
    for name in architecture.options:
        _check_option(model, name)

    arguments = dict(architecture.options, num_classes=architecture.num_classes)
    if _takes(model, "pretrained"):
        arguments["pretrained"] = pretrained
    network = check_is_model(_builder(model)(**arguments))
    if arguments.get("pretrained"):
        network.starts_trained = True

    # Defaults are saved too, so that a file keeps its meaning when they change.
    options = default_options(model) | architecture.options
    custom = [name for name, value in architecture.options.items() if not _is_json(value)]
    options |= {name: value for name, value in network.resolved_options.items() if name in options}
    options = {name: value for name, value in options.items() if value is not None and _is_json(value)}
    network.architecture = Architecture(model, architecture.num_classes, options, architecture.custom or custom)
    return network


def default_options(model: str) -> dict[str, Any]:
    """Each option that the model's builder declares, with its default."""
    return {
        name: parameter.default
        for name, parameter in _parameters(model).items()
        if parameter.default is not parameter.empty and name not in ("num_classes", "pretrained")
    }


def identify(network: DetectionModel, num_classes: int) -> Architecture:
    """The architecture that gives this very network again. One that would load as something else is refused."""
    reason = f"no registered model builds a {type(network).__name__}"
    for candidate in _candidate_architectures(network, num_classes):
        saved_form = msgspec.json.decode(msgspec.json.encode(candidate), type=Architecture)
        try:
            with torch.random.fork_rng(devices=[]):
                rebuilt = build(saved_form)
        except TypeError, ValueError:  # a builder that needs other options
            continue
        difference = _difference(network, rebuilt)
        if difference is None:
            assert rebuilt.architecture
            return rebuilt.architecture
        if candidate is network.architecture:
            reason = f"it would load as the model {candidate.model!r}, but {difference}"
    raise ValueError(
        f"this network cannot be saved: {reason}. Write a function build(num_classes, ...) that makes it, call "
        'varifocal.register_model("a-name", build), and make the network with varifocal.create("a-name", ...)'
    )


def _candidate_architectures(network: DetectionModel, num_classes: int) -> Iterator[Architecture]:
    if network.architecture:
        yield network.architecture
    for name in _registered:  # the user may have called their builder directly
        yield Architecture(name, num_classes)


@torch.no_grad()
def _difference(network: DetectionModel, rebuilt: DetectionModel) -> str | None:
    """How the two differ in their modules, their weights' shapes, or what they compute from the same weights."""
    classes = {name: _class_name(module) for name, module in network.named_modules()}
    rebuilt_classes = {name: _class_name(module) for name, module in rebuilt.named_modules()}
    for name in classes | rebuilt_classes:
        if classes.get(name) != rebuilt_classes.get(name):
            return f"its {name or 'class'} is {classes.get(name, 'missing')}, not {rebuilt_classes.get(name, 'absent')}"

    weight = next(network.parameters())
    try:
        rebuilt.to(weight.device, weight.dtype).load_state_dict(network.state_dict())
    except RuntimeError:
        return "its weights have other names or shapes"

    probe = torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0)).to(weight)
    with evaluating(network):
        expected = network.detect(probe, 0.0, 100)
    found = rebuilt.eval().detect(probe, 0.0, 100)
    for ours, theirs in zip(expected[:2], found[:2]):
        sorted_pair = ours.flatten().sort().values, theirs.flatten().sort().values
        if ours.shape != theirs.shape or not torch.allclose(*sorted_pair, rtol=1e-3, atol=1e-5, equal_nan=True):
            return "it gives other detections from the same weights"
    return None


def _class_name(module: torch.nn.Module) -> str:
    kind = torch.nn.Conv2d if type(module) is Depthwise else type(module)  # the same layer, while it trains
    return f"{kind.__module__}.{kind.__qualname__}"


def _builder(model: str) -> Builder:
    builders = MODELS | _FOR_EXISTING_WEIGHTS | _registered
    if model not in builders:
        raise ValueError(
            f"there is no model named {model!r}; choose from {', '.join(MODELS | _registered)}. "
            f"For a model of your own, first call varifocal.register_model({model!r}, build)"
        )
    return builders[model]


def _parameters(model: str) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(_builder(model)).parameters)


def _takes(model: str, option: str) -> bool:
    parameters = _parameters(model)
    return option in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _check_option(model: str, option: str) -> None:
    if option in ("num_classes", "pretrained") or not _takes(model, option):
        having = [name for name in MODELS | _registered if option in default_options(name)]
        raise ValueError(f"{model} has no option {option!r}; models that do: {', '.join(having) or 'none'}")


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)
