"""The kernels that need nothing but torch, and run on every device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.config import ModelConfig
from megatron_lite.kernels import functions
from megatron_lite.kernels.gradients import add_product_, main_grad
from megatron_lite.kernels.interface import Attention, Exchange, Linear, Norm
from megatron_lite.kernels.local_attention import LocalAttention

Fuse = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


class LocalKernels:
    """`fuse` is applied to each function of `functions`: the place for `torch.compile`."""

    description = "local"

    def __init__(
        self, model: ModelConfig, dtype: torch.dtype, device: torch.device, fuse: Fuse = lambda f: f
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._activation = fuse(getattr(functions, model.activation))
        self._rotate = fuse(functions.rotate)
        self._logsumexp = fuse(functions.logsumexp)
        self._softmax_ = fuse(functions.softmax_)

    def linear(self, inputs: int, outputs: int, bias: bool) -> Linear:
        return LocalLinear(self._empty(outputs, inputs), self._empty(outputs) if bias else None)

    def norm(self, size: int) -> Norm:
        bias = self._empty(size) if self.model.normalization == "LayerNorm" else None
        return LocalNorm(self._empty(size), bias, self.model)

    def attention(self, heads: int, groups: int) -> Attention:
        return LocalAttention(self.model.attention_dropout, self.dtype, self.device)

    def activation(self, x: Tensor) -> Tensor:
        return self._activation(x)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._rotate(x, cos, sin, self.model.rotary_interleaved)

    def logsumexp_(self, logits: Tensor) -> Tensor:
        return _log_softmax_(logits) if _works_in_place(logits) else self._logsumexp(logits)

    def softmax_(self, logits: Tensor, gain: float) -> Tensor:
        if gain != 1 or not _works_in_place(logits):
            return self._softmax_(logits, gain)
        total = _log_softmax_(logits)
        logits.exp_()
        return total

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Dropout seeds itself, so there is no random state to replay.
        out: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return out

    def forward_region(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _empty(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))


class LocalLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, exchange: Exchange | None = None) -> Tensor:
        out: Tensor = _Linear.apply(x, self.weight, self.bias, exchange)
        return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, exchange: Exchange | None
    ) -> Tensor:
        # Under sequence parallelism this keeps the slice, and backward gathers it again.
        ctx.save_for_backward(x)
        ctx.weight, ctx.bias, ctx.exchange = weight, bias, exchange
        return F.linear(exchange.gather(x) if exchange else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), exchange = ctx.saved_tensors, ctx.exchange
        if exchange:
            x = exchange.gather(x)
        grad_x = grad @ ctx.weight
        # The collective runs while the weight's gradient is being computed.
        finish = exchange.start_reduce(grad_x) if exchange else None
        add_product_(main_grad(ctx.weight), grad.T, x)
        if ctx.bias is not None:
            total = main_grad(ctx.bias)
            total.add_(grad.sum(dim=0, dtype=total.dtype))
        return finish() if finish else grad_x, None, None, None


class LocalNorm(nn.Module):
    """LayerNorm where there is a bias, and RMSNorm where there is none."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, model: ModelConfig) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.epsilon, self.zero_centered = model.norm_epsilon, model.apply_layernorm_1p

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.epsilon)
        return F.layer_norm(x, gain.shape, gain, self.bias, self.epsilon)


def _works_in_place(logits: Tensor) -> bool:
    return logits.is_cpu and logits.dtype.itemsize >= 4


def _log_softmax_(logits: Tensor) -> Tensor:
    """One pass with each row in the cache: four times as fast as `logsumexp` on a CPU."""
    first = logits[:, 0].clone()
    torch.log_softmax(logits, dim=-1, out=logits)
    return first - logits[:, 0]
