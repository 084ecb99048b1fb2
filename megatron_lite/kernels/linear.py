"""The linear layer of the local kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.gradients import accumulate_wgrad_, main_grad
from megatron_lite.kernels.interface import TPComm


class LocalLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, tp_comm: TPComm | None = None) -> Tensor:
        out: Tensor = _Linear.apply(x, self.weight, self.bias, tp_comm)
        return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tp_comm: TPComm | None
    ) -> Tensor:
        # Under sequence parallelism this keeps the slice, and backward gathers it again.
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.bias, ctx.tp_comm = weight, bias, tp_comm
        return F.linear(tp_comm.all_gather(x) if tp_comm else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        (x,), tp_comm = ctx.saved_tensors, ctx.tp_comm
        needs_dgrad, needs_wgrad, needs_bias_grad, _ = ctx.needs_input_grad
        if tp_comm and needs_wgrad:
            x = tp_comm.all_gather(x)
        grad_x = grad @ ctx.weight if needs_dgrad else None
        # The collective runs while the weight's gradient is being computed.
        finish = tp_comm.reduce_async(grad_x) if tp_comm and needs_dgrad else None
        if needs_wgrad:
            accumulate_wgrad_(main_grad(ctx.weight), grad.T, x)
        if needs_bias_grad:
            total = main_grad(ctx.bias)
            total.add_(grad.sum(dim=0, dtype=total.dtype))
        return finish() if finish else grad_x, None, None, None
