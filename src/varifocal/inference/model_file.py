"""`model.safetensors`: weights, with the architecture and the card as JSON in the header."""

import os
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from varifocal import files
from varifocal.devices import choose_device
from varifocal.inference import header
from varifocal.inference.card import Card
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.network import Architecture, Network
from varifocal.records import DataError


class _Model(msgspec.Struct):
    architecture: Architecture
    card: Card


def write_tensors(path: Path, tensors: dict[str, Tensor], kind: str, contents: dict[str, Any]) -> None:
    packed = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    files.write(path, safetensors.torch.save(packed, {header.KEY: header.encode(kind, contents)}))


def read_tensors[T](path: Path, kind: str, schema: type[T]) -> tuple[dict[str, Tensor], T]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            contents = header.decode(path, (file.metadata() or {}).get(header.KEY), kind, schema)
            return {name: file.get_tensor(name) for name in file.keys()}, contents  # noqa: SIM118
    except safetensors.SafetensorError as error:
        hint = "; `varifocal import` reads PyTorch checkpoints" if path.suffix in (".pt", ".pth") else ""
        raise DataError(f"{path}: truncated, damaged or not a safetensors file ({error}){hint}") from error


def save(detector: Detector, path: str | os.PathLike[str]) -> None:
    network = detector.network
    write_tensors(
        Path(path), network.state_dict(), "model", {"architecture": network.architecture, "card": detector.card}
    )


def read(path: Path, device: str | torch.device | None) -> Detector:
    weights, model = read_tensors(path, "model", _Model)
    try:
        if model.architecture.num_classes != len(model.card.classes):
            raise ValueError("it has another number of class names than of classes")
        with torch.random.fork_rng(devices=[]):  # loading a model should not move a caller's random numbers on
            network = Network(model.architecture)
        network.load_state_dict(weights)
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"{path}: the weights do not fit their architecture: {' '.join(str(error).split())[:300]}"
        ) from error
    return Detector(TorchRunner(network.to(choose_device(device)).eval()), model.card)
