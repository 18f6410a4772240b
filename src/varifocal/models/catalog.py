"""The table of detectors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from varifocal.models.heads.atss import ATSSHead
from varifocal.models.heads.centernet import CenterNetHead
from varifocal.models.heads.dense import DenseHead
from varifocal.models.heads.fcos import FCOSHead
from varifocal.models.heads.iou_aware_retinanet import IoUAwareRetinaHead
from varifocal.models.heads.objective import CLASS_LOSSES, IOU_AWARE_LOSSES
from varifocal.models.heads.retinanet import RetinaHead
from varifocal.models.heads.vfnet import VarifocalHead
from varifocal.models.heads.yolov3 import YOLOv3Head

Shape = tuple[int, int]  # width and depth


class Family(NamedTuple):
    head: Callable[..., DenseHead]
    loss: str = "focal"
    losses: tuple[str, ...] = tuple(CLASS_LOSSES)
    backbone: str = "resnet50"
    shapes: tuple[Shape, Shape, Shape] = ((64, 1), (128, 2), (256, 4))  # for small, middling and large backbones
    backbone_strides: tuple[int, ...] = (8, 16, 32)
    switches: tuple[str, ...] = ()  # the head's options, each on or off
    extend_backbone: bool = False  # whether P6 comes from C5, not P5
    relu_between: bool = True  # whether a ReLU precedes P7
    nms: tuple[str, ...] = ("greedy",)  # the default first
    nms_iou: float = 0.6
    min_score: float = 0.05
    vote: bool = False


DEFAULT_MODEL = "vfnet-lite"
_RETINA = Family(RetinaHead, switches=("torchvision", "norm"), extend_backbone=True, relu_between=False, nms_iou=0.5)
MODELS = {
    "vfnet-lite": Family(
        partial(VarifocalHead, lite=True),
        "varifocal",
        backbone="mobilenetv4_conv_small",
        shapes=((64, 1), (96, 2), (128, 2)),
        switches=("star", "refine"),
        nms_iou=0.55,
        min_score=0.02,
        vote=True,
    ),
    "vfnet": Family(VarifocalHead, "varifocal", shapes=((64, 1), (128, 2), (256, 3)), switches=("star", "refine")),
    "retinanet": _RETINA,
    "iou-aware-retinanet": _RETINA._replace(
        head=IoUAwareRetinaHead,
        losses=tuple(name for name in CLASS_LOSSES if name not in IOU_AWARE_LOSSES),  # it has a branch for that
        switches=(),
        nms=("greedy", "iou-guided"),
    ),
    "fcos": Family(FCOSHead, switches=("torchvision",), nms_iou=0.5),
    "atss": Family(ATSSHead),
    "yolov3": Family(
        YOLOv3Head, "ce", ("ce", "alpha-ce", "focal"), "darknet53", ((64, 1), (128, 2), (256, 3)), nms_iou=0.45
    ),
    "centernet": Family(
        CenterNetHead,
        "gaussian-focal",
        ("gaussian-focal",),
        shapes=((32, 0), (96, 1), (256, 1)),
        backbone_strides=(4, 8, 16, 32),
        nms=("soft",),
    ),
}
