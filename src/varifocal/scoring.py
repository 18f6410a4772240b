"""`evaluate`: the figures, and the report if one is asked for."""

import os
from pathlib import Path
from typing import Any

from varifocal.evaluation.evaluate import run_evaluation
from varifocal.inference.loading import Model


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    report: str | os.PathLike[str] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """COCO's figures, as fractions, for a model or a COCO results file. `split` defaults to `val`.

    `report` names an HTML file to write as well.
    """
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{report}: the report's name must end in .html")
    evaluation = run_evaluation(model, data, split, device)
    if report is not None:
        from varifocal.report.page import write_report

        write_report(evaluation, Path(report))
    return evaluation.figures
