"""What a detector must offer. Training, scoring, prediction, export and the report use nothing else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from varifocal.assign import Truth

NmsMethod = Literal["greedy", "soft", "iou-guided"]
IMAGENET_MEAN = 123.675, 116.28, 103.53
IMAGENET_STD = 58.395, 57.12, 57.375


class Predictions(NamedTuple):
    """K candidates for each image, before NMS and in any order."""

    boxes: Tensor  # [B, K, 4], xyxy in input pixels
    scores: Tensor  # [B, K]; 0 marks padding
    labels: Tensor  # [B, K], int64
    ious: Tensor | None = None  # [B, K], predicted apart from the score; only IoU-guided NMS reads them


class ClassLayer(NamedTuple):
    """A layer with one output row for each class. With several anchors, the rows repeat for each."""

    layer: nn.Conv2d | nn.Linear
    other_rows: int = 0  # those that come before the classes


class StarExample(NamedTuple):
    point: Tensor  # [2]
    first: Tensor  # [4], the box on which the star lies
    refined: Tensor  # [4]


class Diagnostics(NamedTuple):
    """What the report can show of the inside of a dense detector."""

    logits: Tensor  # [B, N, C]
    labels: Tensor  # [B, N], as assigned; C is background, and a negative label is ignored
    class_losses: Tensor  # [B, N]
    loss_name: str
    star: StarExample | None = None


class RunFacts(NamedTuple):
    """What a recipe may depend on."""

    images: int  # in the training split
    most_objects: int  # in one of them
    device: str  # its type, such as "cpu" or "cuda"
    given: Mapping[str, Any]  # the settings that the caller chose, such as `minutes`


@dataclass(frozen=True)
class Architecture:
    """How to build a network again: a registered name and JSON arguments, and never code."""

    model: str
    num_classes: int
    options: dict[str, Any] = field(default_factory=dict)
    custom: list[str] = field(default_factory=list)  # options that were Python objects, and so are not saved


class DetectionModel(nn.Module):
    """Write `loss` and `detect`. Everything else here has a default.

    Images are [B, 3, H, W], normalised by `mean` and `std`, with sides a multiple of 32.
    """

    mean: tuple[float, ...] = IMAGENET_MEAN  # of RGB from 0 to 255
    std: tuple[float, ...] = IMAGENET_STD

    nms: NmsMethod | None = "greedy"  # None for a model that gives one box for each object
    other_nms: tuple[NmsMethod, ...] = ()  # what the setting `nms` may choose instead
    nms_iou: float = 0.6
    min_score: float = 0.05  # no lower score is ever returned
    vote: bool = False  # whether each kept box becomes a weighted mean of the candidates like it

    starts_trained: bool = False  # whether it began from trained weights, which then learn more slowly

    architecture: Architecture | None = None  # set by `create`
    resolved_options: Mapping[str, Any] = {}  # what the builder chose for the options that were left open

    def loss(self, images: Tensor, targets: Truth) -> dict[str, Tensor]:
        """Named scalars. Their sum is minimised."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(images, targets)")

    def detect(self, images: Tensor, min_score: float, top_k: int) -> Predictions:
        """Candidates for NMS. To be exported, it must be traceable by `torch.export`.

        Both arguments only allow work to be saved. Candidates that score `min_score` or less may be left out.
        `top_k` is about ten times the number of objects to expect at most: 1,000, unless the images are crowded.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method detect(images, min_score, top_k)")

    def recipe(self, facts: RunFacts) -> Mapping[str, Any]:
        """Defaults for any of the training settings. Its `lr` is for a batch of 8, and is scaled from there."""
        return {"optimizer": "adamw", "backbone_rate": 0.1}

    def class_layers(self) -> list[ClassLayer]:
        """The layers whose rows `init` carries over by class name."""
        return []

    def freeze(self, *, trained: bool) -> None:
        """Fix what should not learn. `trained` says whether the weights come from earlier training."""
        self.starts_trained = trained

    def rate_multipliers(self, backbone_rate: float) -> dict[nn.Module, float]:
        """The modules whose own parameters learn at a multiple of the learning rate."""
        backbone = getattr(self, "backbone", None)
        if not self.starts_trained or backbone is None:
            return {}
        return dict.fromkeys(backbone.modules(), backbone_rate)

    def diagnose(self, images: Tensor, targets: Truth) -> Diagnostics | None:
        """For the report's sections on the loss and the star."""
        return None


def check_is_model(network: object) -> DetectionModel:
    if not isinstance(network, DetectionModel):
        raise TypeError(
            f"a network must subclass varifocal.models.DetectionModel, with the methods `loss` and `detect`; "
            f"{type(network).__name__} does not"
        )
    return network


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each module then gets its own mode back."""
    in_training = [module for module in network.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True
