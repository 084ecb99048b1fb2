"""The experts' linear layers: one matrix for each expert, applied to rows sorted by expert.

Weight gradients are added to `main_grad`, as in `linear`. Each expert has parameters of its own, so
that it can be frozen alone. The parameter store lays them out at equal distances, which lets a
grouped product see them as one [experts, out, in] tensor.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.gradients import accumulate_wgrad_, main_grad
from megatron_lite.kernels.interface import TokensPerExpert


def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's grouped product is one kernel here. Elsewhere it is itself a loop."""
    on_gpu = device.type == "cuda" and dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(device) >= (9, 0)


class LocalGroupedLinear(nn.Module):
    """With `grouped`, torch's `grouped_mm` where the shapes allow it. Otherwise a loop."""

    def __init__(
        self, weights: Sequence[nn.Parameter], biases: Sequence[nn.Parameter], grouped: bool
    ) -> None:
        super().__init__()
        self.registered = nn.ParameterList([*weights, *biases])
        self.weights, self.biases = list(weights), list(biases)
        self._grouped = grouped

    def forward(self, x: Tensor, tokens: TokensPerExpert) -> Tensor:
        # Autograd needs to see only one parameter that trains, since backward returns no gradient.
        trained = next((p for p in (*self.weights, *self.biases) if p.requires_grad), None)
        function = _GroupedProduct if len(x) and self._can_group() else _LoopedProduct
        out: Tensor = function.apply(x, trained, self.weights, self.biases, tokens)
        return out

    def _can_group(self) -> bool:
        first = self.weights[0]
        aligned = all(size * first.element_size() % 16 == 0 for size in first.shape)
        return self._grouped and aligned and all(map(_are_stacked, (self.weights, self.biases)))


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
    ) -> Tensor:
        ctx.save_for_backward(None if trained is None else x)
        ctx.weights, ctx.biases, ctx.sizes = weights, biases, tokens.sizes
        out = x.new_empty(len(x), len(weights[0]))
        xs, outs = x.split_with_sizes(ctx.sizes), out.split_with_sizes(ctx.sizes)
        for expert in _with_rows(ctx.sizes):
            if biases:
                torch.addmm(biases[expert], xs[expert], weights[expert].T, out=outs[expert])
            else:
                torch.mm(xs[expert], weights[expert].T, out=outs[expert])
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
                torch.mm(grads[expert], weights[expert], out=grad_xs[expert])
            if weights[expert].requires_grad:
                accumulate_wgrad_(main_grad(weights[expert]), grads[expert].T, xs[expert])
            if biases and biases[expert].requires_grad:
                total = main_grad(biases[expert])
                total.add_(grads[expert].sum(dim=0, dtype=total.dtype))
        return grad_x, None, None, None, None


class _GroupedProduct(torch.autograd.Function):
    """All experts in one kernel, which reads their row counts on the device."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        trained: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        tokens: TokensPerExpert,
    ) -> Tensor:
        ctx.save_for_backward(x if weights[0].requires_grad else None, tokens.ends)
        ctx.weights, ctx.biases = weights, biases
        out = F.grouped_mm(x, _stacked(weights).mT, offs=tokens.ends)
        return out.addmm_(_one_hot(tokens.ends, out), _stacked(biases)) if biases else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, ends), weights, biases = ctx.saved_tensors, ctx.weights, ctx.biases
        grad, grad_x = grad.contiguous(), None
        if ctx.needs_input_grad[0]:
            grad_x = F.grouped_mm(grad, _stacked(weights), offs=ends)
        if x is not None:
            # The kernel neither accumulates nor widens, so this gradient is rounded once.
            _stacked_grads(weights).add_(F.grouped_mm(grad.T, x, offs=ends))
        if biases and biases[0].requires_grad:
            accumulate_wgrad_(_stacked_grads(biases), _one_hot(ends, grad).T, grad)
        return grad_x, None, None, None, None


def _with_rows(sizes: Sequence[int]) -> list[int]:
    return [expert for expert, size in enumerate(sizes) if size]


def _are_stacked(parameters: Sequence[Tensor]) -> bool:
    """Whether they lie in one buffer at equal distances, as they do unless only some are frozen."""
    kinds = {(p.requires_grad, p.untyped_storage().data_ptr()) for p in parameters}
    distances = {b.data_ptr() - a.data_ptr() for a, b in pairwise(parameters)}
    return len(kinds) <= 1 and len(distances) <= 1 and min(distances, default=1) > 0


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0].detach()
    distance = (
        tensors[1].storage_offset() - first.storage_offset() if tensors[1:] else first.numel()
    )
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))


def _stacked_grads(parameters: Sequence[Tensor]) -> Tensor:
    return _stacked([main_grad(parameter) for parameter in parameters])


def _one_hot(ends: Tensor, like: Tensor) -> Tensor:
    """[rows, experts], with a 1 at each row's expert."""
    rows = torch.arange(len(like), dtype=ends.dtype, device=ends.device)[:, None]
    return ((rows < ends) & (rows >= F.pad(ends[:-1], (1, 0)))).to(like.dtype)
