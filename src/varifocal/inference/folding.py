"""Folding batch normalisation into the convolutions before it, for prediction."""

import copy
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from varifocal.models.depthwise import Depthwise
from varifocal.models.network import Network


@torch.no_grad()
def folded(network: Network) -> Network:
    """A faster copy, in evaluation mode. Pairs are found by watching a run, so any backbone works."""
    network, plain = copy.deepcopy(network).eval(), network
    outputs: dict[int, tuple[str, torch.Tensor]] = {}
    pairs: dict[str, str] = {}
    names = {module: name for name, module in network.named_modules()}

    def watch(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            outputs[id(output)] = names[module], output  # held, so that its id is not used again
        elif id(inputs[0]) in outputs:
            pairs[outputs[id(inputs[0])][0]] = names[module]

    watched = [module for module in names if type(module) in (nn.Conv2d, Depthwise, nn.BatchNorm2d, BatchNormAct2d)]
    hooks = [module.register_forward_hook(watch) for module in watched]
    device = next(network.parameters()).device
    probe = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    expected = network.backbone(probe)
    network.head(network.neck(expected))
    for hook in hooks:
        hook.remove()
    for conv_name, norm_name in pairs.items():
        conv: Any = network.get_submodule(conv_name)
        norm: Any = network.get_submodule(norm_name)
        network.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
        network.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    # A convolution whose output also goes elsewhere, as in pre-activation networks, cannot be folded.
    if all((a - b).norm() <= 1e-2 * b.norm() for a, b in zip(network.backbone(probe), expected)):
        return network.to(memory_format=torch.channels_last)
    return copy.deepcopy(plain).eval()
