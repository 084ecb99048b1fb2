"""Variable-length flash attention: torch's own FlashAttention-2, and versions 3 and 4.

torch can swap the newer versions into its own operators, but only for the whole process, and they
then raise an error on dropout. So they are called directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.attention.trial import find_problem
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.spec.core_attention import CoreAttentionSpec

# In order of preference: the name, the module, and the major compute capabilities that it is for.
NEWER_VERSIONS = (
    ("FlashAttention-3", "flash_attn_interface", (9,)),
    ("FlashAttention-4", "flash_attn.cute.interface", (9, 10)),
)


def flash_attention_2(
    spec: CoreAttentionSpec, qkv: Sequence[Tensor], packed: PackedSeqParams, dropout: float = 0.0
) -> Tensor:
    """The operator under torch's `varlen_attn`, which itself does not pass dropout on.

    It is differentiable, takes grouped heads, and draws from the device's default generator.
    """
    cu_seqlens, longest = packed.cu_seqlens, packed.max_seqlen
    out_THD: Tensor = torch.ops.aten._flash_attention_forward.default(
        *with_one_head_size(qkv),
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=spec.kernel_scale,
        window_size_left=spec.window,
        window_size_right=None if spec.window is None else 0,
    )[0]
    return without_padding(out_THD, spec)


@dataclass(frozen=True)
class NewerFlashAttention:
    """FlashAttention-3 or 4. Both have the soft cap, only 4 has sinks, and neither has dropout."""

    name: str
    module: Any
    deterministic: bool

    def __call__(
        self, spec: CoreAttentionSpec, inputs: Sequence[Tensor], packed: PackedSeqParams
    ) -> Tensor:
        options = {
            "softmax_scale": spec.kernel_scale,
            "window_size": None if spec.window is None else (spec.window, 0),
            "softcap": spec.softcap,
            "learnable_sink": inputs[3] if spec.has_sinks else None,
        }
        result = self.module.flash_attn_varlen_func(
            *with_one_head_size(inputs[:3]),
            cu_seqlens_q=packed.cu_seqlens,  # by keyword: the two versions order them differently
            cu_seqlens_k=packed.cu_seqlens,
            max_seqlen_q=packed.max_seqlen,
            max_seqlen_k=packed.max_seqlen,
            causal=True,
            deterministic=self.deterministic,
            **{name: value for name, value in options.items() if value is not None},
        )
        # Version 4, and early builds of version 3, also return the log-sum-exp.
        return without_padding(result[0] if isinstance(result, tuple) else result, spec)


def with_one_head_size(qkv: Sequence[Tensor]) -> list[Tensor]:
    """Pad the narrower heads with zeros, which add nothing to a score or to an output."""
    size = max(x.shape[2] for x in qkv)
    return [x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in qkv]


def without_padding(out_THD: Tensor, spec: CoreAttentionSpec) -> Tensor:
    return out_THD[..., : spec.v_head_dim] if spec.v_head_dim < spec.head_dim else out_THD


def find_newer_flash_attention(
    config: Config, spec: CoreAttentionSpec, device: torch.device
) -> tuple[NewerFlashAttention | None, list[str]]:
    """The first installed version that passes a trial, and a notice for each one that failed."""
    notices: list[str] = []
    for name, module_name, capabilities in NEWER_VERSIONS:
        lacks_sinks = spec.has_sinks and name == "FlashAttention-3"
        if lacks_sinks or libraries.compute_capability(device)[0] not in capabilities:
            continue
        module = libraries.load(module_name, device)
        if isinstance(module, Unavailable):
            if module.broken:
                notices.append(f"{name} is not used, because {module.reason}")
            continue
        kernel = NewerFlashAttention(name, module, config.kernels.deterministic_mode)
        if not (problem := find_problem(kernel, config, spec, device)):
            return kernel, notices
        notices.append(f"{name} is not used, because {problem}")
    return None, notices
