"""Attention in plain torch, one block of queries at a time, with every option and on any device.

As in FlashAttention, backward computes the scores again, so memory is linear in the length. A block
reads only the keys that its queries can see, so under a window the time is linear too.

Shapes are in the names: T tokens, H heads, G key and value groups, D head size, K a block's keys,
Q its queries for each head of a group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.fused import default_generator
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import QUERY_BLOCK, CoreAttentionSpec


def first_keys(lengths: tuple[int, ...], window: int | None) -> NDArray[np.int64]:
    """For each token of the packed sequences, the first token that it attends to."""
    starts = np.repeat(np.cumsum((0, *lengths[:-1])), lengths)
    return starts if window is None else np.maximum(starts, np.arange(len(starts)) - window)


def blockwise_attention(
    spec: CoreAttentionSpec, inputs: Sequence[Tensor], packed: PackedSeqParams, dropout: float = 0.0
) -> Tensor:
    """`inputs` are q, k, v and any sinks' logits."""
    qkv, sinks_H = inputs[:3], inputs[3] if spec.has_sinks else None
    out_THD: Tensor = _BlockwiseAttention.apply(*qkv, sinks_H, spec, packed.lengths, dropout)
    return out_THD


class _BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q_THD: Tensor,
        k_TGD: Tensor,
        v_TGD: Tensor,
        sinks_H: Tensor | None,
        spec: CoreAttentionSpec,
        lengths: tuple[int, ...],
        dropout: float,
    ) -> Tensor:
        generator = default_generator(q_THD.device)
        ctx.settings = spec, lengths, dropout, generator.get_state() if dropout else None
        blocks = _Blocks(q_THD, k_TGD, v_TGD, sinks_H, spec, lengths)
        out_THD = q_THD.new_empty(*q_THD.shape[:2], spec.v_head_dim)
        for rows, keys in blocks:
            probs_GQK = blocks.softmax_(blocks.scores(rows, keys), rows, keys)[0]
            if dropout:
                probs_GQK *= _dropout_factors(probs_GQK, dropout, generator)
            blocks.write(out_THD, rows, probs_GQK @ blocks.v_GTD[:, keys])
        ctx.save_for_backward(q_THD, k_TGD, v_TGD, sinks_H)
        return out_THD

    @staticmethod
    def backward(ctx: Any, grad_THD: Tensor) -> tuple[Tensor | None, ...]:
        q_THD, k_TGD, v_TGD, sinks_H = ctx.saved_tensors
        spec, lengths, dropout, random_state = ctx.settings
        generator = torch.Generator(q_THD.device).set_state(random_state) if dropout else None
        blocks = _Blocks(q_THD, k_TGD, v_TGD, sinks_H, spec, lengths)
        dq_THD = q_THD.new_empty(q_THD.shape)
        dk_GTD, dv_GTD = torch.zeros_like(blocks.k_GTD), torch.zeros_like(blocks.v_GTD)
        dsinks_H = dk_GTD.new_zeros(q_THD.shape[1])
        for rows, keys in blocks:
            scores_GQK, grad_GQD = blocks.scores(rows, keys), blocks.read(grad_THD, rows)
            slopes_GQK = (scores_GQK / spec.softcap).square_().neg_().add_(1) if spec.softcap else 1
            probs_GQK, sink_prob_GQ1 = blocks.softmax_(scores_GQK, rows, keys)
            kept_GQK = probs_GQK
            if dropout:
                kept_GQK = _dropout_factors(probs_GQK, dropout, generator).mul_(probs_GQK)
            dv_GTD[:, keys] += kept_GQK.mT @ grad_GQD

            # The softmax's backward, p * (dp - sum(p * dp)), in which a sink has a dp of zero.
            dscores_GQK = (grad_GQD @ blocks.v_GTD[:, keys].mT).mul_(kept_GQK)
            sums_GQ1 = dscores_GQK.sum(dim=-1, keepdim=True)
            dscores_GQK.addcmul_(probs_GQK, sums_GQ1, value=-1)
            if sink_prob_GQ1 is not None:
                dsinks_H -= (sink_prob_GQ1 * sums_GQ1).view(len(dsinks_H), -1).sum(dim=1)
            if spec.softcap:
                dscores_GQK *= slopes_GQK
            dq_GQD = dscores_GQK @ blocks.k_GTD[:, keys]
            blocks.write(dq_THD, rows, dq_GQD.mul_(spec.softmax_scale))
            dk_GTD[:, keys] += dscores_GQK.mT @ blocks.queries(rows)
            del scores_GQK, slopes_GQK, probs_GQK, kept_GQK, dscores_GQK  # before the next block's
        dk_TGD, dv_TGD = (x.transpose(0, 1).to(q_THD.dtype) for x in (dk_GTD, dv_GTD))
        dsinks = None if sinks_H is None else dsinks_H.to(sinks_H.dtype)
        return dq_THD, dk_TGD, dv_TGD, dsinks, None, None, None


class _Blocks:
    """One call's inputs, read in at least fp32. Iterating gives each block's rows and keys."""

    def __init__(
        self,
        q_THD: Tensor,
        k_TGD: Tensor,
        v_TGD: Tensor,
        sinks_H: Tensor | None,
        spec: CoreAttentionSpec,
        lengths: tuple[int, ...],
    ) -> None:
        self.q_THD, self.sinks_H, self.spec = q_THD, sinks_H, spec
        self.wide = accumulation_dtype(q_THD.dtype)
        self.k_GTD, self.v_GTD = (
            x.transpose(0, 1).contiguous().to(self.wide) for x in (k_TGD, v_TGD)
        )
        self.first_keys = first_keys(lengths, spec.window)
        self.first_keys_T = torch.from_numpy(self.first_keys).to(q_THD.device, non_blocking=True)
        self.tokens_T = torch.arange(len(q_THD), device=q_THD.device)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        for start in range(0, len(self.q_THD), QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, len(self.q_THD))
            yield slice(start, stop), slice(int(self.first_keys[start]), stop)

    def read(self, x_THD: Tensor, rows: slice) -> Tensor:
        """The rows as [G, Q, D], so that a group's heads share one product with its keys."""
        return (
            x_THD[rows].transpose(0, 1).reshape(len(self.k_GTD), -1, x_THD.shape[2]).to(self.wide)
        )

    def write(self, x_THD: Tensor, rows: slice, block_GQD: Tensor) -> None:
        x_THD[rows] = block_GQD.view(x_THD.shape[1], -1, x_THD.shape[2]).transpose(0, 1)

    def queries(self, rows: slice) -> Tensor:
        return self.read(self.q_THD, rows) * self.spec.softmax_scale

    def scores(self, rows: slice, keys: slice) -> Tensor:
        scores_GQK, cap = self.queries(rows) @ self.k_GTD[:, keys].mT, self.spec.softcap
        return scores_GQK.div_(cap).tanh_().mul_(cap) if cap else scores_GQK

    def softmax_(
        self, scores_GQK: Tensor, rows: slice, keys: slice
    ) -> tuple[Tensor, Tensor | None]:
        """The probabilities of the keys, and that of any sink. It masks the scores in place."""
        by_head = scores_GQK.view(self.q_THD.shape[1], -1, scores_GQK.shape[2])
        # Only the first and the last keys of a block are hidden from any of its queries.
        early = self.tokens_T[keys.start : self.first_keys[rows.stop - 1]]
        by_head[..., : len(early)].masked_fill_(early < self.first_keys_T[rows, None], -math.inf)
        own = self.tokens_T[rows]
        by_head[..., -len(own) :].masked_fill_(own > own[:, None], -math.inf)
        probs_GQK = scores_GQK.softmax(dim=-1)
        if self.sinks_H is None:
            return probs_GQK, None
        # The top score and its probability give the log-sum-exp, with no second exponential.
        log_sum_GQ1 = scores_GQK.amax(-1, keepdim=True) - probs_GQK.amax(-1, keepdim=True).log()
        lead_GQ1 = log_sum_GQ1 - self.sinks_H.repeat_interleave(len(own)).view_as(log_sum_GQ1)
        return probs_GQK.mul_(lead_GQ1.sigmoid()), lead_GQ1.neg().sigmoid()


def _dropout_factors(like: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    return torch.empty_like(like).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)
