"""Finding out whether NVIDIA's optional libraries can run here, and if not, why."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch


@dataclass(frozen=True)
class Unavailable:
    reason: str
    broken: bool = False  # installed, and meant for this device, yet of no use


def runs_nvidia_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def load(name: str, device: torch.device) -> ModuleType | Unavailable:
    """Import a module whose kernels need a GPU."""
    if not runs_nvidia_kernels(device):
        return Unavailable(f"it needs a CUDA device, and this run is on {device.type}")
    try:
        return import_module(name)
    except Exception as error:  # without its extension, Transformer Engine raises RuntimeError
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return Unavailable("it is not installed")
        return Unavailable(f"importing it raised {describe(error)}", broken=True)


def describe(error: Exception) -> str:
    """In one line."""
    first_paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph.rstrip('.')}"
