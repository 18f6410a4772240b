"""Scoring a network on the validation split while it trains."""

from typing import Any, NamedTuple

from varifocal.data.holdout import TrainingSplits
from varifocal.detections import Detections
from varifocal.evaluation.average_precision import coco_figures, run_coco
from varifocal.evaluation.calibration import calibrate
from varifocal.evaluation.evaluate import detect, readable
from varifocal.evaluation.leakage import leak_figures
from varifocal.evaluation.scored import Scored
from varifocal.inference.detector import Detector
from varifocal.inference.metadata import Calibration, ModelMetadata
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.contract import DetectionModel
from varifocal.records import Split
from varifocal.training.interruption import Interruption
from varifocal.training.processes import Processes

TIME_SHARE = 0.02  # of a run's time, for each validation; a large split is sampled to fit
MIN_IMAGES = 16
MAIN_FIGURES = "AP", "AP50", "AP75"


class Validation(NamedTuple):
    figures: dict[str, Any]
    split: Split  # the images that could be read
    found: Scored


class Validator:
    def __init__(self, splits: TrainingSplits, metadata: ModelMetadata, processes: Processes) -> None:
        self.split = splits.val
        self.near_copies = splits.near_copies
        self.metadata = metadata
        self.processes = processes

    def affordable_images(self, run_seconds: float, seconds_per_image: float) -> int:
        affordable = TIME_SHARE * run_seconds / max(seconds_per_image, 1e-9)
        return int(min(len(self.split), max(affordable, MIN_IMAGES)))

    def run(self, network: DetectionModel, count: int, interruption: Interruption) -> Validation | None:
        """On `count` images, each taken by one process. None if any process is interrupted."""
        self.processes.broadcast_buffers(network)
        sample = self.split.sample(count)
        this_rank = range(self.processes.rank, count, self.processes.world_size)
        own: dict[int, Detections] = {}
        for image, found in detect(Detector(TorchRunner(network), self.metadata), sample.subset(this_rank)):
            if interruption.signal:
                break
            own[this_rank[image]] = found

        by_image: dict[int, Detections] = {}
        for part, signal in self.processes.all_gather((own, interruption.signal)):
            if signal:
                return None
            by_image |= part
        return self._score(*readable(sample, by_image))

    def _score(self, split: Split, found: Scored) -> Validation:
        figures = coco_figures(run_coco(split, len(self.metadata.classes), found), self.metadata.classes)
        figures |= {name: figures[name] or 0.0 for name in MAIN_FIGURES}
        figures |= leak_figures(split, self.metadata.classes, found, self.near_copies)
        return Validation({"images": len(split)} | figures, split, found)

    def calibration(self, validation: Validation) -> Calibration | None:
        return calibrate(validation.split, validation.found, len(self.metadata.classes))
