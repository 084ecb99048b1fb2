"""The experts' linear layers on torch's `grouped_mm`: one kernel, and no read by the host.

Its CUDA kernel takes bf16 only, and no bias. It neither accumulates nor widens, so a microbatch's
weight gradient is rounded to bf16 once before it is added to `main_grad`. It takes any number of
rows for an expert as long as the rows are the operands' outer dimension, as they are here.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.gemm import accumulate_wgrad_
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.wgrad_queue import WgradQueue, run_or_defer


class GroupedMMLinear(nn.Module):
    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        biases: Sequence[nn.Parameter],
        ops: FusedOps,
        wgrads: WgradQueue | None = None,
    ) -> None:
        super().__init__()
        self.registered = nn.ParameterList([*weights, *biases])
        self.weights, self.biases, self.ops, self.wgrads = list(weights), list(biases), ops, wgrads

    def forward(self, x: Tensor, tokens: TokensPerExpert) -> Tensor:
        weights, biases = self._stacks
        # Autograd needs to see only one parameter that trains, since backward returns no gradient.
        trained = next(iter(weights.trained or biases.trained), None)
        out: Tensor = _GroupedProduct.apply(
            x, trained, weights, biases, tokens, self.ops, self.wgrads
        )
        return out

    @cached_property
    def _stacks(self) -> "tuple[_Stack, _Stack]":
        """The stacked weights and biases. Made lazily, once the parameter store has placed them."""
        return _Stack(self.weights), _Stack(self.biases)


class _Stack:
    """The experts' weights, or their biases, as one tensor.

    Each expert has a parameter of its own, so that it can be frozen alone. The parameter store lays
    them out at equal distances, those that train in one buffer and the frozen ones in another.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, self._common_stride = parameters, _common_stride(parameters)
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]

    def values(self) -> Tensor:
        """The stacked parameters: a view, or a copy if only some of the experts are frozen."""
        if self._common_stride is None:
            return torch.stack(list(self.parameters))
        return _strided(self.parameters, self._common_stride)

    @cached_property
    def main_grads(self) -> Tensor:
        """A stacked view of the gradient buffers of the experts that train."""
        grads = [main_grad(parameter) for parameter in self.trained]
        distance = _common_stride(grads)
        assert distance is not None
        return _strided(grads, distance)

    @cached_property
    def trained_experts(self) -> Tensor:
        numbers = [n for n, parameter in enumerate(self.parameters) if parameter.requires_grad]
        return torch.tensor(numbers, device=self.parameters[0].device)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        trained: Tensor | None,
        weights: _Stack,
        biases: _Stack,
        tokens: TokensPerExpert,
        ops: FusedOps,
        wgrads: WgradQueue | None,
    ) -> Tensor:
        ctx.save_for_backward(x if weights.trained else None, tokens.counts, tokens.ends)
        ctx.weights, ctx.biases, ctx.ops, ctx.wgrads = weights, biases, ops, wgrads
        if not len(x):  # an empty tensor has no address to give the kernel
            return x.new_empty(0, len(weights.parameters[0]))
        out = F.grouped_mm(x.contiguous(), weights.values().mT, offs=tokens.ends)
        return out.addmm_(_one_hot(tokens.ends, out), biases.values()) if biases.parameters else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, counts, ends), weights, biases = ctx.saved_tensors, ctx.weights, ctx.biases
        if not len(grad):
            return grad.new_empty(0, weights.parameters[0].shape[1]), *[None] * 6
        grad, grad_x = grad.contiguous(), None
        if ctx.needs_input_grad[0]:
            grad_x = F.grouped_mm(grad, weights.values(), offs=ends)
        if weights.trained:
            product = partial(_add_wgrads, ctx.ops, weights, grad, x.detach(), counts, ends)
            run_or_defer(ctx.wgrads, product)
        if biases.trained:
            one_hot = _one_hot(ends, grad).index_select(1, biases.trained_experts)
            accumulate_wgrad_(biases.main_grads, one_hot.T, grad)
        return grad_x, *[None] * 6


def _add_wgrads(
    ops: FusedOps, weights: _Stack, grad: Tensor, x: Tensor, counts: Tensor, ends: Tensor
) -> None:
    grads = F.grouped_mm(grad.T, x.contiguous(), offs=ends)
    ops.add_expert_grads_(weights.main_grads, grads, weights.trained_experts, counts)


def _common_stride(tensors: Sequence[Tensor]) -> int | None:
    """The stride from one tensor to the next, or None unless they lie evenly in one buffer."""
    if not tensors or any(x.untyped_storage() is not tensors[0].untyped_storage() for x in tensors):
        return None
    distances = {b - a for a, b in pairwise(int(x.storage_offset()) for x in tensors)}
    distance = min(distances, default=tensors[0].numel())
    return distance if len(distances) <= 1 and distance > 0 else None


def _strided(tensors: Sequence[Tensor], distance: int) -> Tensor:
    first = tensors[0].detach()
    return first.as_strided((len(tensors), *first.shape), (distance, *first.stride()))


def _one_hot(ends: Tensor, like: Tensor) -> Tensor:
    """[rows, experts], with a 1 at each row's expert."""
    rows = torch.arange(len(like), dtype=ends.dtype, device=ends.device)[:, None]
    return ((rows < ends) & (rows >= F.pad(ends[:-1], (1, 0)))).to(like.dtype)
