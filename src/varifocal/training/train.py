"""A run from start to finish."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from varifocal.data import load_dataset
from varifocal.data.checks import quick_checks
from varifocal.data.holdout import TrainingSplits, resume_splits, split_for_training
from varifocal.data.merging import with_classes
from varifocal.inference import model_file
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import torch_runner_of
from varifocal.models.contract import DetectionModel
from varifocal.records import DataPaths, Dataset
from varifocal.report.training import write_training_report
from varifocal.training import run_folder
from varifocal.training.batches import Batches
from varifocal.training.callbacks import Callback
from varifocal.training.memory import keeping_cpu_plans
from varifocal.training.planning import Request, make_plan
from varifocal.training.processes import Processes, init_distributed
from varifocal.training.resuming import resume_network, resume_plan
from varifocal.training.run_folder import History, Plan
from varifocal.training.settings import BUILDER_OPTIONS, LENGTHS, Settings, gather
from varifocal.training.state import TrainState
from varifocal.training.trainer import Trainer
from varifocal.training.transforms import Transform


def train(
    data: DataPaths,
    *,
    out: str | os.PathLike[str],
    format: str | None = None,
    resume: bool = False,
    config: str | os.PathLike[str] | None = None,
    device: str | None = None,
    report: bool = True,
    network: DetectionModel | None = None,
    transform: Transform | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Detector:
    """Train on one data set or several, write the run to the folder `out`, and return its best model.

    `options` are the fields of `Settings`, which are also the command's options. `config` is a TOML file of them.
    `loss`, `box_loss` and `assigner` may also be functions.

    `network` is trained in place of a model chosen by name, and ends with the best weights.
    `transform(pixels, boxes, labels, rng)` returns the first three, changed. Each of `callbacks` is given an `Event`.
    """
    parts = {name: options.pop(name) for name in BUILDER_OPTIONS if callable(options.get(name))}
    request = Request(gather(config, options), parts, network, transform)
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise TypeError("callbacks must be a list of functions, each of which takes an event")
    folder = Path(out)
    dataset = load_dataset(data, format=format, with_test=False)

    with keeping_cpu_plans(), init_distributed(device) as processes, ExitStack() as stack:
        if processes.is_main_process:
            stack.enter_context(run_folder.claimed(folder, resume))
        stack.enter_context(torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())

        history, splits = _train(folder, request, data, dataset, processes, callbacks)
        detector = _best_model(folder, processes)
        if report and processes.is_main_process and not (folder / run_folder.REPORT).exists():
            run_folder.write_metrics(folder, history)  # in case a crash came just after the last checkpoint
            write_training_report(
                detector,
                splits,
                folder / run_folder.REPORT,
                epochs=history.epochs,
                validations=history.validations,
                root=dataset.root,
                run_seconds=history.seconds,
            )
    if network is not None:
        network.load_state_dict(torch_runner_of(detector).network.state_dict())
    return detector


def _train(
    folder: Path,
    request: Request,
    data: DataPaths,
    dataset: Dataset,
    processes: Processes,
    callbacks: Sequence[Callback],
) -> tuple[History, TrainingSplits]:
    """Begin the run or take it up, and finish it. Gives its history and its splits."""
    saved = processes.broadcast(run_folder.read_checkpoint(folder) if processes.is_main_process else None)
    if saved is None:
        tensors: dict[str, torch.Tensor] = {}
        history = History()
        splits = split_for_training(dataset)
        torch.manual_seed(Settings(**request.given).seed)
        plan, network = make_plan(request, dataset, splits, processes)
        _check_processes_agree(plan, processes)
    else:
        tensors, checkpoint = saved
        history = checkpoint.history
        if set(dataset.classes) < set(checkpoint.plan.metadata.classes):  # version 1 kept Roboflow's unused category
            dataset = with_classes(dataset, checkpoint.plan.metadata.classes)
        plan = resume_plan(folder, checkpoint, request, dataset, processes)
        splits = resume_splits(dataset, plan.metadata.memory)
        if history.finished:
            processes.say(f"{folder} is finished")
            return history, splits
        processes.say(f"resuming from step {history.step}")
        network = resume_network(folder, plan, request)

    _check_batch_divides(plan.settings, processes)
    with _explaining_lack_of_memory(folder, plan.settings):
        state = TrainState(network, plan.settings, processes)
        if tensors:
            state.restore(tensors)
            tensors.clear()
        _announce(dataset, splits, plan, processes, state.precision)
        batches = Batches(splits.train, plan.metadata, plan.settings, request.transform)
        trainer = Trainer(folder, plan, history, state, batches, splits, processes, callbacks)
        with _freeing_folder_if_nothing_learnt(folder, history, processes):
            if not history.step:
                trainer.checkpoints.save()
            if processes.is_main_process:
                run_folder.write_settings(folder, plan, data, state.precision)
            trainer.run()
    if history.skipped_steps:
        processes.say(f"{history.skipped_steps} steps were skipped, as their loss was not finite")
    return history, splits


def _check_processes_agree(plan: Plan, processes: Processes) -> None:
    """Each machine has its own command and its own copy of the data. Unlike ones would hang, or learn nonsense."""
    first, *others = processes.all_gather(plan.data | plan.settings.shareable())
    for rank, other in enumerate(others, 1):
        for name in dict.fromkeys(first | other):
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"all processes need the same data and settings, but they differ in {name}: "
                    f"{first.get(name)} in process 0, and {other.get(name)} in process {rank}"
                )


def _check_batch_divides(settings: Settings, processes: Processes) -> None:
    assert settings.batch_size
    if settings.batch_size % (processes.world_size * settings.accumulate):
        raise ValueError(
            f"batch_size {settings.batch_size} does not divide among {processes.world_size} processes "
            f"and {settings.accumulate} accumulated passes"
        )


def _announce(dataset: Dataset, splits: TrainingSplits, plan: Plan, processes: Processes, precision: str) -> None:
    if dataset.account:
        processes.say(dataset.totals())
    in_use = replace(dataset, splits={"train": splits.train, "val": splits.val})
    problems = dataset.problems + quick_checks(in_use, plan.metadata.preprocessing.long_side)
    for remark in replace(dataset, problems=problems).remarks():
        processes.say(remark)
    processes.say(
        f"{len(splits.train)} training and {len(splits.val)} validation images, "
        f"{len(dataset.classes)} classes ({dataset.format})"
    )

    settings = plan.settings
    line = str(settings.model)
    if settings.backbone:
        line += f" on {settings.backbone}"
    if settings.loss:
        line += f", {settings.loss} loss"
    line += f", size {settings.size}, batch {settings.batch_size}"
    if settings.augment and settings.crop != settings.size:
        line += f" in crops of {settings.crop} or more"
    lengths = [f"{getattr(settings, unit):g} {unit}" for unit in LENGTHS if getattr(settings, unit)]
    line += f", {' or '.join(lengths)}, {precision} on {processes.device}"
    if processes.world_size > 1:
        line += f" in {processes.world_size} processes"
    processes.say(line)


@contextmanager
def _explaining_lack_of_memory(folder: Path, settings: Settings) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        advice = (
            f"out of memory; lower --batch-size from {settings.batch_size} or --size from {settings.size}, "
            "or split each batch with --accumulate"
        )
        if (folder / run_folder.CHECKPOINT).exists():
            advice += ", and add --resume to go on from the last checkpoint"
        raise MemoryError(advice) from error


@contextmanager
def _freeing_folder_if_nothing_learnt(folder: Path, history: History, processes: Processes) -> Iterator[None]:
    """A run that fails in its first step, as with a faulty transform, can simply be started again."""
    try:
        yield
    except Exception:
        if processes.is_main_process and not history.step:
            for name in run_folder.SETTINGS, run_folder.METRICS, run_folder.MODEL, run_folder.CHECKPOINT:
                (folder / name).unlink(missing_ok=True)
        raise


def _best_model(folder: Path, processes: Processes) -> Detector:
    """Other machines may not see the run's folder, so the file is sent to them."""
    path = folder / run_folder.MODEL
    file = processes.broadcast(path.read_bytes() if processes.is_main_process else b"")
    return model_file.decode(path, file, processes.device)
