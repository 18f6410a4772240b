"""Choosing a device and its precision, and sending tensors to it."""

from contextlib import suppress
from importlib import import_module

import torch
from torch import Tensor

from varifocal.console import say


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The one named, or else a CUDA GPU if there is one that works, or else the CPU."""
    if name:
        if fault := _fault_of(name):
            raise ValueError(f"the device {name} cannot be used: {fault}")
        return torch.device(name)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if fault := _fault_of("cuda"):
        say(f"the GPU cannot be used, so this runs on the CPU: {fault}")
        return torch.device("cpu")
    return torch.device("cuda")


def _fault_of(name: str | torch.device) -> str | None:
    """PyTorch also lists a GPU that it has no kernels for. Only running one shows that."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 in hardware: GPUs from Ampere on, and CPUs from Zen 4 and Sapphire Rapids."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if torch.version.hip:  # AMD counts otherwise: these are CDNA 3 and RDNA 3, and later
            return (9, 4) <= capability < (10, 0) or capability >= (11, 0)
        return capability >= (8, 0)
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(import_module("llvmlite.binding").get_host_cpu_features().get("avx512bf16"))


def best_precision(device: torch.device) -> str:
    """bfloat16 where it is native, as it needs no loss scaling; else float16 on Volta and Turing."""
    if has_bfloat16(device):
        return "bfloat16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7:
        return "float16"
    return "float32"


def free_memory(device: torch.device) -> int | None:
    """The bytes of a GPU that this process could fill, or None if its driver does not tell."""
    with suppress(RuntimeError, AssertionError, AttributeError):
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return None


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor in the memory that `device` can read while the host goes on."""
    if device.type == "cuda":
        with suppress(RuntimeError):  # a system may have little of that memory, as WSL has
            return tensor.pin_memory()
    return tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, with no wait where that is safe. MPS would read the source after it was freed."""
    if tensor.is_cpu and device.type == "cuda":
        return pinned(tensor, device).to(device, non_blocking=True)
    return tensor.to(device)
