"""Keeping a run within the memory of its GPU and of its host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from varifocal.models.contract import DetectionModel, evaluating

PROBE_SIDE = 128  # pixels
WEIGHT_COPIES = 6  # the weights, their gradients, two moments, the EMA, and its faster copy for validation
ACTIVATION_MARGIN = 2  # for the loss, the backward pass and the allocator's gaps
WORKSPACE_BYTES = 500e6  # for cuDNN, the assigner and validation
PLAN_LIMITS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"  # oneDNN's, and that of PyTorch's bridge to it
MAX_PLANS = 16_384  # of 10 to 20 kB; the default detector has some 150 for each shape


def images_that_fit(network: DetectionModel, side: int, precision: str, free_bytes: int) -> int:
    """An estimate of how many square images one training pass can take."""
    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    available = free_bytes - WORKSPACE_BYTES - WEIGHT_COPIES * weight_bytes
    image_bytes = ACTIVATION_MARGIN * _activation_bytes(network) * (side / PROBE_SIDE) ** 2
    if precision != "float32":
        image_bytes /= 2
    return int(available / image_bytes)


def _activation_bytes(network: DetectionModel) -> int:
    """What autograd keeps of one small image. A real step could run out of memory, or wait for other processes."""
    image = next(network.parameters()).new_zeros(1, 3, PROBE_SIDE, PROBE_SIDE)
    kept = {image.untyped_storage()}

    def keep(tensor: Tensor) -> None:
        kept.add(tensor.untyped_storage())

    counting = torch.autograd.graph.saved_tensors_hooks(keep, lambda _: image)
    # A user's network may need a larger image, or fail to detect with gradients. What it kept until then counts.
    with evaluating(network), torch.enable_grad(), counting, suppress(RuntimeError):
        network.detect(image, 0.0, 1)
    kept -= {parameter.untyped_storage() for parameter in network.parameters()}
    return sum(storage.nbytes() for storage in kept)


@contextmanager
def keeping_cpu_plans() -> Iterator[None]:
    """Let oneDNN keep its plans for all of a run's shapes. It reads the limit at the process's first convolution.

    By default it keeps those of about seven. Making them again takes time, and each lands among freed activations and
    splits their space, so that the heap keeps growing. `malloc_trim` helps for a few steps only.
    """
    unset = [name for name in PLAN_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, str(MAX_PLANS)))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
