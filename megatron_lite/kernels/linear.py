"""The linear layer of the local kernels: fused gradient accumulation, overlapped collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.gemm import accumulate_wgrad_, inference_linear, matmul
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import LinearOutput, TPComm
from megatron_lite.kernels.wgrad_queue import WgradQueue


class LocalLinear(nn.Module):
    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, wgrads: WgradQueue | None = None
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.wgrads = weight, bias, wgrads

    def forward(self, x: Tensor, tp_comm: TPComm | None = None) -> LinearOutput:
        return linear(x, self.weight, self.bias, tp_comm, self.wgrads)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tp_comm: TPComm | None,
    wgrads: WgradQueue | None = None,
) -> LinearOutput:
    """`F.linear`. The weight's gradient goes to `main_grad`; the bias's is left to the caller."""
    if torch.is_inference_mode_enabled():
        return LinearOutput(inference_linear(tp_comm.all_gather(x) if tp_comm else x, weight, bias))
    out = _Linear.apply(x, weight, None if bias is None else bias.detach(), tp_comm, wgrads)
    return LinearOutput(out, bias)


class _Linear(torch.autograd.Function):
    """Megatron's `LinearWithGradAccumulationAndAsyncCommunication`.

    In backward, the input's all-gather overlaps the input-gradient product (dgrad), and the
    reduction of that gradient overlaps the weight-gradient product (wgrad). With a queue, wgrad
    and the all-gather go there instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tp_comm: TPComm | None,
        wgrads: WgradQueue | None,
    ) -> Tensor:
        # Only wgrad needs the input. Under sequence parallelism this saves the rank's own slice.
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.tp_comm, ctx.wgrads = weight, tp_comm, wgrads
        return matmul(tp_comm.all_gather(x) if tp_comm else x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        (x,), tp_comm = ctx.saved_tensors, ctx.tp_comm
        needs_dgrad, needs_wgrad = ctx.needs_input_grad[:2]
        if needs_wgrad and ctx.wgrads:
            _defer_wgrad(ctx.wgrads, ctx.weight, grad, x.detach(), tp_comm)
            needs_wgrad = False
        finish_gather = tp_comm.all_gather_async(x) if tp_comm and needs_wgrad else None
        grad_x = matmul(grad, ctx.weight) if needs_dgrad else None
        if finish_gather:
            x = finish_gather()
        finish_reduce = tp_comm.reduce_async(grad_x) if tp_comm and needs_dgrad else None
        if needs_wgrad:
            accumulate_wgrad_(main_grad(ctx.weight), grad.T, x)
        return finish_reduce() if finish_reduce else grad_x, None, None, None, None


def _defer_wgrad(
    wgrads: WgradQueue, weight: Tensor, grad: Tensor, x: Tensor, tp_comm: TPComm | None
) -> None:
    gathers: list[Callable[[], Tensor]] = []

    def start_gather() -> None:
        gathers.append(tp_comm.all_gather_async(x) if tp_comm else lambda: x)

    def product() -> None:
        accumulate_wgrad_(main_grad(weight), grad.T, gathers.pop()())

    wgrads.submit(product, start_gather)
