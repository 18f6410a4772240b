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
import numpy as np
from torch import Tensor

from varifocal import files
from varifocal.data.holdout import fingerprints
from varifocal.inference import model_file
from varifocal.inference.card import Card
from varifocal.models.network import Architecture
from varifocal.records import Dataset
from varifocal.training.settings import Settings

MODEL, CHECKPOINT, METRICS, SETTINGS, REPORT = (
    "model.safetensors", "checkpoint.safetensors", "metrics.json", "settings.json", "report.html"
)  # fmt: skip


@dataclass(frozen=True)
class Plan:
    """What is fixed when a run begins."""

    settings: Settings
    architecture: Architecture
    card: Card
    data: dict[str, str]  # from `describe`
    from_weights: bool  # whether it began from trained ones, whose early layers then stay fixed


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
        labels = (np.ascontiguousarray(c).tobytes() for c in (split.starts, split.boxes, split.labels, split.kinds))
        facts[f"the {name} images"] = f"{len(split)} (digest {digest(''.join(fingerprints(split)).encode())})"
        facts[f"the {name} labels"] = f"{len(split.boxes)} (digest {digest(*labels)})"
    return facts


def refuse_changes(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [
        f"{name} from {saved.get(name)} to {value}" for name, value in now.items() if saved.get(name) != value
    ]:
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
    return model_file.read_tensors(path, "checkpoint", Checkpoint) if path.exists() else None


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], plan: Plan, history: History) -> None:
    model_file.write_tensors(folder / CHECKPOINT, tensors, "checkpoint", {"plan": plan, "history": history})
    write_metrics(folder, history)


def write_metrics(folder: Path, history: History) -> None:
    names = "finished", "step", "seconds", "skipped_steps", "best", "epochs", "validations"
    _write_json(folder / METRICS, {name: getattr(history, name) for name in names})


def write_settings(folder: Path, plan: Plan, data: str | os.PathLike[str], precision: str) -> None:
    versions = {name: version(name) for name in ("varifocal", "torch", "timm", "numba", "numpy")}
    record = {
        "data": os.fspath(data),
        "settings": asdict(plan.settings) | {"precision": precision},
        "contents": plan.data,
    }
    _write_json(folder / SETTINGS, record | {"versions": versions | {"python": platform.python_version()}})


def _write_json(path: Path, value: dict[str, Any]) -> None:
    files.write(path, json.dumps(value, indent=1).encode())
