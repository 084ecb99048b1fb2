"""Causal attention over packed sequences without Transformer Engine.

Shapes are in the names: T tokens, B sequences, S their length, H heads, G key and value groups
(GQA), D head size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.attention.blockwise import blockwise_attention
from megatron_lite.kernels.attention.flash import (
    NewerFlashAttention,
    flash_attention_2,
    with_one_head_size,
    without_padding,
)
from megatron_lite.kernels.attention.trial import AttentionKernel
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import CoreAttentionSpec


@dataclass(frozen=True)
class AttentionBackends:
    """The GPU kernels that one kind of layer may call, settled at start-up.

    Where none applies, SDPA runs plain attention, and `blockwise_attention` any with options.
    """

    flash: bool = False  # FlashAttention-2 can run
    sdpa_length: int | None = None  # and leaves to SDPA the batches of this one sequence length
    newer_flash: NewerFlashAttention | None = None
    cudnn_length: int | None = None  # batches whose sequences all have this length go to cuDNN
    flex: AttentionKernel | None = None
    notices: tuple[str, ...] = ()  # why something that was asked for, or installed, is not used

    def describe(self, spec: CoreAttentionSpec) -> str:
        """For the start-up line. Empty where there is only SDPA."""
        last = "blockwise, in plain torch" if spec.options else "SDPA"
        packed = "FlashAttention-2" if self.flash else "flex attention" if self.flex else last
        if self.newer_flash:
            under_dropout = "version 2" if self.flash else "blockwise"
            packed = f"{self.newer_flash.name} ({under_dropout} under dropout)"
        if self.cudnn_length:
            return f"cuDNN, or {packed} for packed batches"
        if self.flash and self.sdpa_length and not self.newer_flash:
            return f"SDPA, or {packed} for packed batches"
        return "" if packed == "SDPA" else packed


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
        inputs = (q_THD, k_TGD, v_TGD) if sinks_H is None else (q_THD, k_TGD, v_TGD, sinks_H)
        return self._attend(inputs, packed, self.spec.dropout if self.training else 0.0).flatten(1)

    def _attend(self, inputs: Sequence[Tensor], packed: PackedSeqParams, dropout: float) -> Tensor:
        spec, backends, longest = self.spec, self.backends, packed.max_seqlen
        equal_lengths = len(packed.lengths) * longest == len(inputs[0])
        if equal_lengths and longest == backends.cudnn_length:
            return _dense(_cudnn, spec, inputs, longest, dropout)
        if backends.newer_flash and not dropout:
            return backends.newer_flash(spec, inputs, packed)
        if backends.flash and not (equal_lengths and longest == backends.sdpa_length):
            return flash_attention_2(spec, inputs, packed, dropout)
        if backends.flex:
            return backends.flex(spec, inputs, packed)
        if spec.options and not backends.flash:
            return blockwise_attention(spec, inputs, packed, dropout)

        q_THD, k_TGD, v_TGD = inputs
        if q_THD.is_cuda and not backends.flash:
            # SDPA's memory-efficient kernel has no GQA, and the one left takes quadratic memory.
            inputs = q_THD, _repeat_kv(k_TGD, q_THD), _repeat_kv(v_TGD, q_THD)
        if equal_lengths:
            return _dense(_sdpa, spec, inputs, longest, dropout)
        # One call for each sequence is two to three times as fast as one with a dense mask.
        sequences = zip(*(x.split(list(packed.lengths)) for x in inputs), strict=True)
        return torch.cat([_dense(_sdpa, spec, each, len(each[0]), dropout) for each in sequences])


def _dense(
    kernel: Callable[[Tensor, Tensor, Tensor, float, float | None], Tensor],
    spec: CoreAttentionSpec,
    qkv: Sequence[Tensor],
    length: int,
    dropout: float,
) -> Tensor:
    """Run a kernel that takes [B, H, S, D] on sequences that all have the same length."""
    qkv = with_one_head_size(qkv)
    q_BHSD, k_BGSD, v_BGSD = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in qkv)
    out_BHSD = kernel(q_BHSD, k_BGSD, v_BGSD, dropout, spec.kernel_scale)
    return without_padding(out_BHSD.transpose(1, 2).flatten(0, 1), spec)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
    """The call that SDPA makes when it chooses cuDNN."""
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        q, k, v, None, has_backward, dropout_p=dropout, is_causal=True, scale=scale
    )[0]
    return out


def _repeat_kv(x_TGD: Tensor, q_THD: Tensor) -> Tensor:
    repeats = q_THD.shape[1] // x_TGD.shape[1]
    return x_TGD if repeats == 1 else x_TGD.repeat_interleave(repeats, dim=1)
