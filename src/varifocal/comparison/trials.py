"""`compare`: one run for each variant and seed."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from varifocal import files
from varifocal.comparison.summary import Record, write_summary
from varifocal.comparison.variants import (
    Values,
    Vary,
    list_variants,
    read_vary,
    run_settings,
    split_names,
    with_shared_backbone,
)
from varifocal.data.names import split_named
from varifocal.evaluation.evaluate import Evaluation, run_evaluation
from varifocal.evaluation.ranking import rank_correlation, true_ious
from varifocal.records import DataPaths
from varifocal.report.inside import look_inside
from varifocal.training import run_folder
from varifocal.training.processes import init_distributed
from varifocal.training.settings import SETTING_NAMES, gather
from varifocal.training.train import train

TERMS = "terms.json"
RESULTS = "results.json"


class Trial(NamedTuple):
    name: str
    seed: int


def compare(
    data: DataPaths,
    *,
    out: str | os.PathLike[str],
    models: str | Sequence[str] = (),
    losses: str | Sequence[str] = (),
    switches: str | Sequence[str] = (),
    vary: Vary = (),
    seeds: int = 3,
    split: str | None = None,
    format: str | None = None,
    config: str | os.PathLike[str] | None = None,
    device: str | None = None,
    report: bool = False,
    **options: Any,
) -> list[Record]:
    """Train each combination with `seeds` seeds, and return what `out/results.json` holds: a record for each run.

    `vary` gives any setting's values, as in `{"gamma": [0, 1, 2]}`. Each of `switches` is tried on and off, in the
    models that have it. `options` are `train`'s. Runs that `out` already holds are continued, and stay in the results.
    """
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    if split and split_named(split, alone=True) is None:
        raise ValueError(f"split must be train, val or test, not {split!r}")
    terms = with_shared_backbone(gather(config, options))
    first_seed = terms.pop("seed", 0)
    variants = list_variants(_axes(models, losses, vary, options), split_names(switches), terms)
    asked = {Trial(name, first_seed + count): variants[name] for count in range(seeds) for name in variants}

    study = Study(Path(out))
    with init_distributed(device) as processes:
        is_main = processes.is_main_process
        if is_main:
            study.hold_to(terms)
        earlier = processes.broadcast(study.earlier_trials() if is_main else {})
        # The earlier runs go first: each refuses data that has changed, and is scored again on this call's split.
        trials = earlier | asked
        records: dict[Trial, Record] = {}
        for number, (trial, variant) in enumerate(trials.items(), 1):
            processes.say(f"\nrun {number} of {len(trials)}: {trial.name}, seed {trial.seed}")
            run = study.run_folder(trial)
            settings: Values = run_settings(terms, variant) | {"seed": trial.seed}
            detector = train(data, out=run, format=format, resume=True, device=device, report=report, **settings)
            if not is_main:
                continue
            evaluation = run_evaluation(detector, data, split, format=format)
            records[trial] = {"name": trial.name, **variant, "seed": trial.seed} | _figures(evaluation) | _history(run)
            if number >= len(earlier):
                study.add(records)
        return processes.broadcast(list(study.records().values()) if is_main else [])


def _axes(
    models: str | Sequence[str], losses: str | Sequence[str], vary: Vary, options: Values
) -> dict[str, list[Any]]:
    axes = read_vary(vary)
    for name in axes:
        if options.get(name) is not None and name != "model_options":
            raise ValueError(f"{name} is both set and varied; leave one of them out")
    for name, values in ("loss", split_names(losses)), ("model", split_names(models)):
        if values:
            axes = {name: values + axes.pop(name, [])} | axes
    return axes


def _figures(evaluation: Evaluation) -> Record:
    figures = {name: evaluation.figures[name] for name in ("split", "AP", "AP50", "AP75", "per_class")}
    inside = look_inside(evaluation, seconds=None)
    assert inside
    figures["AP_lost_to_ranking"] = inside.oracle_ap - inside.ap
    figures["score_iou_correlation"] = rank_correlation(*true_ious(evaluation.split, evaluation.found))
    return figures


def _history(run: Path) -> Record:
    metrics = json.loads((run / run_folder.METRICS).read_bytes())
    return {name: metrics[name] for name in ("step", "seconds", "validations")}


@dataclass(frozen=True)
class Study:
    """A comparison's folder."""

    folder: Path

    def run_folder(self, trial: Trial) -> Path:
        name = quote(trial.name.replace(" ", "_"), safe="=")  # a value may be a path
        return self.folder / "runs" / f"{name}_{trial.seed}"

    def hold_to(self, terms: Values) -> None:
        """Runs that are added to a comparison later must have its settings."""
        path = self.folder / TERMS
        if not path.exists():
            if self.folder.exists() and any(self.folder.glob("[!.]*")):
                raise FileExistsError(f"{self.folder} holds something that is not a comparison; choose another --out")
            self.folder.mkdir(parents=True, exist_ok=True)
        elif any(self.folder.glob(f"runs/*/{run_folder.CHECKPOINT}")):
            saved = json.loads(path.read_bytes())
            run_folder.refuse_changes(self.folder, saved, dict.fromkeys(saved) | terms)
        files.write(path, json.dumps(terms, indent=1).encode())

    def records(self) -> dict[Trial, Record]:
        """To take a run out of the results, a user deletes its folder."""
        path = self.folder / RESULTS
        saved: Iterable[Record] = json.loads(path.read_bytes()) if path.exists() else ()
        records = {Trial(record["name"], record["seed"]): record for record in saved}
        return {trial: record for trial, record in records.items() if self.run_folder(trial).is_dir()}

    def earlier_trials(self) -> dict[Trial, Values]:
        return {
            trial: {name: value for name, value in record.items() if name in SETTING_NAMES}
            for trial, record in self.records().items()
        }

    def add(self, records: dict[Trial, Record]) -> None:
        """The results are read again, as another command may be adding its own runs."""
        results = list((self.records() | records).values())
        files.write(self.folder / RESULTS, json.dumps(results, indent=1).encode())
        write_summary(results, self.folder)
