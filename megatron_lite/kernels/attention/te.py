"""`te.DotProductAttention` behind our attention interface, for the batches where it is fused."""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels.attention.trial import TRIAL_LENGTHS, trial_inputs
from megatron_lite.kernels.interface import Attention, PackedSeqParams
from megatron_lite.kernels.libraries import describe_error
from megatron_lite.spec.core_attention import CoreAttentionSpec

# In float32 it has only its unfused kernel, whose memory is quadratic in the length.
ATTENTION_DTYPES = ("bfloat16", "float16")


@dataclass(frozen=True)
class TEAttentionSupport:
    """The kinds of batch that go to Transformer Engine. The local attention takes the others."""

    dense: bool = False  # every sequence has --seq-length tokens
    packed: bool = False
    notices: tuple[str, ...] = ()


class TEAttention(nn.Module):
    """`packed_fallback`, where given, takes the packed batches."""

    def __init__(self, module: Any, seq_length: int, packed_fallback: Attention | None) -> None:
        super().__init__()
        self.module, self.seq_length, self.packed_fallback = module, seq_length, packed_fallback

    def forward(
        self,
        q_THD: Tensor,
        k_TGD: Tensor,
        v_TGD: Tensor,
        packed: PackedSeqParams,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        # cuDNN builds a plan for each dense shape, so only the shape that recurs is run as dense.
        dense = set(packed.lengths) == {self.seq_length}
        if self.packed_fallback is not None and not dense:
            return self.packed_fallback(q_THD, k_TGD, v_TGD, packed, sinks_H)
        if sinks_H is not None:
            vars(self.module)["softmax_offset"] = sinks_H
        # Transformer Engine infers the layout from strides, even those of a dimension of size 1,
        # which `contiguous()` would leave as they are.
        qkv = [x.reshape(-1).view(x.shape) for x in (q_THD, k_TGD, v_TGD)]
        if dense:
            out_BSF: Tensor = self.module(*(x.unflatten(0, (-1, self.seq_length)) for x in qkv))
            return out_BSF.flatten(0, 1)
        out_TF: Tensor = self.module(
            *qkv,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            cu_seqlens_q=packed.cu_seqlens,
            cu_seqlens_kv=packed.cu_seqlens,
            max_seqlen_q=packed.max_seqlen,  # without these, each call would wait for the device
            max_seqlen_kv=packed.max_seqlen,
        )
        return out_TF


def dot_product_attention(te: ModuleType, spec: CoreAttentionSpec, heads: int, groups: int) -> Any:
    # An option is named only where it is used: older releases lack the soft cap.
    options = {
        "softmax_scale": spec.scale,
        "window_size": None if spec.window is None else (spec.window, 0),
        "softcap": spec.softcap,
        "softmax_type": "learnable" if spec.has_sinks else None,
    }
    sizes = (spec.head_dim, spec.v_head_dim)
    # Given no RNG tracker, its dropout draws from the default generator, which the caller seeds.
    module = te.DotProductAttention(
        num_attention_heads=heads,
        kv_channels=sizes if spec.v_head_dim != spec.head_dim else spec.head_dim,
        num_gqa_groups=groups,
        attention_dropout=spec.dropout,
        qkv_format="bshd",
        attn_mask_type="causal",
        **{name: value for name, value in options.items() if value is not None},
    )
    if spec.has_sinks:
        # The model owns the sinks' logits, and passes this CP rank's to each call.
        del module.softmax_offset
    return module


def choose_te_attention(
    te: ModuleType, config: Config, spec: CoreAttentionSpec, device: torch.device
) -> TEAttentionSupport:
    """Try both kinds of batch, since Transformer Engine falls back to unfused attention silently.

    --attention-backend flash is left to the local attention: torch always has that kernel, and
    Transformer Engine only where the flash-attn package is installed.
    """
    wanted = config.kernels.attention_backend
    if wanted == "flash" or config.kernels.dtype not in ATTENTION_DTYPES:
        return TEAttentionSupport()
    if wanted == "fused":  # these variables are its only way to be told
        os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="1")

    not_used = f"Transformer Engine's {spec.title} is not used"
    unfused = os.environ.get("NVTE_UNFUSED_ATTN", "1")
    os.environ["NVTE_UNFUSED_ATTN"] = "0"
    try:
        if error := _trial(te, config, spec, device, (config.training.seq_length,)):
            return TEAttentionSupport(notices=(f"{not_used}, because a trial raised {error}",))
        if error := _trial(te, config, spec, device, TRIAL_LENGTHS):
            notice = f"{not_used} for packed batches, because a trial raised {error}"
            # Under delayed FP8 scaling, a module joins the amax all-reduce when it first runs.
            # Ranks must not differ, by the batches that they get, in whether it ever does.
            if (fp8 := config.kernels.fp8) and fp8.recipe == "delayed":
                return TEAttentionSupport(notices=(notice.replace(" for packed batches", ""),))
            return TEAttentionSupport(dense=True, notices=(notice,))
        return TEAttentionSupport(dense=True, packed=True)
    finally:
        os.environ["NVTE_UNFUSED_ATTN"] = unfused


@torch.enable_grad()
def _trial(
    te: ModuleType,
    config: Config,
    spec: CoreAttentionSpec,
    device: torch.device,
    lengths: tuple[int, ...],
) -> str | None:
    """Run one batch forward and backward, and return the error if there is one."""
    (q, k, v, *sinks), packed = trial_inputs(config, spec, device, lengths)
    try:
        module = dot_product_attention(te, spec, q.shape[1], k.shape[1])
        out = TEAttention(module, config.training.seq_length, None)(q, k, v, packed, *sinks)
        torch.autograd.grad(out, (q, k, v, *sinks), torch.zeros_like(out))
    except Exception as error:  # a ValueError where it has no backend, and others from cuDNN
        return describe_error(error)
    return None
