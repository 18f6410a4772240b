"""Keeping a run within the memory of its GPU and of its host."""

import ctypes
import platform
from contextlib import suppress

import torch
from torch import Tensor

from varifocal.models.contract import DetectionModel, evaluating

PROBE_SIDE = 128  # pixels
WEIGHT_COPIES = 6  # the weights, their gradients, two moments, the EMA, and its faster copy for validation
ACTIVATION_MARGIN = 2  # for the loss, the backward pass and the allocator's gaps
WORKSPACE_BYTES = 500e6  # for cuDNN, the assigner and validation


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


def release_free_memory() -> None:
    """Hand the gaps in the host's heap back to the system.

    oneDNN keeps plans for the last few shapes, and a run has more. Each new plan lands among freed activations and
    splits their space, so the heap grows while its contents do not. By itself, glibc returns only the heap's end.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
