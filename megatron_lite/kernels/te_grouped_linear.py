"""`te.GroupedLinear` behind the interface of the experts' linear layers.

It takes the experts' row counts from the host. It trains either all of its weights or none, as its
first weight says, and in FP8 each expert's rows must be a multiple of the recipe's size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.fp8_cache import Fp8WeightCache
from megatron_lite.kernels.interface import Experts, GroupedLinear, TokensPerExpert
from megatron_lite.kernels.te_linear import DelayedScales
from megatron_lite.kernels.wgrad_queue import WgradQueue


def expert_parameters(module: Any) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The weights and the biases. A module with no bias has empty tensors in their place."""
    weights = [getattr(module, f"weight{n}") for n in range(module.num_gemms)]
    return weights, [getattr(module, f"bias{n}") for n in range(len(weights) * module.use_bias)]


def _defer_wgrad(module: Any, out: Tensor, wgrads: WgradQueue | None) -> None:
    """After the backward pass of `out`, move the wgrad product that the module delayed to `wgrads`.

    Bias gradients need no handling: biases occur only in FP8, where the cast computes them.
    """
    if wgrads and out.grad_fn:
        out.grad_fn.register_hook(lambda *grads: wgrads.submit(module.wgrad_store.pop))


class TEGroupedLinear(nn.Module):
    """`te.GroupedLinear` without FP8 or bias. `local` shares the weights, for --freeze."""

    def __init__(self, module: Any, local: GroupedLinear, wgrads: WgradQueue | None = None) -> None:
        super().__init__()
        self.module, self.local, self.wgrads = module, local, wgrads
        self.weights, self.biases = expert_parameters(module)

    def forward(self, x: Tensor, tokens: TokensPerExpert) -> Tensor:
        if not len(x) or not all(weight.requires_grad for weight in self.weights):
            return self.local(x, tokens)
        out: Tensor = self.module(x, tokens.sizes)
        _defer_wgrad(self.module, out, self.wgrads)
        return out


class TEFp8GroupedLinear(DelayedScales):
    """`te.GroupedLinear` in FP8, on rows from `run_padded`.

    Where only some experts are frozen, all get a weight gradient. Those of the frozen ones go to
    `discarded(shape)`, a buffer that nothing reads.
    """

    def __init__(
        self,
        module: Any,
        cache: Fp8WeightCache,
        discarded: Callable[[torch.Size], Tensor],
        wgrads: WgradQueue | None = None,
    ) -> None:
        super().__init__()
        self.module, self.cache, self.discarded, self.wgrads = module, cache, discarded, wgrads
        self.weights, self.biases = expert_parameters(module)
        cache.attach(self.weights)

    def forward(self, x: Tensor, tokens: TokensPerExpert) -> Tensor:
        first, first_trains = self.weights[0], self.weights[0].requires_grad
        frozen = [weight for weight in self.weights if not weight.requires_grad]
        if trains := len(frozen) < len(self.weights):
            for weight in frozen:
                vars(weight)["main_grad"] = self.discarded(weight.shape)
            first.requires_grad_()
        try:
            out: Tensor = self.module(x, tokens.sizes, is_first_microbatch=self.cache.refresh)
        finally:
            first.requires_grad_(first_trains)
        _defer_wgrad(self.module, out, self.wgrads if trains else None)
        return out


def padded_sizes(sizes: Sequence[int], multiple: int) -> list[int]:
    """Round each expert's row count up to `multiple`. Zero stays zero, unless all are zero.

    A rank with no rows must still run its layers, which refresh their FP8 weights and reduce their
    amaxes with the other ranks. Not every release can do that with an empty input.
    """
    padded = [-(-size // multiple) * multiple for size in sizes]
    return padded if any(padded) else [multiple, *padded[1:]]


def run_padded(experts: Experts, x: Tensor, tokens: TokensPerExpert, multiple: int) -> Tensor:
    """`experts(x, tokens)`, with zeros after each expert's rows. They add to no gradient."""
    sizes = padded_sizes(tokens.sizes, multiple)
    counts = (tokens.counts + multiple - 1) // multiple * multiple
    if not len(x):
        counts[:1].fill_(multiple)
    gaps = counts - tokens.counts
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(tokens.counts, output_size=len(x))
    places = torch.arange(len(x), device=x.device) + shifts
    out = experts(_Pad.apply(x, places, sum(sizes)), TokensPerExpert(counts, sizes))
    unpadded: Tensor = _Unpad.apply(out, places)
    return unpadded


def _spread(x: Tensor, places: Tensor, rows: int) -> Tensor:
    return x.new_zeros(rows, x.shape[1]).index_copy_(0, places, x)


class _Pad(torch.autograd.Function):
    """With `_Unpad`, plain copies both ways. Autograd's own gradient of a gather uses atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(places)
        return _spread(x, places, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.rows = len(x)
        return x.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _spread(grad, ctx.saved_tensors[0], ctx.rows), None
