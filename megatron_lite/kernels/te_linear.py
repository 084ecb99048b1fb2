"""`te.Linear` behind our linear interface, with the tensor-parallel collectives kept as ours.

Transformer Engine could run the collectives itself, but hang detection and the straggler report
only see those that go through our groups.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.fp8_cache import Fp8WeightCache
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import LinearOutput, TPComm
from megatron_lite.kernels.linear import linear
from megatron_lite.kernels.wgrad_queue import WgradQueue, run_or_defer


class DelayedScales(nn.Module):
    """An FP8 layer's state under delayed scaling, for each of its P products: one for each weight.

    The three columns are the input, the weight and the output's gradient. The module also has
    entries for each output and each input's gradient, which are never quantised here.
    """

    module: Any
    weights: Sequence[nn.Parameter]

    def delayed_scales(self) -> tuple[Tensor, Tensor]:
        """Copies of the scales [P, 3] and the amax histories [P, length, 3]."""
        state = self.module.get_fp8_meta_tensors()
        scales, amax_histories = (torch.cat(views, dim=-1) for views in self._columns(state))
        return scales, amax_histories

    def load_delayed_scales(self, scales: Tensor, amax_histories: Tensor) -> None:
        state = self.module.get_fp8_meta_tensors()
        for values, views in zip((scales, amax_histories), self._columns(state), strict=True):
            for view, columns in zip(views, values.split([2, 1], dim=-1), strict=True):
                view.copy_(columns)
        self.module.reset_fp8_meta_tensors(state)

    def _columns(self, state: dict[str, list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """For the scales and then the histories: views of the forward and the backward columns."""

        def by_product(values: Tensor) -> Tensor:
            return values.unflatten(-1, (len(self.weights), -1)).movedim(-2, 0)

        pairs = zip(state["scaling_fwd"], state["scaling_bwd"], strict=True)
        return [(by_product(fwd)[..., :2], by_product(bwd)[..., :1]) for fwd, bwd in pairs]


class TELinear(nn.Module):
    """`te.Linear` without FP8."""

    def __init__(self, module: Any, has_bias: bool, wgrads: WgradQueue | None = None) -> None:
        super().__init__()
        self.module, self.wgrads = module, wgrads
        self.weight: nn.Parameter = module.weight
        self.bias: nn.Parameter | None = module.bias if has_bias else None  # else an empty tensor

    def forward(self, x: Tensor, tp_comm: TPComm | None = None) -> LinearOutput:
        # Outside FP8 the local layer does the same arithmetic. It can overlap our collectives or
        # defer its wgrad, and it leaves the bias's gradient to the fused kernel that follows.
        if tp_comm or self.wgrads or self.bias is not None or not self.weight.requires_grad:
            return linear(x, self.weight, self.bias, tp_comm, self.wgrads)
        return LinearOutput(self.module(x))


class TEFp8Linear(TELinear, DelayedScales):
    """`te.Linear` in FP8. Backward has no all-gather: the gathered input is saved in 8 bits.

    With `delays_wgrad`, the module was built with `delay_wgrad_compute`: its backward pass queues
    the weight-gradient product, and we run that once the input gradient's reduction has started,
    or hand it on to `wgrads`.
    """

    def __init__(
        self,
        module: Any,
        has_bias: bool,
        cache: Fp8WeightCache,
        delays_wgrad: bool,
        wgrads: WgradQueue | None = None,
    ) -> None:
        super().__init__(module, has_bias, wgrads)
        self.weights, self.cache, self.delays_wgrad = [self.weight], cache, delays_wgrad
        cache.attach(self.weights)

    def forward(self, x: Tensor, tp_comm: TPComm | None = None) -> LinearOutput:
        is_delayed = self.delays_wgrad and self.weight.requires_grad
        wgrad = partial(run_or_defer, self.wgrads, self._run_wgrad) if is_delayed else None
        overlapped = tp_comm is not None and x.requires_grad
        if tp_comm:
            x = _GatherInput.apply(x, tp_comm, wgrad)
        out: Tensor = self.module(x, is_first_microbatch=self.cache.refresh)
        if wgrad and out.grad_fn and not overlapped:
            out.grad_fn.register_hook(lambda *grads: wgrad())
        return LinearOutput(out)

    def _run_wgrad(self) -> None:
        # Not `backward_dw`, which in release 2.9 fails on a bias whose `.grad` we have moved away.
        (_, bias_grad), _ = self.module.wgrad_store.pop()
        # An FP8 backward pass has already given the bias its gradient, and leaves none here.
        has_bias_grad = bias_grad is not None and bias_grad.numel()
        if has_bias_grad and self.bias is not None and self.bias.requires_grad:
            main_grad(self.bias).add_(bias_grad)


class _GatherInput(torch.autograd.Function):
    """`copy_to_tp_region`, whose backward pass calls `wgrad` while the reduction is in flight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp_comm: TPComm, wgrad: Callable[[], None] | None) -> Tensor:
        ctx.tp_comm, ctx.wgrad = tp_comm, wgrad
        return tp_comm.all_gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        finish_reduce = ctx.tp_comm.reduce_async(grad)
        if ctx.wgrad:
            ctx.wgrad()
        return finish_reduce(), None, None
