"""Variable-length flash attention: torch's own FlashAttention-2, and versions 3 and 4.

torch can swap the newer versions into its own operators, but only for the whole process, and they
then raise an error on dropout. So they are called directly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.kernels.libraries import Unavailable

# In order of preference: the name, the module, and the major compute capabilities that it is for.
NEWER_VERSIONS = (
    ("FlashAttention-3", "flash_attn_interface", (9,)),
    ("FlashAttention-4", "flash_attn.cute.interface", (9, 10)),
)
TRIAL_LENGTHS = (150, 1, 41)  # the first is longer than one of the kernels' tiles
TRIAL_TOLERANCE = 0.03  # of each tensor's norm; rounding to bf16 accounts for about 0.003


def flash_attention_2(
    q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, packed: PackedSeqParams, dropout: float
) -> Tensor:
    """The operator under torch's `varlen_attn`, which itself does not pass dropout on.

    It is differentiable, takes grouped heads, and draws from the device's default generator.
    """
    cu_seqlens, longest = packed.cu_seqlens, packed.max_seqlen
    out_THD: Tensor = torch.ops.aten._flash_attention_forward.default(
        q_THD,
        k_TGD,
        v_TGD,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
    )[0]
    return out_THD


@dataclass(frozen=True)
class NewerFlashAttention:
    """FlashAttention-3 or 4. Neither has dropout."""

    name: str
    flash_attn_varlen_func: Callable[..., Any]
    deterministic: bool

    def __call__(
        self, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor, packed: PackedSeqParams
    ) -> Tensor:
        result = self.flash_attn_varlen_func(
            q_THD,
            k_TGD,
            v_TGD,
            cu_seqlens_q=packed.cu_seqlens,  # by keyword: the two versions order them differently
            cu_seqlens_k=packed.cu_seqlens,
            max_seqlen_q=packed.max_seqlen,
            max_seqlen_k=packed.max_seqlen,
            causal=True,
            deterministic=self.deterministic,
        )
        # Version 4, and early builds of version 3, also return the log-sum-exp.
        out_THD: Tensor = result[0] if isinstance(result, tuple) else result
        return out_THD


def find_newer_flash_attention(
    config: Config, device: torch.device
) -> tuple[NewerFlashAttention | None, list[str]]:
    """The first installed version that passes a trial, and a notice for each one that failed."""
    notices: list[str] = []
    for name, module_name, capabilities in NEWER_VERSIONS:
        if libraries.compute_capability(device)[0] not in capabilities:
            continue
        module = libraries.load(module_name, device)
        if isinstance(module, Unavailable):
            if module.broken:
                notices.append(f"{name} is not used, because {module.reason}")
            continue
        try:
            kernel = NewerFlashAttention(
                name, module.flash_attn_varlen_func, config.kernels.deterministic_mode
            )
            if _agrees_with_torch(kernel, config, device):
                return kernel, notices
            reason = "its results differ from torch's"
        except Exception as error:  # each build has its own limits, and its own errors
            reason = f"a trial raised {libraries.describe(error)}"
        notices.append(f"{name} is not used, because {reason}")
    return None, notices


def trial_inputs(
    config: Config, device: torch.device, lengths: tuple[int, ...]
) -> tuple[list[Tensor], PackedSeqParams]:
    """Zeros for q, k and v, with the model's head size and its ratio of query heads to groups."""
    model, dtype = config.model, getattr(torch, config.kernels.dtype)
    groups = min(model.num_query_groups, 2)
    heads = groups * model.num_attention_heads // model.num_query_groups
    qkv = [
        torch.zeros(sum(lengths), count, model.kv_channels, dtype=dtype, device=device)
        for count in (heads, groups, groups)
    ]
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return [x.requires_grad_() for x in qkv], PackedSeqParams(lengths, max(lengths), cu_seqlens)


@torch.enable_grad()
def _agrees_with_torch(kernel: NewerFlashAttention, config: Config, device: torch.device) -> bool:
    """Compare the output and the three gradients with masked attention in fp32."""
    qkv, packed = trial_inputs(config, device, TRIAL_LENGTHS)
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(x.shape, generator=generator).to(x) for x in (*qkv, qkv[0]))
    qkv = [x.requires_grad_() for x in (q, k, v)]

    mask = torch.block_diag(*(torch.ones(n, n).tril() for n in packed.lengths)).bool().to(device)
    q_HTD, k_GTD, v_GTD = (x.float().transpose(0, 1) for x in qkv)
    reference = F.scaled_dot_product_attention(q_HTD, k_GTD, v_GTD, mask, enable_gqa=True)
    expected, actual = (
        [out.detach(), *torch.autograd.grad(out, qkv, grad.to(out.dtype))]
        for out in (reference.transpose(0, 1), kernel(q, k, v, packed))
    )
    return all(
        (a.float() - e.float()).norm() <= TRIAL_TOLERANCE * e.float().norm()
        for a, e in zip(actual, expected, strict=True)
    )
