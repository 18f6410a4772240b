"""Detector networks, the contract that they keep, and the parts that they are made of."""

from varifocal.models.backbone import Backbone
from varifocal.models.contract import ClassLayer, DetectionModel, Diagnostics, Predictions, RunFacts
from varifocal.models.dense_detector import DenseDetector
from varifocal.models.fpn import FPN
from varifocal.models.heads.assignment import Locations
from varifocal.models.heads.class_losses import CustomLoss
from varifocal.models.heads.dense import DenseHead

__all__ = [
    "FPN",
    "Backbone",
    "ClassLayer",
    "CustomLoss",
    "DenseDetector",
    "DenseHead",
    "DetectionModel",
    "Diagnostics",
    "Locations",
    "Predictions",
    "RunFacts",
]
