"""Choosing a device."""

import torch


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The one named, or else a CUDA GPU if there is one, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error
    return device
