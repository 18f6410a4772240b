"""`model.safetensors`: weights, with the architecture and the metadata as JSON in the header."""

import os
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from varifocal import files
from varifocal.devices import choose_device
from varifocal.inference import header
from varifocal.inference.detector import Detector
from varifocal.inference.metadata import FILE_KEYS, ModelMetadata
from varifocal.inference.torch_runner import TorchRunner, torch_runner_of
from varifocal.models import registry
from varifocal.models.contract import Architecture, DetectionModel
from varifocal.records import DataError


class _Model(msgspec.Struct, rename=FILE_KEYS):
    architecture: Architecture
    metadata: ModelMetadata


def encode_tensors(tensors: dict[str, Tensor], kind: str, contents: dict[str, Any]) -> bytes:
    packed = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return header.with_checksum(safetensors.torch.save(packed, {header.KEY: header.encode(kind, contents)}))


def decode_tensors[T](path: Path, file: bytes, kind: str, schema: type[T]) -> tuple[dict[str, Tensor], T]:
    contents = header.from_safetensors(path, file, kind, schema)
    try:
        return safetensors.torch.load(file), contents
    except safetensors.SafetensorError as error:
        raise DataError(f"{path}: truncated, damaged or not a safetensors file ({error})") from error


def check_finite(network: nn.Module) -> None:
    """Such a network finds nothing, and would not say why. Only a buffer, such as a mask, may hold infinity."""
    broken = [name for name, parameter in network.named_parameters() if not parameter.detach().sum().isfinite()]
    broken += [name for name, buffer in network.named_buffers() if buffer.isnan().any()]
    if broken:
        raise ValueError(f"the network has weights that are not finite, as in {broken[0]}")


def encode(network: DetectionModel, architecture: Architecture, metadata: ModelMetadata) -> bytes:
    check_finite(network)
    return encode_tensors(network.state_dict(), "model", {"architecture": architecture, "card": metadata})


def save(detector: Detector, path: str | os.PathLike[str]) -> None:
    """For `Detector.save`."""
    path = Path(path)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path}: `save` writes a .safetensors file; `varifocal.export` writes ONNX")
    runner = torch_runner_of(detector)
    check_finite(runner.network)
    architecture = runner.network.architecture
    if runner.is_shared or architecture is None:
        architecture = registry.identify(runner.network, len(detector.classes))
    files.save({path: encode(runner.network, architecture, detector.metadata)}, "save")


def read(path: Path, device: str | torch.device | None) -> Detector:
    return decode(path, path.read_bytes(), device)


def decode(path: Path, file: bytes, device: str | torch.device | None) -> Detector:
    """The model in `file`, which was read from `path`."""
    weights, model = decode_tensors(path, file, "model", _Model)
    if model.architecture.num_classes != len(model.metadata.classes):
        raise DataError(f"{path}: it has another number of class names than of classes")
    network = rebuild(path, model.architecture)
    try:
        network.load_state_dict(weights)
        check_finite(network)
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise DataError(f"{path}: the weights do not fit their architecture: {details}") from error
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error
    return Detector(TorchRunner(network.to(choose_device(device)).eval()), model.metadata)


def rebuild(path: Path, architecture: Architecture) -> DetectionModel:
    """The network that the file at `path` describes, with random weights."""
    try:
        with torch.random.fork_rng(devices=[]):  # loading a model should not move a caller's random numbers on
            return registry.build(architecture)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: {error}") from error
