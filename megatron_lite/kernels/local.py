"""The kernels that need nothing but torch, and run on every device."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.config import ModelConfig
from megatron_lite.kernels import functions
from megatron_lite.kernels.interface import Attention, Linear, Norm
from megatron_lite.kernels.linear import LocalLinear
from megatron_lite.kernels.local_attention import AttentionBackends, LocalAttention

LOG2_E = math.log2(math.e)

Fuse = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


class LocalKernels:
    """`fuse` wraps each function of `functions`, for example in `torch.compile`."""

    description = "local"
    attention_backends = AttentionBackends()  # `choose_kernels` sets those that the device has

    def __init__(
        self, model: ModelConfig, dtype: torch.dtype, device: torch.device, fuse: Fuse = lambda f: f
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._activation = fuse(getattr(functions, model.activation))
        self._apply_rotary_emb = fuse(functions.apply_rotary_emb)
        self._logsumexp = fuse(functions.logsumexp)
        self._softmax_ = fuse(functions.softmax_)

    def linear(self, inputs: int, outputs: int, bias: bool) -> Linear:
        return LocalLinear(self._empty(outputs, inputs), self._empty(outputs) if bias else None)

    def norm(self, size: int) -> Norm:
        bias = self._empty(size) if self.model.normalization == "LayerNorm" else None
        return LocalNorm(self._empty(size), bias, self.model)

    def attention(self, heads: int, groups: int) -> Attention:
        return LocalAttention(self.model.attention_dropout, self.attention_backends)

    def activation(self, x: Tensor) -> Tensor:
        return self._activation(x)

    def apply_rotary_emb(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._apply_rotary_emb(x, cos, sin, self.model.rotary_interleaved)

    def logsumexp_(self, logits: Tensor) -> Tensor:
        return _exponentiate_(logits)[1] if _works_in_place(logits) else self._logsumexp(logits)

    def softmax_(self, logits: Tensor, gain: float) -> Tensor:
        if not _works_in_place(logits):
            return self._softmax_(logits, gain)
        sums, total = _exponentiate_(logits)
        logits.mul_((gain / sums)[:, None])
        return total

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Dropout seeds itself, so there is no random state to replay.
        out: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return out

    def forward_region(self, is_first_microbatch: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _empty(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))


class LocalNorm(nn.Module):
    """LayerNorm where there is a bias, and RMSNorm where there is none."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, model: ModelConfig) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.epsilon, self.zero_centered = model.norm_epsilon, model.apply_layernorm_1p

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is not None:
            return F.layer_norm(x, gain.shape, gain, self.bias, self.epsilon)
        if x.is_cuda:
            return F.rms_norm(x, gain.shape, gain, self.epsilon)
        out: Tensor = _RMSNorm.apply(x, gain, self.epsilon)
        return out


class _RMSNorm(torch.autograd.Function):
    """torch fuses RMSNorm only on CUDA. Elsewhere it makes twice the passes, and keeps more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        norms = torch.linalg.vector_norm(
            x, dim=-1, keepdim=True, dtype=functions.accumulation_dtype(x.dtype)
        )
        factor = (norms.square() / len(gain) + epsilon).rsqrt()
        ctx.save_for_backward(x, gain, factor)
        return (x * factor).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, factor = ctx.saved_tensors
        normed = x * factor
        products = grad * normed
        grad_gain = products.flatten(0, -2).sum(dim=0)
        along = products.mul_(gain).mean(dim=-1, keepdim=True)
        grad_x = normed.mul_(-along).addcmul_(grad, gain).mul_(factor)
        return grad_x.to(x.dtype), grad_gain.to(gain.dtype), None


def _works_in_place(logits: Tensor) -> bool:
    return logits.is_cpu and logits.dtype.itemsize >= 4


def _exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replace logits by `exp(logit - row's largest)`. Returns each row's sum and log-sum-exp."""
    largest = logits.amax(dim=-1, keepdim=True)
    # In base 2, because a CPU's `exp2` is twice as fast as its `exp`.
    torch.add(largest * -LOG2_E, logits, alpha=LOG2_E, out=logits).exp2_()
    sums = logits.sum(dim=-1)
    return sums, largest[:, 0] + sums.log()
