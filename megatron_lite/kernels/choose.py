"""Choosing a run's kernels, and describing the choice for the start-up line."""

from __future__ import annotations

from types import ModuleType

import torch
from torch.distributed import ProcessGroup

from megatron_lite.config import Config, KernelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.apex import ApexKernels, load_apex_norms
from megatron_lite.kernels.compiled import check_compiler, compile_over_tokens
from megatron_lite.kernels.interface import Kernels
from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.kernels.local import Fuse, LocalKernels
from megatron_lite.kernels.local_attention import choose_attention_backends
from megatron_lite.kernels.te_attention import TEAttentionSupport, choose_te_attention
from megatron_lite.kernels.transformer_engine import (
    TransformerEngineKernels,
    load_transformer_engine,
)


def choose_kernels(
    config: Config, device: torch.device, amax_group: ProcessGroup | None
) -> Kernels:
    """Transformer Engine where it can run, and otherwise the local kernels, which lack FP8."""
    settings, dtype = config.kernels, getattr(torch, config.kernels.dtype)
    te = _transformer_engine(settings, device)
    if settings.fp8 and isinstance(te, Unavailable):
        raise ConfigError(
            f"--fp8-format {settings.fp8.format} needs Transformer Engine, but {te.reason}. Run "
            "where it works, or leave the --fp8 flags out."
        )
    fuse, remark = _fusion(settings, device)

    kernels: LocalKernels
    te_attention = TEAttentionSupport()
    if not isinstance(te, Unavailable):
        te_attention = choose_te_attention(te, config, device)
        kernels = TransformerEngineKernels(te, config, device, fuse, amax_group, te_attention)
    elif dtype != torch.float64 and not isinstance(norms := load_apex_norms(device), Unavailable):
        kernels = ApexKernels(norms, config.model, dtype, device, fuse)
    else:
        kernels = LocalKernels(config.model, dtype, device, fuse)
    kernels.description += remark
    kernels.description += "".join(f"; {notice}" for notice in te_attention.notices)
    if not te_attention.packed:
        backends = kernels.attention_backends = choose_attention_backends(config, device)
        if backends.description and not te_attention.dense:
            kernels.description += f"; attention: {backends.description}"
        kernels.description += "".join(f"; {notice}" for notice in backends.notices)
    # A user who asked for Transformer Engine, or installed it, is told why it is not used.
    if isinstance(te, Unavailable) and (
        settings.transformer_impl == "transformer_engine" or te.broken
    ):
        kernels.description += f"; Transformer Engine is not used, because {te.reason}"
    return kernels


def _transformer_engine(settings: KernelConfig, device: torch.device) -> ModuleType | Unavailable:
    if settings.transformer_impl == "local":
        return Unavailable("--transformer-impl local was given")
    if settings.dtype == "float64":
        return Unavailable("it has no float64 kernels")
    return load_transformer_engine(device)


def _fusion(settings: KernelConfig, device: torch.device) -> tuple[Fuse, str]:
    # The compiler picks kernels by timing them, so two runs could add up in different orders.
    if device.type != "cuda" or settings.dtype == "float64" or settings.deterministic_mode:
        return lambda function: function, ""
    if problem := check_compiler(device):
        return lambda function: function, f"; torch.compile is not used, because {problem.reason}"
    return compile_over_tokens, ", torch.compile"
