"""`evaluate`: the figures, and the report if one is asked for."""

import os
from pathlib import Path
from typing import Any

from varifocal.console import say
from varifocal.evaluation.evaluate import run_evaluation, with_leaks
from varifocal.evaluation.leakage import describe_leaks
from varifocal.evaluation.results import DetectionsByImage
from varifocal.inference.loading import Model
from varifocal.records import DataPaths

TRAIN_SCAN_SECONDS = 20  # for a report's look at the training images


def evaluate(
    model: Model | DetectionsByImage,
    data: DataPaths,
    *,
    split: str | None = None,
    threshold: float | None = None,
    report: str | os.PathLike[str] | None = None,
    format: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """COCO's figures, as fractions, for a model, a COCO results file, or a mapping from image name to `Detections`.

    `split` defaults to `val`. `threshold` replaces the model's own for precision, recall and F1; AP never has one.
    `report` names an HTML file to write as well.
    """
    if report is not None:
        from varifocal.report import page  # Matplotlib and SciPy are slow to import

        page.check_destination(Path(report), "evaluate")
    evaluation = run_evaluation(model, data, split, device, format=format, threshold=threshold)
    if evaluation.detector or report is not None:  # otherwise no image is opened
        evaluation = with_leaks(evaluation)
    for line in describe_leaks(evaluation.figures):
        say(line)
    if report is not None:
        page.write_report(evaluation, Path(report), "evaluate", train_seconds=TRAIN_SCAN_SECONDS)
    return evaluation.figures
