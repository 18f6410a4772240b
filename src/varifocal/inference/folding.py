"""Folding batch normalisation into the convolutions before it, for prediction."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from varifocal.models.contract import DetectionModel

PROBE_SIDE = 64


@torch.no_grad()
def folded(network: DetectionModel) -> DetectionModel:
    """A faster copy, in evaluation mode. Pairs are found by watching a run, so any network works."""
    network = copy.deepcopy(network).eval()
    replacements: dict[nn.Module, nn.Module] = {}
    for conv, norm in _foldable_pairs(network):
        replacements[conv] = fuse_conv_bn_eval(conv, norm)
        replacements[norm] = getattr(norm, "act", nn.Identity())
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in replacements:
            network.set_submodule(name, replacements[module])
    return network.to(memory_format=torch.channels_last)


def _foldable_pairs(network: DetectionModel) -> list[tuple[Any, Any]]:
    """Each convolution whose outputs go to one normalisation and nowhere else, if that sees nothing else."""
    convs = [module for module in network.modules() if type(module) is nn.Conv2d]
    norms = [module for module in network.modules() if type(module) in (nn.BatchNorm2d, BatchNormAct2d)]
    norms = [norm for norm in norms if norm.running_mean is not None]
    if not norms:
        return []

    conv_outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
    norm_inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
    hooks = [conv.register_forward_hook(lambda layer, _, out: conv_outputs[layer].append(out)) for conv in convs]
    hooks += [norm.register_forward_pre_hook(lambda layer, inputs: norm_inputs[layer].extend(inputs)) for norm in norms]
    probe = next(network.parameters()).new_zeros(1, 3, PROBE_SIDE, PROBE_SIDE)
    try:
        with _UseCounter() as uses:
            network.detect(probe, 0.0, 1)
    except RuntimeError:  # a network that needs larger images runs as it is
        return []
    finally:
        for hook in hooks:
            hook.remove()

    norm_of = {tuple(map(id, inputs)): norm for norm, inputs in norm_inputs.items()}
    pairs = []
    for conv, outputs in conv_outputs.items():
        norm = norm_of.get(tuple(map(id, outputs)))
        used_once = all(uses.of(output) == 1 for output in outputs)
        if norm is not None and used_once and uses.of(conv.get_parameter("weight")) == len(outputs):
            pairs.append((conv, norm))
    return pairs


class _UseCounter(TorchFunctionMode):
    """Counts the operations that read each tensor's values, and not only its shape."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._seen: list[Tensor] = []  # held, so that no id is used twice

    def of(self, tensor: Tensor) -> int:
        return self._counts[id(tensor)]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if result is None or list(_tensors_in(result)):
            for tensor in _tensors_in([args, list(kwargs.values())]):
                self._counts[id(tensor)] += 1
                self._seen.append(tensor)
        return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
