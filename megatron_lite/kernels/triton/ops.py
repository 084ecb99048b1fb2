"""`FusedOps` on the Triton kernels."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.fused import Compiler, FusedOps, Residual, Rotary, VocabShard
from megatron_lite.kernels.interface import LinearOutput, Norm
from megatron_lite.kernels.triton import moe
from megatron_lite.kernels.triton.activation import activation
from megatron_lite.kernels.triton.add_norm import add_norm
from megatron_lite.kernels.triton.cross_entropy import cross_entropy_
from megatron_lite.kernels.triton.qkv import split_qkv


class TritonOps(FusedOps):
    """`kernels` names those to use, as in `trials.TRIALS`. The rest stay in plain torch."""

    def __init__(
        self,
        model: ModelConfig,
        kernels: Collection[str],
        compiler: Compiler = lambda function: function,
    ) -> None:
        super().__init__(model, compiler)
        self._kernels = frozenset(kernels)

    def add(self, x: Residual) -> Tensor:
        if "add-norm" not in self._kernels or x.update is None:
            return super().add(x)
        return add_norm(x, None, self.model)[0]

    def add_norm(self, x: Residual, norm: Norm) -> tuple[Tensor, Tensor]:
        if "add-norm" not in self._kernels:
            return super().add_norm(x, norm)
        total, normed = add_norm(x, norm, self.model)
        assert normed is not None
        return total, normed

    def activation(self, x: LinearOutput) -> Tensor:
        bias = _trained_bias(x)
        if "activation" not in self._kernels or bias is None:
            return super().activation(x)
        return activation(x.values, bias, self.model, self._activation)

    def split_qkv(
        self, qkv: LinearOutput, heads: Sequence[int], rotary: Rotary | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        bias = _trained_bias(qkv)
        if "qkv" not in self._kernels or (bias is None and rotary is None):
            return super().split_qkv(qkv, heads, rotary)
        return split_qkv(qkv.values, bias, heads, rotary, self.model.rotary_interleaved)

    def sum_rows(self, rows_TK: Tensor, x_NH: Tensor, weights_TK: Tensor | None) -> Tensor:
        if "moe" not in self._kernels:
            return super().sum_rows(rows_TK, x_NH, weights_TK)
        return moe.sum_rows(rows_TK, x_NH, weights_TK)

    def sum_rows_backward(
        self, tokens_N: Tensor, grad_TH: Tensor, x_NH: Tensor, weights_N: Tensor
    ) -> tuple[Tensor, Tensor]:
        if "moe" not in self._kernels:
            return super().sum_rows_backward(tokens_N, grad_TH, x_NH, weights_N)
        return moe.sum_rows_backward(tokens_N, grad_TH, x_NH, weights_N)

    def add_expert_grads_(
        self, totals: Tensor, grads: Tensor, experts: Tensor, counts_E: Tensor
    ) -> None:
        if "moe" not in self._kernels:
            return super().add_expert_grads_(totals, grads, experts, counts_E)
        return moe.add_expert_grads_(totals, grads, experts, counts_E)

    def cross_entropy_(
        self,
        logits: Tensor,
        labels: Tensor,
        losses: Tensor,
        vocab: VocabShard,
        grad_scale: float | None,
    ) -> None:
        if "cross-entropy" not in self._kernels:
            return super().cross_entropy_(logits, labels, losses, vocab, grad_scale)
        cap = self.model.final_logit_softcapping
        return cross_entropy_(logits, labels, losses, vocab, grad_scale, cap)


def _trained_bias(x: LinearOutput) -> Tensor | None:
    assert x.bias_added  # a column-parallel layer always adds its own, in the matrix product
    return x.bias if x.bias is not None and x.bias.requires_grad else None
