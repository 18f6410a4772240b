"""Opening whatever is given as a MODEL. Only the runtime that it needs is imported."""

import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

from varifocal import hub
from varifocal.inference import onnx_runner
from varifocal.inference.detector import Detector
from varifocal.records import DataError

if TYPE_CHECKING:
    import torch

Model = Detector | str | os.PathLike[str]

MODEL_FILE = "model.safetensors"
HUB_SCHEME = "hf://"
_HUB_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.*))?")


def load(model: Model, *, device: "str | torch.device | None" = None) -> Detector:
    """Open a `.safetensors` or `.onnx` file, a run folder, torchvision's COCO weights by their name, or
    `hf://owner/name[@revision][/file]` from the Hugging Face Hub."""
    if isinstance(model, Detector):
        return model
    path = locate(model)
    if path.is_file() and is_onnx(path):
        return onnx_runner.read(path)

    from varifocal.inference import importing, model_file

    if path.is_file():
        return model_file.read(path, device)
    if str(model) in importing.TORCHVISION_MODELS:
        return importing.download_torchvision(str(model), device)
    raise DataError(f"{path}: no such file, nor one of {', '.join(importing.TORCHVISION_MODELS)}")


def locate(model: str | os.PathLike[str]) -> Path:
    """The file that `model` means, which need not exist. One on the hub is downloaded."""
    if isinstance(model, str) and model.startswith(HUB_SCHEME):
        return _download(model)
    path = Path(model)
    if path.is_dir():
        return path / MODEL_FILE
    return path


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _download(address: str) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    parts = _HUB_ADDRESS.fullmatch(address)
    if not parts:
        raise DataError(f"{address}: expected hf://owner/name, perhaps with @revision and /file after it")
    file = parts["file"] or MODEL_FILE
    location: dict[str, Any] = {"repo_id": parts["repository"], "filename": file, "revision": parts["revision"]}
    is_up = _hub_answers(huggingface_hub.hf_hub_url(**location))
    try:
        path = huggingface_hub.hf_hub_download(**location, local_files_only=not is_up)
    except errors.LocalEntryNotFoundError as error:
        raise DataError(f"{address}: the hub cannot be reached, and there is no copy from earlier") from error
    except errors.EntryNotFoundError as error:
        raise DataError(f"{address}: the repository has no {file}; name its file as hf://owner/name/FILE") from error
    except errors.RepositoryNotFoundError as error:
        raise DataError(f"{address}: no such repository, or it needs a login (`hf auth login`)") from error
    except errors.RevisionNotFoundError as error:
        raise DataError(f"{address}: the repository has no such revision") from error
    except errors.HfHubHTTPError as error:
        raise DataError(f"{address}: the hub answered with status {error.response.status_code}") from error
    return Path(path)


def _hub_answers(url: str) -> bool:
    import huggingface_hub

    try:
        hub.ask_once(url)
    except huggingface_hub.errors.HfHubHTTPError as error:
        return error.response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR
    except Exception:  # the client has many kinds for a connection that fails
        return False
    return True
