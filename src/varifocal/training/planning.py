"""Turning a data set and what was asked for into a full plan and its first network."""

import math
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from varifocal.data.holdout import TrainingSplits
from varifocal.data.images import fit_levels
from varifocal.data.sizing import suitable_size
from varifocal.devices import best_precision, free_memory
from varifocal.evaluation.scored import detection_limit
from varifocal.inference import migration
from varifocal.inference.detector import Detector
from varifocal.inference.loading import load
from varifocal.inference.metadata import CANDIDATES_PER_OBJECT, ModelMetadata
from varifocal.inference.torch_runner import default_metadata, torch_runner_of
from varifocal.models import registry
from varifocal.models.contract import Architecture, DetectionModel, RunFacts, check_is_model
from varifocal.records import Dataset, Split
from varifocal.training.choices import with_backbone_rate, with_geometry
from varifocal.training.fine_tuning import carry_over
from varifocal.training.memory import images_that_fit
from varifocal.training.optimizers import BASE_BATCH_SIZE, BASE_RATES, scaled_rate
from varifocal.training.processes import Processes
from varifocal.training.run_folder import Plan, describe
from varifocal.training.settings import BUILDER_OPTIONS, LENGTHS, Settings, check
from varifocal.training.transforms import Transform

DEFAULT_STEPS = 2500  # about this many,
DEFAULT_EPOCHS = 12, 150  # within these bounds
SHORT_RUN_BATCH = 6  # as on a CPU
MIN_CROP = 224  # pixels
CROP_SHARE = 0.4  # of the size
FIXED_BY_WEIGHTS = "backbone", "width", "depth"  # fine-tuning cannot change them


@dataclass(frozen=True)
class Request:
    """What the caller asked for."""

    given: dict[str, Any]  # settings
    parts: dict[str, Any] = field(default_factory=dict)  # builder options that are Python objects, such as a loss
    network: DetectionModel | None = None
    transform: Transform | None = None

    def objects(self) -> list[str]:
        """The names of the Python objects. No file holds them, so a resumed run must be given them again."""
        objects = self.parts | {"network": self.network, "transform": self.transform}
        return sorted(name for name, value in objects.items() if value is not None)


def make_plan(
    request: Request, dataset: Dataset, splits: TrainingSplits, processes: Processes
) -> tuple[Plan, DetectionModel]:
    most_objects = int(np.diff(splits.train.starts).max())
    start = None
    if request.network is not None:
        network = request.network
        architecture = identify_own_network(request, dataset.classes)
    else:
        start = _starting_point(request.given)
        network = _new_network(request, start, len(dataset.classes), most_objects)
        assert network.architecture
        architecture = network.architecture
    if start:
        processes.say(f"starting from {request.given['init']}; {carry_over(start, network, dataset.classes)}")

    facts = RunFacts(len(splits.train), most_objects, processes.device.type, request.given)
    settings = _settings(network, architecture, facts, splits.train, processes)
    metadata = _metadata(network, settings, dataset, splits, start)
    settings = with_geometry(settings, splits.train, metadata, processes.say)
    if network.starts_trained and not start and "backbone_rate" not in request.given:
        settings = with_backbone_rate(settings, splits.train, metadata, processes.say)
    metadata = replace(metadata, preprocessing=replace(metadata.preprocessing, stretch=bool(settings.stretch)))
    return Plan(settings, architecture, metadata, describe(dataset), network.starts_trained, request.objects()), network


def identify_own_network(request: Request, classes: list[str]) -> Architecture:
    """It must be one that can be saved, and it is better to learn that before training than after."""
    network = check_is_model(request.network)
    for name in "model", "init", "backbone_weights", "model_options", *BUILDER_OPTIONS:
        if name in request.given | request.parts:
            raise ValueError(f"{name} cannot apply to a network that is already built; pass it to `varifocal.create`")
    if network.architecture and network.architecture.num_classes != len(classes):
        raise ValueError(f"the network has {network.architecture.num_classes} classes, but the data {len(classes)}")
    return registry.identify(network, len(classes))


def resolve_architecture(given: dict[str, Any]) -> Architecture:
    """The model and all the options that these settings lead to. Senseless ones raise, as they would in `train`."""
    network = registry.build(_architecture(Request(given), _starting_point(given), num_classes=1))
    _nms_method(network, given.get("nms"))
    assert network.architecture
    return network.architecture


def _starting_point(given: dict[str, Any]) -> Detector | None:
    if "init" not in given:
        return None
    return load(given["init"], device="cpu")


def _new_network(request: Request, start: Detector | None, num_classes: int, most_objects: int) -> DetectionModel:
    architecture = _architecture(request, start, num_classes)
    if not start and "most_objects" in registry.default_options(architecture.model):
        architecture = replace(architecture, options={"most_objects": most_objects} | architecture.options)

    settings = Settings(**request.given)
    pretrained: bool | Path = settings.pretrained
    if settings.backbone_weights:
        pretrained = Path(settings.backbone_weights)
    if start:
        pretrained = False
    network = registry.build(architecture, pretrained)
    network.freeze(trained=start is not None or network.starts_trained)
    return network


def _architecture(request: Request, start: Detector | None, num_classes: int) -> Architecture:
    given = request.given
    options = {name: given[name] for name in BUILDER_OPTIONS if name in given}
    options |= given.get("model_options", {}) | request.parts
    if start is None:
        return Architecture(given.get("model", registry.DEFAULT_MODEL), num_classes, options)

    old = torch_runner_of(start).network.architecture
    assert old
    fixed = {name: old.options[name] for name in FIXED_BY_WEIGHTS if name in old.options}
    if not migration.is_named(old.model, given.get("model", old.model)):
        fixed["model"] = old.model
    for name, value in (given | options).items():
        if fixed.get(name, value) != value:
            raise ValueError(f"{given['init']} has the {name} {fixed[name]}, which cannot become {value}")
    inherited = dict(old.options)
    if "loss" in options and options["loss"] != inherited.get("loss"):
        inherited.pop("alpha", None)
        inherited.pop("gamma", None)
    return Architecture(old.model, num_classes, inherited | options)


def _settings(
    network: DetectionModel, architecture: Architecture, facts: RunFacts, train: Split, processes: Processes
) -> Settings:
    """What was given comes first, then the model's recipe, and then what suits the data and the device."""
    recipe = dict(network.recipe(facts))
    if facts.given.keys() & LENGTHS:
        recipe = {name: value for name, value in recipe.items() if name not in LENGTHS}
    base_rate = recipe.pop("lr", None)
    chosen = check(recipe | dict(facts.given))

    size = chosen.size or suitable_size(train, chosen.detail)
    crop = chosen.crop or _crop(size, processes)
    batch_size = chosen.batch_size
    if not batch_size:
        side = crop if chosen.augment else size
        per_pass = _images_per_pass(side, len(train), chosen.epochs, processes)
        per_pass = _within_memory(per_pass, network, side, chosen.precision, processes)
        batch_size = per_pass * processes.world_size * chosen.accumulate
    optimizer = chosen.optimizer or "adamw"
    lr = chosen.lr or scaled_rate(base_rate or BASE_RATES[optimizer], optimizer, batch_size / BASE_BATCH_SIZE)
    epochs = chosen.epochs
    if not (chosen.minutes or chosen.epochs or chosen.steps):
        epochs = int(np.clip(DEFAULT_STEPS / math.ceil(len(train) / batch_size), *DEFAULT_EPOCHS))

    return replace(
        chosen,
        **_as_settings(architecture),
        nms=_nms_method(network, chosen.nms),
        size=size,
        crop=crop,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        epochs=epochs,
    )


def _as_settings(architecture: Architecture) -> dict[str, Any]:
    """A model of the caller's may use a setting's name for an option of another type, which is left out."""
    settings: dict[str, Any] = {"model": architecture.model}
    for name in architecture.options.keys() & set(BUILDER_OPTIONS) - set(architecture.custom):
        with suppress(ValueError):
            settings[name] = getattr(check({name: architecture.options[name]}), name)
    return settings


def _nms_method(network: DetectionModel, asked: str | None) -> str:
    methods = [network.nms or "none", *network.other_nms]
    if asked not in (None, *methods):
        raise ValueError(f"this model cannot use the NMS {asked!r}; it takes {', '.join(methods)}")
    return asked or methods[0]


def _crop(size: int, processes: Processes) -> int:
    """A CPU pays for every pixel, so it learns fastest from small crops. A GPU would sit idle on them."""
    if processes.device.type != "cpu":
        return size
    return min(size, max(MIN_CROP, round(CROP_SHARE * size)))


def _images_per_pass(side: int, num_images: int, epochs: int | None, processes: Processes) -> int:
    """For each process. From as many images, more steps learn more; but a GPU takes a larger batch in the same time."""
    if processes.device.type == "cpu":
        count = np.clip(round(300_000 / side**2), 4, 8)
    else:
        count = np.clip(round(7_000_000 / side**2), 4, 16)
        if epochs:
            keeps_the_steps = epochs * num_images // (DEFAULT_STEPS * processes.world_size)
            count = min(count, max(keeps_the_steps, SHORT_RUN_BATCH))
    return max(2, min(int(count), num_images // processes.world_size))


def _within_memory(wanted: int, network: DetectionModel, side: int, precision: str | None, processes: Processes) -> int:
    """Fewer images, if the fullest of the GPUs has no room for those `wanted`."""
    count = wanted
    free_bytes = free_memory(processes.device)
    if free_bytes is not None:
        count = images_that_fit(network, side, precision or best_precision(processes.device), free_bytes)
    count = max(2, min(wanted, *processes.all_gather(count)))
    if count < wanted:
        processes.say(f"the GPU has memory for only {count} images at a time; --accumulate gives larger batches")
    return count


def _metadata(
    network: DetectionModel, settings: Settings, dataset: Dataset, splits: TrainingSplits, start: Detector | None
) -> ModelMetadata:
    assert settings.size
    metadata = default_metadata(network, dataset.classes, settings.size)
    levels = fit_levels(splits.train.paths)
    preprocessing = replace(metadata.preprocessing, short_side=settings.short_side, levels=levels)
    memory = splits.memory
    if start:
        earlier = start.metadata.preprocessing
        preprocessing = replace(preprocessing, mean=earlier.mean, std=earlier.std)
        memory = memory and memory.including(start.metadata.memory)

    limit = detection_limit(splits.train)
    method: Any = settings.nms
    postprocess = replace(
        metadata.postprocess, method=method, max_detections=limit, per_level=CANDIDATES_PER_OBJECT * limit
    )
    return replace(
        metadata,
        category_ids=dataset.category_ids(),
        preprocessing=preprocessing,
        postprocess=postprocess,
        memory=memory,
    )
