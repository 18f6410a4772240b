"""FCOS with a loss and an assigner of your own: `python examples/own_loss_and_assigner.py my-dataset run`."""

import sys

import varifocal
from varifocal import assign, losses


def poly_focal_loss(logits, targets):  # Leng et al., 2022; both are [B, N, C]
    miss = (logits.sigmoid() - targets).abs()
    return losses.sigmoid_focal_loss(logits, targets) + miss**3


def wide_atss(locations, truth):  # gives each location the index of its object
    return assign.atss(locations.anchors, locations.level_sizes, truth, top_k=15)


if __name__ == "__main__":
    data, out = sys.argv[1:]
    varifocal.train(data, out=out, model="fcos", backbone="resnet18", loss=poly_focal_loss, assigner=wide_atss)
