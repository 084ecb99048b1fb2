"""Importing the optional GPU libraries, with a one-line reason where one cannot be used."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch


@dataclass(frozen=True)
class Unavailable:
    reason: str
    broken: bool = False  # it is installed and the device suits it, but it does not work


def runs_nvidia_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def compute_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def needs_cuda(device: torch.device) -> Unavailable:
    return Unavailable(f"it needs a CUDA device, and this run is on {device.type}")


def load(name: str, device: torch.device) -> ModuleType | Unavailable:
    """Import a module whose kernels need a GPU."""
    if not runs_nvidia_kernels(device):
        return needs_cuda(device)
    return try_import(name)


def try_import(name: str) -> ModuleType | Unavailable:
    try:
        return import_module(name)
    except Exception as error:  # without its extension, Transformer Engine raises RuntimeError
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return Unavailable("it is not installed")
        return Unavailable(f"importing it raised {describe_error(error)}", broken=True)


def describe_error(error: Exception) -> str:
    """The error's type and the first paragraph of its message, on one line."""
    first_paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph.rstrip('.')}"
