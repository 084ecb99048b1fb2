"""The experts' linear layers on torch's `grouped_mm`: one kernel, and no read by the host.

Its CUDA kernel takes bf16 only, and no bias. It neither accumulates nor widens, so a microbatch's
weight gradient is rounded to bf16 once before it is added to `main_grad`. It takes any number of
rows for an expert as long as the rows are the operands' outer dimension, as they are here.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.gemm import accumulate_wgrad_
from megatron_lite.kernels.gradients import attach_main_grad, main_grad
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.wgrad_queue import WgradQueue, run_or_defer
from megatron_lite.spec.kernel_limits import grouped_mm_obstacle

# A trial's experts. On sm_100, some releases leave the gradient of an empty one unwritten.
TRIAL_ROWS, TRIAL_SHAPE, TRIAL_TOLERANCE = (131, 0, 1, 18, 0), (136, 144), 1e-2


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
        self.parameters, self._distance = parameters, _distance(parameters)
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]

    def values(self) -> Tensor:
        """A view, or a copy where only some of the experts are frozen."""
        if self._distance is None:
            return torch.stack(list(self.parameters))
        return _strided(self.parameters, self._distance)

    @cached_property
    def main_grads(self) -> Tensor:
        """A stacked view of the gradient buffers of the experts that train."""
        grads = [main_grad(parameter) for parameter in self.trained]
        distance = _distance(grads)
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


def _distance(tensors: Sequence[Tensor]) -> int | None:
    """The elements from each tensor's start to the next's, if they lie evenly in one buffer."""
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


def find_grouped_mm_problem(config: Config, device: torch.device) -> str | None:
    """Why `grouped_mm` cannot run this model's experts here, or None if it can."""
    if obstacle := grouped_mm_obstacle(config):
        return obstacle
    if libraries.compute_capability(device) < (9, 0):  # there it is a loop, with a read each time
        return "it needs compute capability 9.0"
    try:
        with torch.enable_grad():
            pairs = _trial(FusedOps(config.model), device)
        for ours, theirs in pairs:
            error, size = (ours - theirs).norm().item(), theirs.norm().item()
            if not error <= TRIAL_TOLERANCE * size < math.inf:  # also where either is NaN
                return f"its trial differed from a loop by {error:.3g} in a result of {size:.3g}"
    except Exception as error:  # torch may have been built without the kernel for this GPU
        return f"its trial raised {libraries.describe(error)}"
    return None


def _trial(ops: FusedOps, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The output and both gradients, each beside that of a loop in fp32."""
    generator, (outputs, inputs) = torch.Generator().manual_seed(0), TRIAL_SHAPE

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    x, grad = draw(sum(TRIAL_ROWS), inputs).requires_grad_(), draw(sum(TRIAL_ROWS), outputs)
    stacked = draw(len(TRIAL_ROWS), outputs, inputs)
    weights, totals = [nn.Parameter(w) for w in stacked], torch.zeros_like(stacked).float()
    for weight, total in zip(weights, totals, strict=True):
        attach_main_grad(weight, total)
    tokens = TokensPerExpert(torch.tensor(TRIAL_ROWS, device=device))
    out = GroupedMMLinear(weights, [], ops)(x, tokens)
    (grad_x,) = torch.autograd.grad(out, x, grad)

    wide_x, wide = (t.detach().float().requires_grad_() for t in (x, stacked))
    looped = torch.cat([rows @ w.T for rows, w in zip(wide_x.split(TRIAL_ROWS), wide, strict=True)])
    expected = looped, *torch.autograd.grad(looped, (wide_x, wide), grad.float())
    return list(zip((out, grad_x, totals), expected, strict=True))
