"""The files of a run, and the lock that keeps two runs out of one folder."""

import hashlib
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np
from torch import Tensor

from varifocal import files
from varifocal.data.holdout import fingerprints
from varifocal.inference import model_file
from varifocal.inference.metadata import FILE_KEYS, ModelMetadata
from varifocal.models.contract import Architecture
from varifocal.records import DataPaths, Dataset
from varifocal.training.settings import Settings

MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
SETTINGS = "settings.json"
REPORT = "report.html"


class Plan(msgspec.Struct, frozen=True, rename=FILE_KEYS):
    """What is fixed when a run begins."""

    settings: Settings
    architecture: Architecture
    metadata: ModelMetadata
    data: dict[str, str]  # from `describe`
    from_weights: bool  # whether it began from trained ones, whose early layers then stay fixed
    objects: list[str] = []  # the arguments that were Python objects, by name


@dataclass
class History:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0
    finished: bool = False
    skipped_steps: int = 0
    validations_done: int = 0
    validation_images: int = 0
    validation_seconds: float = 0.0
    best: dict[str, Any] | None = None
    epochs: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    loss_sums: dict[str, float] = field(default_factory=dict)  # of the epoch in progress
    loss_steps: int = 0

    def add_losses(self, losses: dict[str, float]) -> None:
        for name, value in losses.items():
            self.loss_sums[name] = self.loss_sums.get(name, 0) + value
        self.loss_steps += 1

    def close_epoch(self, position: dict[str, float]) -> None:
        if self.loss_steps:
            means = {name: total / self.loss_steps for name, total in self.loss_sums.items()}
            self.epochs.append(position | {"loss": sum(means.values()), "losses": means})
        self.loss_sums = {}
        self.loss_steps = 0


@dataclass(frozen=True)
class Checkpoint:
    plan: Plan
    history: History


def describe(dataset: Dataset) -> dict[str, str]:
    """Enough to say what has changed, wherever the data has moved to."""

    def digest(*parts: bytes) -> str:
        return hashlib.blake2b(b"".join(parts), digest_size=4).hexdigest()

    facts = {"the classes": ", ".join(dataset.classes)}
    for name, split in dataset.splits.items():
        columns = split.starts, split.boxes, split.labels, split.kinds
        labels = [np.ascontiguousarray(column).tobytes() for column in columns]
        facts[f"the {name} images"] = f"{len(split)} (digest {digest(''.join(fingerprints(split)).encode())})"
        facts[f"the {name} labels"] = f"{len(split.boxes)} (digest {digest(*labels)})"
    return facts


def refuse_changes(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [f"{name} from {saved.get(name)} to {value}" for name, value in now.items() if saved.get(name) != value]
    if changes:
        raise ValueError(
            f"{folder} cannot be resumed, as these changed: {'; '.join(changes)}. Undo that, or use a new --out"
        )


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    """Hold the folder. The lock is the operating system's, so it ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"{folder} is in use by another run") from None
    try:
        present = [name for name in (MODEL, CHECKPOINT, METRICS, SETTINGS, REPORT) if (folder / name).exists()]
        if present and not resume:
            raise FileExistsError(f"{folder} already holds a run; add --resume to continue it, or choose another --out")
        if present and CHECKPOINT not in present:
            raise FileExistsError(
                f"{folder} holds {present[0]} but no {CHECKPOINT} to resume from; choose another --out"
            )
        yield
    finally:
        lock.release()


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], Checkpoint] | None:
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    return model_file.decode_tensors(path, path.read_bytes(), "checkpoint", Checkpoint)


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], plan: Plan, history: History) -> None:
    contents = model_file.encode_tensors(tensors, "checkpoint", {"plan": plan, "history": history})
    files.write(folder / CHECKPOINT, contents)
    write_metrics(folder, history)


def write_metrics(folder: Path, history: History) -> None:
    names = "finished", "step", "seconds", "skipped_steps", "best", "epochs", "validations"
    _write_json(folder / METRICS, {name: getattr(history, name) for name in names})


def write_settings(folder: Path, plan: Plan, data: DataPaths, precision: str) -> None:
    versions = {name: version(name) for name in ("varifocal", "torch", "timm", "numba", "numpy")}
    record = {
        "data": os.fspath(data) if isinstance(data, str | os.PathLike) else [os.fspath(each) for each in data],
        "settings": asdict(plan.settings) | {"precision": precision},
        "contents": plan.data,
        "versions": versions | {"python": platform.python_version()},
    }
    _write_json(folder / SETTINGS, record)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    files.write(path, json.dumps(value, indent=1).encode())
