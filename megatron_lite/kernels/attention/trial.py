"""The start-up trial of a GPU attention kernel: a small packed batch, against plain torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels.attention.blockwise import blockwise_attention
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.kernels.libraries import describe_error
from megatron_lite.spec.core_attention import CoreAttentionSpec

TRIAL_LENGTHS = (150, 1, 41)  # the first is longer than one of the kernels' tiles
TRIAL_WINDOW = 4  # so short that one key too many shows
TRIAL_TOLERANCE = 0.03  # of each tensor's norm; rounding to bf16 accounts for about 0.003

AttentionKernel = Callable[[CoreAttentionSpec, Sequence[Tensor], PackedSeqParams], Tensor]
"""From q, k, v and any sinks' logits, to [tokens, heads, the values' head size]."""


def trial_inputs(
    config: Config, spec: CoreAttentionSpec, device: torch.device, lengths: tuple[int, ...]
) -> tuple[list[Tensor], PackedSeqParams]:
    """Zeros for q, k, v and any sinks, with the model's ratio of query heads to groups."""
    model, dtype, tokens = config.model, getattr(torch, config.kernels.dtype), sum(lengths)
    groups = min(model.num_query_groups, 2)
    heads = groups * model.num_attention_heads // model.num_query_groups
    shapes = [
        (tokens, heads, spec.head_dim),
        (tokens, groups, spec.head_dim),
        (tokens, groups, spec.v_head_dim),
        *[(heads,)] * spec.has_sinks,
    ]
    inputs = [
        torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes
    ]
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return inputs, PackedSeqParams(lengths, max(lengths), cu_seqlens)


@torch.enable_grad()
def find_problem(
    kernel: AttentionKernel, config: Config, spec: CoreAttentionSpec, device: torch.device
) -> str | None:
    """Why the kernel cannot be used, if its output or a gradient differs from that in fp32."""
    spec = replace(spec, window=None if spec.window is None else TRIAL_WINDOW)
    zeros, packed = trial_inputs(config, spec, device, TRIAL_LENGTHS)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(x.shape, generator=generator).to(x).requires_grad_() for x in zeros]
    reference = blockwise_attention(spec, [x.float() for x in inputs], packed)
    grad = torch.randn(reference.shape, generator=generator).to(zeros[0])

    def results(out: Tensor) -> list[Tensor]:
        grads = torch.autograd.grad(out, inputs, grad.to(out.dtype))
        return [x.detach().float() for x in (out, *grads)]

    try:
        pairs = zip(results(kernel(spec, inputs, packed)), results(reference), strict=True)
        agrees = all((a - e).norm() <= TRIAL_TOLERANCE * e.norm() for a, e in pairs)
    except Exception as error:  # each build has its own limits, and its own errors
        return f"a trial raised {describe_error(error)}"
    return None if agrees else "its results differ from torch's"
