"""The report that ends a training run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from varifocal.console import say
from varifocal.data.holdout import TrainingSplits
from varifocal.evaluation.leakage import leak_figures
from varifocal.inference.detector import Detector
from varifocal.report.page import write_report
from varifocal.report.sampling import score_sample

VAL_SECONDS = 8
MIN_VAL_IMAGES = 32
TRAIN_SHARE = 0.02  # of the run's time, for the look at the training images
MAX_TRAIN_SECONDS = 60


def write_training_report(
    detector: Detector,
    splits: TrainingSplits,
    path: Path,
    *,
    epochs: Sequence[dict[str, Any]],
    validations: Sequence[dict[str, Any]],
    root: Path,
    run_seconds: float,
) -> None:
    """`root` is the data's folder, and `run_seconds` the time that training took."""
    classes = detector.classes
    evaluation = score_sample(detector, classes, splits.val, "val", seconds=VAL_SECONDS, at_least=MIN_VAL_IMAGES)
    leaks = leak_figures(evaluation.split, classes, evaluation.found, splits.near_copies)
    train = None if splits.train is splits.val else splits.train
    evaluation = replace(evaluation, figures=evaluation.figures | leaks, train=train, root=root)
    seconds = min(TRAIN_SHARE * run_seconds, MAX_TRAIN_SECONDS)
    try:
        write_report(evaluation, path, "train", train_seconds=seconds, epochs=epochs, validations=validations)
    except FileExistsError as error:  # the model is safe, and `evaluate --report` can make another
        say(f"wrote no report: {error}")
