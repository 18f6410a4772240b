"""A run from start to finish."""

import os
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from varifocal.data import load_dataset
from varifocal.data.checks import quick_checks
from varifocal.evaluation.evaluate import score_detector
from varifocal.inference.detector import Detector
from varifocal.inference.loading import load
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.network import Network
from varifocal.records import Dataset, Split
from varifocal.report.page import write_report
from varifocal.training import run_folder
from varifocal.training.interruption import Interruption
from varifocal.training.learner import Learner
from varifocal.training.loop import MIN_VALIDATION_IMAGES, Loop
from varifocal.training.planning import make_plan, train_and_val
from varifocal.training.processes import Processes, joined
from varifocal.training.run_folder import History, Plan
from varifocal.training.settings import LENGTHS, Settings, gather

REPORT_SECONDS = 8  # for predicting


def train(
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    resume: bool = False,
    config: str | os.PathLike[str] | None = None,
    device: str | None = None,
    report: bool = True,
    **options: Any,
) -> Detector:
    """Train on the labelled images at `data`, write the run to the folder `out`, and return its best model.

    `options` are the fields of `Settings`, which are also the command's options. `config` is a TOML file of them.
    """
    given, folder = gather(config, options), Path(out)
    dataset = load_dataset(data, with_test=False)
    train_split, val_split, is_held_out = train_and_val(dataset)
    with (
        joined(device) as processes,
        run_folder.claimed(folder, resume) if processes.writes else nullcontext(),
        torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []),
        torch.enable_grad(),
    ):
        saved = processes.from_writer(run_folder.read_checkpoint(folder) if processes.writes else None)
        if saved:
            plan, history = saved[1].plan, saved[1].history
            now = given | dict.fromkeys(plan.data) | run_folder.describe(dataset)
            run_folder.refuse_changes(folder, asdict(plan.settings) | plan.data, now)
            processes.say(f"{folder} is finished" if history.finished else f"resuming from step {history.step}")
            network = Network(plan.architecture)
        else:
            settings, history = Settings(**given), History()
            torch.manual_seed(settings.seed)
            plan, network = make_plan(settings, dataset, train_split, val_split if is_held_out else None, processes)
        if not history.finished:
            learner = Learner(network, plan.settings, processes, from_weights=plan.from_weights)
            _announce(dataset, train_split, val_split, plan, processes, learner.precision)
            if saved:
                learner.restore(saved[0])
                saved[0].clear()
            _learn(Loop(folder, plan, history, learner, train_split, val_split, processes), data)
        detector = load(folder, device=processes.device) if processes.writes else None
        if detector and report and not (folder / run_folder.REPORT).exists():
            run_folder.write_metrics(folder, history)  # in case a crash came just after the last checkpoint
            _report(detector, val_split, history, folder)
        return _shared(detector, processes)


def _announce(dataset: Dataset, train: Split, val: Split, plan: Plan, processes: Processes, precision: str) -> None:
    settings = plan.settings
    found = quick_checks(replace(dataset, splits={"train": train, "val": val}), plan.card.preprocessing.long_side)
    for remark in replace(dataset, problems=dataset.problems + found).remarks():
        processes.say(remark)
    lengths = [f"{value:g} {unit}" for unit in LENGTHS if (value := getattr(settings, unit))]
    crops = f" in crops of {settings.crop} or more" if settings.augment and settings.crop != settings.size else ""
    processes.say(
        f"{len(train)} training and {len(val)} validation images, {len(dataset.classes)} classes ({dataset.format})\n"
        f"{settings.model} on {settings.backbone}, {settings.loss} loss, size {settings.size}, "
        f"batch {settings.batch_size}{crops}, {' or '.join(lengths)}, {precision} on {processes.device}"
        + (f" in {processes.count} processes" if processes.count > 1 else "")
    )


def _learn(loop: Loop, data: str | os.PathLike[str]) -> None:
    fresh = not loop.history.step
    try:
        with Interruption() as interruption:
            if fresh:
                loop.save()
            if loop.processes.writes:
                run_folder.write_settings(loop.folder, loop.plan, data, loop.learner.precision)
            loop.run(interruption)
            if interruption.signal:
                loop.processes.say(f"saved at step {loop.history.step}; add --resume to continue")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        if loop.processes.writes and not loop.history.step:  # nothing was learnt, so free the folder for a retry
            for name in run_folder.SETTINGS, run_folder.METRICS, run_folder.CHECKPOINT:
                (loop.folder / name).unlink(missing_ok=True)
        raise MemoryError(
            f"out of memory; lower --batch-size from {loop.batch_size} or --size from {loop.settings.size}, "
            "or split each batch with --accumulate"
        ) from error
    if loop.history.skipped_steps:
        loop.processes.say(f"{loop.history.skipped_steps} steps were skipped, as their loss was not finite")


def _report(detector: Detector, val: Split, history: History, folder: Path) -> None:
    """On as many images as fit in a few seconds."""
    affordable = REPORT_SECONDS * history.validation_images / max(history.validation_seconds, 1e-3)
    sample = val.sample(int(max(affordable, MIN_VALIDATION_IMAGES)))
    evaluation = score_detector(detector, detector.classes, sample, "val")
    write_report(evaluation, folder / run_folder.REPORT, epochs=history.epochs, validations=history.validations)


def _shared(detector: Detector | None, processes: Processes) -> Detector:
    """Other machines may not see the run's folder."""
    if processes.count == 1:
        assert detector
        return detector
    own: Any = detector and (
        detector.network.architecture,
        {k: v.cpu() for k, v in detector.network.state_dict().items()},
        detector.card,
    )
    architecture, weights, card = processes.from_writer(own)
    network = Network(architecture)
    network.load_state_dict(weights)
    return Detector(TorchRunner(network.to(processes.device).eval()), card)
