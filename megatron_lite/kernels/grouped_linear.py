"""The experts' linear layers: one matrix for each expert, applied to rows sorted by expert.

Weight gradients are added to `main_grad`, as in `linear`. Each expert has parameters of its own, so
that it can be frozen alone. This is the loop that runs anywhere; `grouped_mm` is for GPUs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.gemm import accumulate_wgrad_, matmul
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.wgrad_queue import WgradQueue, run_or_defer


class LocalGroupedLinear(nn.Module):
    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        biases: Sequence[nn.Parameter],
        wgrads: WgradQueue | None = None,
    ) -> None:
        super().__init__()
        self.registered = nn.ParameterList([*weights, *biases])
        self.weights, self.biases, self.wgrads = list(weights), list(biases), wgrads

    def forward(self, x: Tensor, tokens: TokensPerExpert) -> Tensor:
        # Autograd needs to see only one parameter that trains, since backward returns no gradient.
        trained = next((p for p in (*self.weights, *self.biases) if p.requires_grad), None)
        out: Tensor = _LoopedProduct.apply(
            x, trained, self.weights, self.biases, tokens, self.wgrads
        )
        return out


class _LoopedProduct(torch.autograd.Function):
    """One product for each expert that has rows. It needs their counts on the host."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        trained: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        tokens: TokensPerExpert,
        wgrads: WgradQueue | None,
    ) -> Tensor:
        ctx.save_for_backward(None if trained is None else x)
        ctx.weights, ctx.biases, ctx.sizes, ctx.wgrads = weights, biases, tokens.sizes, wgrads
        out = x.new_empty(len(x), len(weights[0]))
        xs, outs = x.split_with_sizes(ctx.sizes), out.split_with_sizes(ctx.sizes)
        for expert in _with_rows(ctx.sizes):
            matmul(xs[expert], weights[expert].T, biases[expert] if biases else None, outs[expert])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights, biases, sizes = ctx.saved_tensors, ctx.weights, ctx.biases, ctx.sizes
        grad_x = grad.new_empty(len(grad), weights[0].shape[1]) if ctx.needs_input_grad[0] else None
        grads, xs, grad_xs = (
            () if rows is None else rows.split_with_sizes(sizes) for rows in (grad, x, grad_x)
        )
        for expert in _with_rows(sizes):
            if grad_xs:
                matmul(grads[expert], weights[expert], out=grad_xs[expert])
            if weights[expert].requires_grad:
                product = partial(_add_wgrad, weights[expert], grads[expert], xs[expert].detach())
                run_or_defer(ctx.wgrads, product)
            if biases and biases[expert].requires_grad:
                total = main_grad(biases[expert])
                total.add_(grads[expert].sum(dim=0, dtype=total.dtype))
        return grad_x, None, None, None, None, None


def _add_wgrad(weight: Tensor, grad: Tensor, x: Tensor) -> None:
    accumulate_wgrad_(main_grad(weight), grad.T, x)


def _with_rows(sizes: Sequence[int]) -> list[int]:
    return [expert for expert, size in enumerate(sizes) if size]
