"""A comparison's table and plots."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import ttest_ind_from_stats

from varifocal import files

SIGNIFICANCE = 0.05

type Record = dict[str, Any]  # of one run


def p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Welch's test: the chance that seeds alone would put the means this far apart."""
    if not (np.ptp(a) or np.ptp(b)):
        return float(a[0] == b[0])
    return float(ttest_ind_from_stats(*_statistics(a), *_statistics(b), equal_var=False).pvalue)


def _statistics(values: Sequence[float]) -> tuple[float, float, int]:
    return float(np.mean(values)), float(np.std(values, ddof=1)), len(values)


def ranked(results: list[Record]) -> dict[str, list[Record]]:
    """Each variant's runs, best first."""
    groups: dict[str, list[Record]] = {}
    for run in results:
        groups.setdefault(run["name"], []).append(run)
    return dict(sorted(groups.items(), key=lambda group: -np.mean(_column(group[1], "AP"))))


def table(results: list[Record]) -> str:
    """In Markdown, with each figure's mean and standard deviation over the seeds."""
    groups = ranked(results)
    best = next(iter(groups.values()))
    ap = f"{results[0]['split']} AP"
    rows = [["", "Seeds", ap, "AP50", "AP75", "AP lost to ranking", "Score-IoU correlation", "Against the best"]]
    for name, runs in groups.items():
        points = [_spread(100 * _column(runs, figure), 1) for figure in ("AP", "AP50", "AP75", "AP_lost_to_ranking")]
        correlation = _spread(_column(runs, "score_iou_correlation"), 2)
        verdict = "best" if runs is best else _verdict(_column(runs, "AP").tolist(), _column(best, "AP").tolist())
        rows.append([name.replace("|", r"\|"), str(len(runs)), *points, correlation, verdict])
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in rows)


def _column(runs: list[Record], figure: str) -> np.ndarray:
    return np.array([run[figure] for run in runs if run[figure] is not None])


def _spread(values: np.ndarray, digits: int) -> str:
    if len(values) == 0:
        return "-"
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1):.{digits}f}"


def _verdict(own: list[float], best: list[float]) -> str:
    gap = f"{100 * (np.mean(own) - np.mean(best)):+.1f}"
    if min(len(own), len(best)) < 2:
        return f"{gap}, one seed cannot tell"
    if p_value(own, best) < SIGNIFICANCE:
        return f"{gap}, worse"
    return f"{gap}, within the noise"


def write_summary(results: list[Record], folder: Path) -> None:
    files.write(folder / "results.md", f"{table(results)}\n".encode())
    files.write(folder / "results.png", _plot(results))


def _plot(results: list[Record]) -> bytes:
    groups = ranked(results)
    figure = Figure(figsize=(11, 2.6 + 0.3 * len(groups)), layout="constrained")
    final, curves = figure.subplots(1, 2)
    for place, runs in enumerate(groups.values()):
        colour = f"C{place}"
        scores = 100 * _column(runs, "AP")
        final.plot(scores, [place] * len(runs), "o", color=colour, alpha=0.6)
        final.plot(scores.mean(), place, "|", color=colour, markersize=22)
        for run in runs:
            validations = run["validations"]
            curves.plot(_column(validations, "step"), 100 * _column(validations, "AP"), color=colour, alpha=0.7)
    final.set_yticks(range(len(groups)), list(groups), parse_math=False)
    final.set(xlabel=f"{results[0]['split']} AP: each seed, and the mean", ylim=(len(groups) - 0.5, -0.5))
    curves.set(xlabel="step", ylabel="validation AP")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
