"""Choosing the attention kernels for each kind of layer, and naming them in the start-up line."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.attention.flash import (
    find_newer_flash_attention,
    flash_attention_2,
    with_one_head_size,
)
from megatron_lite.kernels.attention.local import AttentionBackends
from megatron_lite.kernels.attention.te import TEAttentionSupport
from megatron_lite.kernels.attention.trial import AttentionKernel, find_problem, trial_inputs
from megatron_lite.spec.core_attention import CoreAttentionSpec
from megatron_lite.spec.model import spec_of

LONG_SEQUENCE = 4096  # from here on, one head's scores take 64 MiB or more in fp32


def attention_kinds(config: Config) -> list[CoreAttentionSpec]:
    """The distinct core-attention specs of the model's layers, at this run's sequence length."""
    cores = (layer.attention.core for layer in spec_of(config).layers)
    return list(dict.fromkeys(core.up_to(config.training.seq_length) for core in cores))


def choose_local_attention(
    config: Config, device: torch.device, te: Mapping[CoreAttentionSpec, TEAttentionSupport]
) -> tuple[dict[CoreAttentionSpec, AttentionBackends], list[str]]:
    """Backends for the batches that Transformer Engine does not take, and start-up notices."""
    kinds, chosen = attention_kinds(config), {}
    clauses: list[str] = []
    for spec in kinds:
        support = te.get(spec, TEAttentionSupport())
        clauses += support.notices
        if support.packed:
            continue
        backends = chosen[spec] = _choose_backends(config, spec, device)
        kernel = backends.describe(spec)
        is_notable = len(kinds) > 1 or config.training.seq_length >= LONG_SEQUENCE
        if not kernel and is_notable and spec.dropout and device.type == "cpu":
            kernel = "SDPA, which takes quadratic memory under --attention-dropout"
        if kernel and (spec.options or not support.dense):
            clauses.append(f"{spec.title}{' in packed batches' * support.dense}: {kernel}")
        clauses += backends.notices
    return chosen, list(dict.fromkeys(clauses))


def _choose_backends(
    config: Config, spec: CoreAttentionSpec, device: torch.device
) -> AttentionBackends:
    """What --attention-backend asks for where that can run, and the default choice elsewhere."""
    wanted, cuda = config.kernels.attention_backend, torch.backends.cuda
    problem = _why_unusable(cuda.can_use_flash_attention, config, spec, device)
    newer_flash, notices = (
        (None, []) if problem else find_newer_flash_attention(config, spec, device)
    )
    if not problem and (spec.has_sinks or spec.softcap):
        problem = f"torch's build of it has no {'sinks' if spec.has_sinks else 'soft cap'}"
    if (
        spec.options
        and not problem
        and (problem := find_problem(flash_attention_2, config, spec, device))
    ):
        notices.append(f"FlashAttention-2 is not used, because {problem}")

    obstacles = {"flash": None if newer_flash else problem}
    is_plain_causal = spec.window is None and not (spec.has_sinks or spec.softcap)
    if wanted == "fused":
        obstacles["fused"] = _why_unusable(cuda.can_use_cudnn_attention, config, spec, device) or (
            None if is_plain_causal else f"torch's call to cuDNN cannot run {spec.title}"
        )
    if obstacle := obstacles.get(wanted):
        notices.append(f"--attention-backend {wanted} is not used, because {obstacle}")

    flex = None
    if spec.options and problem and not newer_flash and libraries.runs_nvidia_kernels(device):
        if isinstance(found := _find_flex(config, spec, device), str):
            notices.append(f"flex attention is not used, because {found}")
        else:
            flex = found
    # SDPA may choose cuDNN, which builds a plan for each new length. That pays for the round length
    # of pretraining, and not for the length of a lone conversation.
    length = config.training.seq_length
    return AttentionBackends(
        flash=not problem,
        sdpa_length=length if length % 128 == 0 and wanted != "flash" and is_plain_causal else None,
        newer_flash=newer_flash,
        cudnn_length=length if wanted == "fused" and not obstacle else None,
        flex=flex,
        notices=tuple(notices),
    )


def _find_flex(
    config: Config, spec: CoreAttentionSpec, device: torch.device
) -> AttentionKernel | str:
    """The kernel, or why it cannot be used."""
    if spec.dropout:
        return "it has no dropout; --attention-dropout 0 would allow it"
    if config.kernels.dtype == "float64":
        return "it has no float64 kernels"
    if config.kernels.deterministic_mode:
        return "--deterministic-mode rules out torch.compile"
    from megatron_lite.kernels.attention.flex import flex_attention  # slow to import

    return find_problem(flex_attention, config, spec, device) or flex_attention


def _why_unusable(
    can_use: Callable[..., bool], config: Config, spec: CoreAttentionSpec, device: torch.device
) -> str | None:
    """Why one of torch's 16-bit kernels cannot run these heads. `can_use` is torch's own check."""
    size, length = max(spec.head_dim, spec.v_head_dim), config.training.seq_length
    if not libraries.runs_nvidia_kernels(device):
        return libraries.needs_cuda(device).reason
    if config.kernels.dtype not in ("bfloat16", "float16"):
        return "it needs --bf16 or --fp16"
    if size % 8 or size > 256:
        return f"it needs a head size that is a multiple of 8, up to 256, not {size}"
    qkv = with_one_head_size(trial_inputs(config, spec, device, (length,))[0][:3])
    q, k, v = (x[None].transpose(1, 2) for x in qkv)
    causal, grouped = True, k.shape != q.shape
    if can_use(torch.backends.cuda.SDPAParams(q, k, v, None, spec.dropout, causal, grouped)):
        return None
    return (
        f"torch rules it out on this GPU with head size {size}, --seq-length {length} "
        f"and --attention-dropout {spec.dropout:g}"
        + ", under --deterministic-mode"
        * config.kernels.deterministic_mode
    )
