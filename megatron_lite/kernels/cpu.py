"""`FusedOps` for a CPU in fp32 or fp64: the same arithmetic in fewer passes over memory.

A CPU launches no kernels, so what counts is how often a tensor that outgrows the cache is read and
written. These versions write their results in place, or straight where the next product reads them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.functions import PADDING_LOGIT
from megatron_lite.kernels.fused import FusedOps, Rotary, VocabShard, with_bias
from megatron_lite.kernels.gemm import is_decoding, matmul
from megatron_lite.kernels.interface import LinearOutput

# Exponentials are in base 2, because a CPU's `exp2` is up to twice as fast as its `exp`.
LOG2_E = math.log2(math.e)
# The sums of exp(logit) for which no term that matters has overflowed or underflowed in fp32.
SAFE_SUMS = (2.0**-40, 2.0**80)
# Columns of logits that the soft cap's softmax takes at a time, so that they stay in the cache.
CAPPED_COLUMNS = 256


class CpuOps(FusedOps):
    def activation(self, x: LinearOutput) -> Tensor:
        if not self.model.has_plain_swiglu:
            return super().activation(x)
        if torch.is_inference_mode_enabled():
            return _swiglu(with_bias(x))
        out: Tensor = _SwiGLU.apply(with_bias(x))
        return out

    def split_qkv(
        self, qkv: LinearOutput, heads: Sequence[int], rotary: Rotary | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if rotary is None or 2 * rotary[0].shape[-1] < self.model.kv_channels:
            return super().split_qkv(qkv, heads, rotary)
        x = with_bias(qkv).unflatten(1, (sum(heads), -1))
        if is_decoding(x):  # rotating the values too, for nothing, takes fewer calls
            turned = _rotate(x, *rotary, self.model.rotary_interleaved, out=torch.empty_like(x))
            q, k, _ = turned.split_with_sizes(heads, dim=1)
            return q, k, x[:, -heads[2] :]
        q, k, v = _RotatedQkv.apply(x, *rotary, heads, self.model.rotary_interleaved)
        return q, k, v

    def sum_rows(self, rows_TK: Tensor, x_NH: Tensor, weights_TK: Tensor | None) -> Tensor:
        return F.embedding_bag(rows_TK, x_NH, mode="sum", per_sample_weights=weights_TK)

    def sum_rows_backward(
        self, tokens_N: Tensor, grad_TH: Tensor, x_NH: Tensor, weights_N: Tensor
    ) -> tuple[Tensor, Tensor]:
        grad_NH = grad_TH.index_select(0, tokens_N)
        grad_N = torch.linalg.vecdot(grad_NH, x_NH)
        return grad_NH.mul_(weights_N[:, None]), grad_N

    def linear_cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        buffer: Tensor,
        labels: Tensor,
        losses: Tensor,
        vocab: VocabShard,
        grad_scale: float | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Cross-entropy in two passes over the logits, where the general version takes five.

        It skips subtracting the row's maximum, and falls back if the sums show that this was
        unsafe. The division by the sums is left to the caller, as the returned factors.
        """
        is_plain = vocab.all_gather is None and not self.model.final_logit_softcapping
        # One logit a row spots a model whose logits are all far from 0, as GPT-2's are.
        if is_plain and (x @ weight[0]).abs().max() < 25:
            exps = self.logits(x * LOG2_E, weight, buffer)
            targets = exps.gather(1, labels[:, None])[:, 0] / LOG2_E
            exps.exp2_()[:, vocab.real_size :] = 0
            sums = exps.sum(dim=1)
            if sums.min() > SAFE_SUMS[0] and sums.max() < SAFE_SUMS[1]:
                torch.sub(sums.log(), targets, out=losses).clamp_(min=0)
                if grad_scale is None:
                    return exps, None
                exps.scatter_(1, labels[:, None], (sums * torch.expm1(-losses))[:, None])
                return exps, grad_scale / sums
        return super().linear_cross_entropy(x, weight, buffer, labels, losses, vocab, grad_scale)

    def logits(self, x: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        """Column-major logits: a CPU writes so wide a product up to a third faster that way."""
        return matmul(x, weight.T, out=buffer[: len(x) * len(weight)].view(len(weight), -1).T)

    def _own_softmax_(self, logits: Tensor, grad_scale: float | None) -> Tensor:
        largest = logits.amax(dim=-1, keepdim=True)
        torch.add(largest * -LOG2_E, logits, alpha=LOG2_E, out=logits).exp2_()
        sums = logits.sum(dim=-1)
        if grad_scale is not None:
            logits.mul_((grad_scale / sums)[:, None])
        return largest[:, 0] + sums.log()

    def _own_capped_softmax_(
        self, logits: Tensor, grad_scale: float | None, cap: float, real_size: int
    ) -> Tensor:
        """Softmax under a soft cap, a block at a time, since the gradient needs the tanh too."""
        logits[:, real_size:] = 0
        if not real_size:
            return logits.new_full((len(logits),), PADDING_LOGIT)
        tanh = logits[:, :real_size].div_(cap).tanh_()
        largest, sums = tanh.amax(dim=-1, keepdim=True), tanh.new_zeros(len(tanh))
        for block in tanh.split(CAPPED_COLUMNS, dim=1):
            exps = (block - largest).mul_(cap * LOG2_E).exp2_()
            sums += exps.sum(dim=-1)
            if grad_scale is not None:
                torch.addcmul(exps, block.square_(), exps, value=-1, out=block)
        if grad_scale is not None:
            tanh.mul_((grad_scale / sums)[:, None])
        return cap * largest[:, 0] + sums.log()


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        (gate, up), (grad_gate, grad_up) = x.chunk(2, dim=-1), grad_x.chunk(2, dim=-1)
        torch.mul(grad, up, out=grad_gate)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        return grad_x


class _RotatedQkv(torch.autograd.Function):
    """Splits q, k and v, and applies RoPE. Backward writes all three gradients into one tensor."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: Sequence[int], interleaved: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.heads, ctx.interleaved = heads, interleaved
        q, k, v = x.split_with_sizes(heads, dim=1)
        q, k = (_rotate(y, cos, sin, interleaved, out=y.new_empty(y.shape)) for y in (q, k))
        return q, k, v.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad = dq.new_empty(len(dq), sum(ctx.heads), dq.shape[-1])
        grad_q, grad_k, grad_v = grad.split_with_sizes(ctx.heads, dim=1)
        _rotate(dq, cos, -sin, ctx.interleaved, out=grad_q)
        _rotate(dk, cos, -sin, ctx.interleaved, out=grad_k)
        grad_v.copy_(dv)
        return grad, None, None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, out: Tensor) -> Tensor:
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    pairs, rotated = torch.unflatten(x, -1, shape), torch.unflatten(out, -1, shape)
    torch.mul(pairs, cos.unsqueeze(axis), out=rotated)
    (u, v), (new_u, new_v) = pairs.unbind(axis), rotated.unbind(axis)
    new_u.addcmul_(v, sin, value=-1)
    new_v.addcmul_(u, sin)
    return out
