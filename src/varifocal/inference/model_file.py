"""`model.safetensors`: weights, with the architecture and the card as JSON in the header."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from varifocal import files
from varifocal.devices import choose_device
from varifocal.inference.card import Card
from varifocal.inference.detector import Detector
from varifocal.inference.torch_runner import TorchRunner
from varifocal.models.network import Architecture, Network
from varifocal.records import DataError

FORMAT_VERSION = 1
HEADER_KEY = "varifocal"
T = TypeVar("T")


class _Model(msgspec.Struct):
    architecture: Architecture
    card: Card


class _Envelope(msgspec.Struct):
    format_version: int
    kind: str


def encode_header(kind: str, contents: dict[str, Any]) -> str:
    return msgspec.json.encode({"format_version": FORMAT_VERSION, "kind": kind} | contents).decode()


def decode_header(path: Path, text: str | None, kind: str, schema: type[T]) -> T:
    if text is None:
        hint = "; `varifocal import` reads MMDetection's and torchvision's weights" if kind == "model" else ""
        raise DataError(f"{path}: not a varifocal {kind}{hint}")
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.format_version > FORMAT_VERSION:
            raise DataError(
                f"{path}: it has format version {envelope.format_version}, newer than the {FORMAT_VERSION} "
                "that this release reads; upgrade varifocal"
            )
        if envelope.kind != kind:
            raise DataError(f"{path}: this is a {envelope.kind}, not a {kind}")
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: its settings are damaged: {error}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], kind: str, contents: dict[str, Any]) -> None:
    packed = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    files.write(path, safetensors.torch.save(packed, {HEADER_KEY: encode_header(kind, contents)}))


def read_tensors(path: Path, kind: str, schema: type[T]) -> tuple[dict[str, Tensor], T]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            contents = decode_header(path, (file.metadata() or {}).get(HEADER_KEY), kind, schema)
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
