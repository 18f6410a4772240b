"""`compare`: one run for each combination and seed."""

import json
import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from varifocal import files
from varifocal.comparison.summary import write_summary
from varifocal.data.names import split_named
from varifocal.evaluation.evaluate import run_evaluation
from varifocal.evaluation.matching import rank_correlation, true_ious
from varifocal.models.registry import DEFAULT_MODEL, default_options
from varifocal.training import run_folder
from varifocal.training.planning import resolve_architecture
from varifocal.training.processes import init_distributed
from varifocal.training.settings import gather
from varifocal.training.train import train

TERMS = "terms.json"
SWITCHES = "star", "refine"


def compare(
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    models: str | Sequence[str] = (),
    losses: str | Sequence[str] = (),
    switches: str | Sequence[str] = (),
    seeds: int = 3,
    split: str | None = None,
    config: str | os.PathLike[str] | None = None,
    device: str | None = None,
    report: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Train each combination with `seeds` seeds, and return what `out/results.json` holds: a record for each run.

    Each of `switches` is tried on and off, in the models that have it. `options` are `train`'s. Runs that `out`
    already holds are continued or reused.
    """
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    if split and split_named(split, alone=True) is None:
        raise ValueError(f"split must be train, val or test, not {split!r}")
    terms, folder = gather(config, options), Path(out)
    first_seed = terms.pop("seed", 0)
    if "init" not in terms:  # each model's own default would make it a contest of backbones
        terms.setdefault("backbone", default_options(DEFAULT_MODEL)["backbone"])
    combinations = _combinations(_names(models), _names(losses), _names(switches), terms)
    results: list[dict[str, Any]] = []
    with init_distributed(device) as processes:
        if processes.is_main_process:
            _hold_to(terms, folder)
        for seed, (name, varied) in product(range(first_seed, first_seed + seeds), combinations.items()):
            processes.say(f"\nrun {len(results) + 1} of {seeds * len(combinations)}: {name}, seed {seed}")
            run = folder / "runs" / f"{name.replace(' ', '_')}_{seed}"
            detector = train(data, out=run, resume=True, device=device, report=report, **terms | varied, seed=seed)
            scored = run_evaluation(detector, data, split, device)
            figures = {key: scored.figures[key] for key in ("split", "AP", "AP50", "AP75", "per_class")}
            correlation = rank_correlation(*true_ious(scored.split, scored.found))
            results.append({"name": name, **varied, "seed": seed, **figures, "score_iou_correlation": correlation})
            if processes.is_main_process:
                history = json.loads((run / run_folder.METRICS).read_bytes())
                results[-1] |= {key: history[key] for key in ("step", "seconds", "validations")}
        if processes.is_main_process:
            files.write(folder / "results.json", json.dumps(results, indent=1).encode())
            write_summary(results, folder)
    return results


def _names(names: str | Sequence[str]) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def _combinations(
    models: list[str], losses: list[str], switches: list[str], terms: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """By name. A pairing that makes no sense is refused here, before anything has been trained."""
    combinations = {}
    for model, loss in product(models or [""], losses or [""]):
        architecture = resolve_architecture(terms | gather(None, {"model": model or None, "loss": loss or None}))
        chosen = {"model": architecture.model, "loss": architecture.options["loss"]}
        own = [switch for switch in SWITCHES if switch in switches and switch in architecture.options]
        for states in product((True, False), repeat=len(own)):
            off = [f"no-{switch}" for switch, on in zip(own, states) if not on]
            combinations[" ".join([*chosen.values(), *off])] = chosen | dict(zip(own, states))
    for switch in switches:
        if switch not in SWITCHES or not any(switch in varied for varied in combinations.values()):
            raise ValueError(f"no chosen model has the switch {switch!r}; vfnet and vfnet-lite have star and refine")
    return combinations


def _hold_to(terms: dict[str, Any], folder: Path) -> None:
    """Runs that are added to a comparison later must have its settings."""
    path = folder / TERMS
    if not path.exists():
        if folder.exists() and any(folder.glob("[!.]*")):
            raise FileExistsError(f"{folder} already holds something that is not a comparison; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
    elif any((folder / "runs").glob(f"*/{run_folder.CHECKPOINT}")):
        saved = json.loads(path.read_bytes())
        run_folder.refuse_changes(folder, saved, dict.fromkeys(saved) | terms)
    files.write(path, json.dumps(terms, indent=1).encode())
