"""Causal attention within segments, on torch's own fused kernels."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.interface import PackedSeqParams


class LocalAttention(nn.Module):
    def __init__(self, dropout: float, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dropout = dropout
        self.has_flash = (
            device.type == "cuda"
            and dtype.itemsize == 2
            and torch.cuda.get_device_capability(device) >= (8, 0)
        )
        # On a GPU only flash attention reads grouped heads. With them, torch would otherwise
        # fall back to the kernel whose memory is quadratic.
        self.reads_groups = self.has_flash or device.type != "cuda"

    def forward(
        self, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, packed: PackedSeqParams
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if not self.reads_groups:
            k_TGD, v_TGD = _ungrouped(k_TGD, q_THD), _ungrouped(v_TGD, q_THD)
        inputs = (q_THD, k_TGD, v_TGD)
        equal = len(packed.lengths) * packed.max_seqlen == len(q_THD)
        head_size = q_THD.shape[-1]
        flash = self.has_flash and not dropout and head_size % 8 == 0 and head_size <= 256
        # Given equal lengths torch may choose cuDNN, which builds a plan for each new length. That
        # pays for the round length of pretraining, and not for that of one lone conversation.
        if flash and not (equal and packed.max_seqlen % 128 == 0):
            return variable_lengths(q_THD, k_TGD, v_TGD, packed)
        if equal:
            return _equal_lengths(inputs, packed.max_seqlen, dropout)
        # One call for each segment is two to three times as fast as a dense mask.
        pieces = zip(*(x.split(list(packed.lengths)) for x in inputs), strict=True)
        return torch.cat([_equal_lengths(piece, len(piece[0]), dropout) for piece in pieces])


def variable_lengths(
    q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, packed: PackedSeqParams
) -> Tensor:
    """Flash attention over a packed batch. It has no dropout, and no CPU kernel."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"window_size": (-1, 0)}  # which is how it spells "causal"
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # from torch 2.13
        options["enable_gqa"] = True
    else:
        k_TGD, v_TGD = _ungrouped(k_TGD, q_THD), _ungrouped(v_TGD, q_THD)
    edges, longest = packed.cu_seqlens, packed.max_seqlen
    out_THD = varlen_attn(q_THD, k_TGD, v_TGD, edges, edges, longest, longest, **options)
    assert isinstance(out_THD, Tensor)
    return out_THD.flatten(1)


def _equal_lengths(inputs: tuple[Tensor, ...], length: int, dropout: float) -> Tensor:
    q_BHSD, k_BGSD, v_BGSD = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in inputs)
    grouped = k_BGSD.shape[1] != q_BHSD.shape[1]
    out_BHSD = F.scaled_dot_product_attention(
        q_BHSD, k_BGSD, v_BGSD, dropout_p=dropout, is_causal=True, enable_gqa=grouped
    )
    return out_BHSD.transpose(1, 2).reshape(len(inputs[0]), -1)


def _ungrouped(x_TGD: Tensor, q_THD: Tensor) -> Tensor:
    repeats = q_THD.shape[1] // x_TGD.shape[1]
    return x_TGD if repeats == 1 else x_TGD.repeat_interleave(repeats, dim=1)
