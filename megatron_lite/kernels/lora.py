"""LoRA's two thin products, each fused with the sum that joins it to the frozen layer's.

Forward adds B's product to the frozen layer's output in place, and backward adds A's to that
layer's input gradient in place, so neither allocates a tensor of that size. Weight gradients go to
`main_grad`. Shapes: T tokens, I inputs, O outputs, R the ranks of the adapters side by side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.fused import seeded
from megatron_lite.kernels.gemm import accumulate_wgrad_
from megatron_lite.kernels.gradients import main_grad


class DropoutMask(NamedTuple):
    """Dropout on an adapter's input. Backward draws the mask again, so none is saved."""

    probability: float
    seed: int

    def apply(self, x: Tensor) -> Tensor:
        with seeded(x.device, self.seed):
            return torch.native_dropout(x.contiguous(), self.probability, True)[0]


class UpProjection(NamedTuple):
    """One adapter's B, with its columns of the fused input [T, R] and output [T, O]."""

    weight: Tensor
    scale: float
    inputs: slice
    outputs: slice


def lora_down(x_TI: Tensor, a_RI: Tensor, mask: DropoutMask | None) -> tuple[Tensor, Tensor]:
    """An alias of `x_TI`, to pass to the frozen layer and nothing else, and `dropout(x) @ A.T`."""
    same_TI, low_TR = _LoraDown.apply(x_TI, a_RI, mask)
    return same_TI if x_TI.requires_grad else x_TI, low_TR


def lora_up(out_TO: Tensor, low_TR: Tensor, projections: Sequence[UpProjection]) -> Tensor:
    """`out_TO` plus each `scale * low @ B.T` in its own columns. It overwrites `out_TO`."""
    # Autograd needs to see only one parameter that trains, since backward returns no gradient.
    trained = next((each.weight for each in projections if each.weight.requires_grad), None)
    total_TO: Tensor = _LoraUp.apply(out_TO, low_TR, trained, projections)
    return total_TO


class _LoraDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, mask: DropoutMask | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if a.requires_grad else None)
        ctx.a, ctx.mask = a, mask
        ctx.set_materialize_grads(False)
        return x, torch.mm(mask.apply(x) if mask else x, a.T)

    @staticmethod
    def backward(
        ctx: Any, grad_x: Tensor | None, grad_low: Tensor
    ) -> tuple[Tensor | None, None, None]:
        (x,), a, mask = ctx.saved_tensors, ctx.a, ctx.mask
        if ctx.needs_input_grad[1]:
            accumulate_wgrad_(main_grad(a), grad_low.T, mask.apply(x) if mask else x)
        if grad_x is None:
            return None, None, None
        if mask:
            return grad_x.add_(mask.apply(torch.mm(grad_low, a))), None, None
        return grad_x.addmm_(grad_low, a), None, None


class _LoraUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        low: Tensor,
        trained: Tensor | None,
        projections: Sequence[UpProjection],
    ) -> Tensor:
        ctx.save_for_backward(None if trained is None else low)
        ctx.projections, ctx.low_shape = projections, low.shape
        # No linear layer saves its output. Autograd would refuse to change Transformer Engine's,
        # which is a view, so it is changed through an alias.
        out = out.data
        for b, scale, inputs, outputs in projections:
            out[:, outputs].addmm_(low[:, inputs], b.T, alpha=scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (low,) = ctx.saved_tensors
        grad_low = grad.new_empty(ctx.low_shape) if ctx.needs_input_grad[1] else None
        for b, scale, inputs, outputs in ctx.projections:
            own = grad[:, outputs]
            if grad_low is not None:
                grad_low[:, inputs].addmm_(own, b, beta=0, alpha=scale)
            if b.requires_grad:
                accumulate_wgrad_(main_grad(b), own.T, low[:, inputs], alpha=scale)
        return grad, grad_low, None, None
