"""Taking up a saved run: what must be as it was, and what may change."""

import math
from copy import replace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from varifocal.inference import migration, model_file
from varifocal.models.contract import DetectionModel
from varifocal.records import Dataset
from varifocal.training import run_folder
from varifocal.training.optimizers import scaled_rate
from varifocal.training.planning import Request, identify_own_network
from varifocal.training.processes import Processes
from varifocal.training.run_folder import Checkpoint, History, Plan

MAY_CHANGE = "batch_size", "accumulate", "size"  # so that a run that ran out of memory can go on


def resume_plan(folder: Path, saved: Checkpoint, request: Request, dataset: Dataset, processes: Processes) -> Plan:
    """It may move `saved.history` to the step that a new batch size calls for."""
    plan = saved.plan
    given = request.given
    run_folder.refuse_changes(folder, plan.data, dict.fromkeys(plan.data) | run_folder.describe(dataset))
    settings = {name: value for name, value in asdict(plan.settings).items() if value is not None}
    before = plan.architecture.options | settings
    if "model" in given and migration.is_named(plan.architecture.model, given["model"]):
        before["model"] = given["model"]
    if saved.history.finished:
        run_folder.refuse_changes(folder, before, given)
        return plan

    run_folder.refuse_changes(folder, before, {name: given[name] for name in given if name not in MAY_CHANGE})
    if request.objects() != plan.objects:
        raise ValueError(
            f"{folder} cannot be resumed: it began with the Python objects {plan.objects}, and now has "
            f"{request.objects()}. Call varifocal.train with the same ones"
        )
    changes = {name: given[name] for name in MAY_CHANGE if name in given and given[name] != before[name]}
    for name, value in changes.items():
        processes.say(f"{name} changes from {before[name]} to {value}")
    return _changed(plan, saved.history, changes, keep_lr="lr" in given)


def _changed(plan: Plan, history: History, changes: dict[str, Any], keep_lr: bool) -> Plan:
    old = plan.settings
    new = replace(old, **changes)
    metadata = plan.metadata
    assert old.batch_size and old.crop and old.lr
    if "size" in changes:
        new = replace(new, crop=min(old.crop, changes["size"]))
        metadata = replace(metadata, preprocessing=replace(metadata.preprocessing, long_side=changes["size"]))
    if "batch_size" in changes:
        batch_ratio = changes["batch_size"] / old.batch_size
        if not keep_lr:
            new = replace(new, lr=scaled_rate(old.lr, old.optimizer, batch_ratio))
        if not old.steps:  # go on from the same epoch
            history.step = math.ceil(history.step / batch_ratio)
    return replace(plan, settings=new, metadata=metadata)


def resume_network(folder: Path, plan: Plan, request: Request) -> DetectionModel:
    """The run's network, ready for the checkpoint's weights."""
    if request.network is not None:
        architecture = identify_own_network(request, plan.metadata.classes)
        before = {"model": plan.architecture.model} | plan.architecture.options
        run_folder.refuse_changes(folder, before, {"model": architecture.model} | architecture.options)
        return request.network
    architecture = replace(plan.architecture, options=plan.architecture.options | request.parts)
    network = model_file.rebuild(folder / run_folder.CHECKPOINT, architecture)
    network.freeze(trained=plan.from_weights)
    return network
