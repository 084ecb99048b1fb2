"""Causal attention over packed sequences without Transformer Engine, and the choice of its kernels.

Shapes are in the names: T tokens, B sequences, S their length, H heads, G key and value groups
(GQA), D head size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.blockwise_attention import blockwise_attention
from megatron_lite.kernels.flash_attention import (
    NewerFlashAttention,
    find_newer_flash_attention,
    flash_attention_2,
    trial_inputs,
)
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import CoreAttentionSpec


@dataclass(frozen=True)
class AttentionBackends:
    """The kernels that `LocalAttention` may call, settled at start-up. By default only SDPA."""

    flash: bool = False  # FlashAttention-2 can run
    sdpa_length: int | None = None  # and leaves to SDPA the batches of this one sequence length
    newer_flash: NewerFlashAttention | None = None
    cudnn_length: int | None = None  # batches whose sequences all have this length go to cuDNN
    notices: tuple[str, ...] = ()  # why something that was asked for, or installed, is not used

    @property
    def description(self) -> str:
        """For the start-up line. Empty where there is only SDPA."""
        if not self.flash:
            return "cuDNN, or SDPA for packed batches" if self.cudnn_length else ""
        flash = self.newer_flash.name if self.newer_flash else "FlashAttention-2"
        if self.newer_flash:
            flash += " (version 2 under dropout)"
        if self.cudnn_length:
            return f"cuDNN, or {flash} for packed batches"
        if self.newer_flash or not self.sdpa_length:
            return flash
        return f"SDPA, or {flash} for packed batches"


class LocalAttention(nn.Module):
    def __init__(self, spec: CoreAttentionSpec, backends: AttentionBackends) -> None:
        super().__init__()
        self.spec, self.backends = spec, backends

    def forward(
        self,
        q_THD: Tensor,
        k_TGD: Tensor,
        v_TGD: Tensor,
        packed: PackedSeqParams,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        backends, longest = self.backends, packed.max_seqlen
        dropout = self.spec.dropout if self.training else 0.0
        if self.spec.options or self.spec.scale:
            qkv = (q_THD, k_TGD, v_TGD)
            return blockwise_attention(self.spec, qkv, packed, sinks_H, dropout).flatten(1)
        equal_lengths = len(packed.lengths) * longest == len(q_THD)
        if equal_lengths and longest == backends.cudnn_length:
            return _dense(_cudnn, (q_THD, k_TGD, v_TGD), longest, dropout)
        if backends.newer_flash and not dropout:
            return backends.newer_flash(q_THD, k_TGD, v_TGD, packed).flatten(1)
        if backends.flash and not (equal_lengths and longest == backends.sdpa_length):
            return flash_attention_2(q_THD, k_TGD, v_TGD, packed, dropout).flatten(1)

        if q_THD.is_cuda and not backends.flash:
            # SDPA's memory-efficient kernel has no GQA, and the one left takes quadratic memory.
            k_TGD, v_TGD = _repeat_kv(k_TGD, q_THD), _repeat_kv(v_TGD, q_THD)
        qkv = (q_THD, k_TGD, v_TGD)
        if equal_lengths:
            return _dense(_sdpa, qkv, longest, dropout)
        # One call for each sequence is two to three times as fast as one with a dense mask.
        sequences = zip(*(x.split(list(packed.lengths)) for x in qkv), strict=True)
        return torch.cat([_dense(_sdpa, each, len(each[0]), dropout) for each in sequences])


def _dense(
    kernel: Callable[[Tensor, Tensor, Tensor, float], Tensor],
    qkv: tuple[Tensor, ...],
    length: int,
    dropout: float,
) -> Tensor:
    """Run a kernel that takes [B, H, S, D] on sequences that all have the same length."""
    q_BHSD, k_BGSD, v_BGSD = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in qkv)
    return kernel(q_BHSD, k_BGSD, v_BGSD, dropout).transpose(1, 2).reshape(len(qkv[0]), -1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=k.shape[1] != q.shape[1]
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """The call that SDPA makes when it chooses cuDNN."""
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        q, k, v, attn_bias=None, compute_log_sumexp=has_backward, dropout_p=dropout, is_causal=True
    )[0]
    return out


def _repeat_kv(x_TGD: Tensor, q_THD: Tensor) -> Tensor:
    repeats = q_THD.shape[1] // x_TGD.shape[1]
    return x_TGD if repeats == 1 else x_TGD.repeat_interleave(repeats, dim=1)


def choose_attention_backends(config: Config, device: torch.device) -> AttentionBackends:
    """What --attention-backend asks for where that can run, and the default choice elsewhere."""
    wanted, cuda = config.kernels.attention_backend, torch.backends.cuda
    obstacles = {"flash": _obstacle(cuda.can_use_flash_attention, config, device)}
    if wanted == "fused":
        obstacles["fused"] = _obstacle(cuda.can_use_cudnn_attention, config, device)

    flash = not obstacles["flash"]
    newer_flash, notices = find_newer_flash_attention(config, device) if flash else (None, [])
    if obstacle := obstacles.get(wanted):
        notices.append(f"--attention-backend {wanted} is not used, because {obstacle}")
    # SDPA may choose cuDNN, which builds a plan for each new length. That pays for the round length
    # of pretraining, and not for the length of a lone conversation.
    length = config.training.seq_length
    return AttentionBackends(
        flash=flash,
        sdpa_length=length if length % 128 == 0 and wanted != "flash" else None,
        newer_flash=newer_flash,
        cudnn_length=length if wanted == "fused" and not obstacle else None,
        notices=tuple(notices),
    )


def _obstacle(can_use: Callable[..., bool], config: Config, device: torch.device) -> str | None:
    """Why one of torch's 16-bit kernels cannot run this model. `can_use` is torch's own check."""
    model, length = config.model, config.training.seq_length
    if not libraries.runs_nvidia_kernels(device):
        return libraries.needs_cuda(device).reason
    if config.kernels.dtype not in ("bfloat16", "float16"):
        return "it needs --bf16 or --fp16"
    if model.kv_channels % 8 or model.kv_channels > 256:
        return f"it needs a head size that is a multiple of 8, up to 256, not {model.kv_channels}"
    q, k, v = (x[None].transpose(1, 2) for x in trial_inputs(config, device, (length,))[0])
    causal, grouped = True, k.shape != q.shape
    params = torch.backends.cuda.SDPAParams(q, k, v, None, model.attention_dropout, causal, grouped)
    if can_use(params):
        return None
    return (
        f"torch rules it out on this GPU with head size {model.kv_channels}, --seq-length {length} "
        f"and --attention-dropout {model.attention_dropout:g}"
        + ", under --deterministic-mode"
        * config.kernels.deterministic_mode
    )
