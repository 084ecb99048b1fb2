"""Which implementation of the kernels a run gets."""

from __future__ import annotations

import torch
from torch.distributed import ProcessGroup

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.interface import Kernels
from megatron_lite.kernels.local import LocalKernels


def choose_kernels(
    config: Config, device: torch.device, amax_group: ProcessGroup | None
) -> Kernels:
    if config.kernels.fp8:
        raise ConfigError("--fp8-format needs Transformer Engine; leave the flag out.")
    return LocalKernels(config.model, getattr(torch, config.kernels.dtype), device)
