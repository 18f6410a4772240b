"""A comparison's table and plots."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from varifocal import files

SIGNIFICANCE = 0.05
Runs = list[dict[str, Any]]


def p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Welch's test: the chance that seeds alone would put the means this far apart."""
    gap, errors = abs(np.mean(a) - np.mean(b)), [np.var(each, ddof=1) / len(each) for each in (a, b)]
    if not sum(errors):
        return float(not gap)
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1))
    # With t = sqrt(freedom) tan(angle), Student's density becomes a power of the cosine.
    angles = np.linspace(0, math.pi / 2, 10_001)
    density = np.cos(angles) ** (freedom - 1)
    return float(density[angles >= math.atan(gap / math.sqrt(sum(errors) * freedom))].sum() / density.sum())


def ranked(results: Runs) -> dict[str, Runs]:
    """Each combination's runs, best first."""
    groups: dict[str, Runs] = {}
    for run in results:
        groups.setdefault(run["name"], []).append(run)
    return dict(sorted(groups.items(), key=lambda item: -np.mean([run["AP"] for run in item[1]])))


def table(results: Runs) -> str:
    """In Markdown, with each figure's mean and standard deviation over the seeds."""

    def spread(runs: Runs, key: str, scale: float = 100, digits: int = 1) -> str:
        values = [scale * run[key] for run in runs if run[key] is not None]
        deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
        return f"{np.mean(values):.{digits}f}{deviation}" if values else "-"

    groups = ranked(results)
    best = [run["AP"] for run in next(iter(groups.values()))]
    rows = [["", f"{results[0]['split']} AP", "AP50", "AP75", "Score-IoU correlation", "Against the best"]]
    for place, (name, runs) in enumerate(groups.items()):
        own = [run["AP"] for run in runs]
        if len(own) < 2:
            verdict = "one seed cannot tell"
        else:
            verdict = "worse" if p_value(own, best) < SIGNIFICANCE else "within the noise"
        figures = [spread(runs, key) for key in ("AP", "AP50", "AP75")] + [spread(runs, "score_iou_correlation", 1, 2)]
        rows.append([name, *figures, f"{100 * (np.mean(own) - np.mean(best)):+.1f}, {verdict}" if place else "best"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=False)) + " |" for row in rows)


def write_summary(results: Runs, folder: Path) -> None:
    files.write(folder / "results.md", f"{table(results)}\n".encode())
    groups = ranked(results)
    figure = Figure(figsize=(11, 2.6 + 0.3 * len(groups)), layout="constrained")
    final, curves = figure.subplots(1, 2)
    for place, runs in enumerate(groups.values()):
        scores, colour = [100 * run["AP"] for run in runs], f"C{place}"
        final.plot(scores, [place] * len(runs), "o", color=colour, alpha=0.6)
        final.plot(np.mean(scores), place, "|", color=colour, markersize=22)
        for run in runs:
            curves.plot(*zip(*((v["step"], 100 * v["AP"]) for v in run["validations"])), color=colour, alpha=0.7)
    final.set_yticks(range(len(groups)), list(groups))
    final.set(xlabel=f"{results[0]['split']} AP: each seed, and the mean", ylim=(len(groups) - 0.5, -0.5))
    curves.set(xlabel="step", ylabel="validation AP")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    files.write(folder / "results.png", picture.getvalue())
