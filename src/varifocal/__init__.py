"""Dense object detection with fast, exact Focal and Varifocal losses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from varifocal.comparison.trials import compare
    from varifocal.data.checks import check
    from varifocal.data.conversion import convert
    from varifocal.data.loading import load_dataset
    from varifocal.detections import Detections
    from varifocal.exporting.export import export
    from varifocal.inference.description import info
    from varifocal.inference.detector import Detector
    from varifocal.inference.importing import import_checkpoint
    from varifocal.inference.loading import load
    from varifocal.inference.predict_files import predict
    from varifocal.inference.video import Video
    from varifocal.models.registry import create, register_model
    from varifocal.records import DataError
    from varifocal.scoring import evaluate
    from varifocal.training.callbacks import TensorBoard
    from varifocal.training.train import train

# Each name is imported on first use, so that the losses and the data commands start without the rest.
_HOMES = {
    "DataError": "records",
    "Detections": "detections",
    "Detector": "inference.detector",
    "TensorBoard": "training.callbacks",
    "Video": "inference.video",
    "check": "data.checks",
    "compare": "comparison.trials",
    "convert": "data.conversion",
    "create": "models.registry",
    "evaluate": "scoring",
    "export": "exporting.export",
    "import_checkpoint": "inference.importing",
    "info": "inference.description",
    "load": "inference.loading",
    "load_dataset": "data.loading",
    "predict": "inference.predict_files",
    "register_model": "models.registry",
    "train": "training.train",
}
__all__ = [
    "DataError", "Detections", "Detector", "TensorBoard", "Video", "check", "compare", "convert", "create", "evaluate",
    "export", "import_checkpoint", "info", "load", "load_dataset", "predict", "register_model", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("assign", "kernels", "losses", "models", "ops"):
        return import_module(f"{__name__}.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "assign", "kernels", "losses", "models", "ops"]
