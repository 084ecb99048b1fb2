"""MoE's permute and unpermute: copy tokens into the order of their experts, and sum them back.

Both directions, forward and backward, only gather. A scatter would add with atomics on a GPU, in an
order that does not repeat. Shapes: T tokens, K choices each, N sorted rows, H hidden.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.fused import FusedOps


@dataclass(frozen=True)
class Permutation:
    slots_N: Tensor  # for each row, its place in the flattened [T, K] choices
    sources_N: Tensor  # for each row, its token
    rows_TK: Tensor  # for each choice, its row; any row if it was dropped
    kept_TK: Tensor | None = None

    @classmethod
    def sorting(
        cls, experts_TK: Tensor, kept_TK: Tensor | None = None, rows: int | None = None
    ) -> Permutation:
        """A stable sort by expert. With `kept_TK`, `rows` must be its number of true entries."""
        if kept_TK is not None:
            experts_TK = experts_TK.masked_fill(~kept_TK, torch.iinfo(torch.int32).max)
        slots = experts_TK.flatten().argsort(stable=True)
        ordinals = torch.arange(len(slots), device=slots.device)
        rows_TK = torch.empty_like(slots).scatter_(0, slots, ordinals).view_as(experts_TK)
        if kept_TK is not None:
            slots, rows_TK = slots[:rows], rows_TK * kept_TK
        return cls(slots, slots // experts_TK.shape[1], rows_TK, kept_TK)

    def inverse(self) -> Permutation:
        """The inverse. Valid only with one choice for each token, and none dropped."""
        return Permutation(self.rows_TK[:, 0], self.rows_TK[:, 0], self.slots_N[:, None])

    def permute(self, x_TH: Tensor, ops: FusedOps) -> Tensor:
        x_NH: Tensor = _Permute.apply(x_TH, self, ops)
        return x_NH

    def unpermute(self, y_NH: Tensor, weights_TK: Tensor, ops: FusedOps) -> Tensor:
        """For each token, the weighted sum of its rows. A dropped choice's weight must be 0."""
        weights_TK = weights_TK.to(accumulation_dtype(y_NH.dtype))
        y_TH: Tensor = _Unpermute.apply(y_NH, weights_TK, self, ops)
        return y_TH


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TH: Tensor, order: Permutation, ops: FusedOps) -> Tensor:
        ctx.save_for_backward(order.rows_TK, order.kept_TK)
        ctx.ops = ops
        return x_TH.index_select(0, order.sources_N)

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor, None, None]:
        rows_TK, kept_TK = ctx.saved_tensors
        if kept_TK is None and rows_TK.shape[1] == 1:
            return grad_NH.index_select(0, rows_TK[:, 0]), None, None
        weights_TK = None if kept_TK is None else kept_TK.to(accumulation_dtype(grad_NH.dtype))
        return ctx.ops.sum_rows(rows_TK, grad_NH, weights_TK), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y_NH: Tensor, weights_TK: Tensor, order: Permutation, ops: FusedOps
    ) -> Tensor:
        ctx.save_for_backward(y_NH, weights_TK, order.slots_N, order.sources_N)
        ctx.ops = ops
        return ops.sum_rows(order.rows_TK, y_NH, weights_TK)

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> tuple[Tensor, Tensor, None, None]:
        y_NH, weights_TK, slots_N, sources_N = ctx.saved_tensors
        weights_N = weights_TK.flatten().index_select(0, slots_N)
        grad_NH, grad_N = ctx.ops.sum_rows_backward(sources_N, grad_TH, y_NH, weights_N)
        grad_weights = weights_TK.new_zeros(weights_TK.numel()).scatter_(0, slots_N, grad_N)
        return grad_NH, grad_weights.view_as(weights_TK), None, None
