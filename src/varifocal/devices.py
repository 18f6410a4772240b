"""Choosing a device and its precision."""

from importlib import import_module

import torch


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The one named, or else a CUDA GPU if there is one, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 in hardware: GPUs from Ampere on, and CPUs from Zen 4 and Sapphire Rapids."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(import_module("llvmlite.binding").get_host_cpu_features().get("avx512bf16"))


def best_precision(device: torch.device) -> str:
    """bfloat16 where it is native, as it needs no loss scaling; else float16 on GPUs with tensor cores."""
    if has_bfloat16(device):
        return "bfloat16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7:
        return "float16"
    return "float32"
