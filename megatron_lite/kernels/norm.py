"""LayerNorm and RMSNorm in plain torch."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config import ModelConfig
from megatron_lite.kernels import functions
from megatron_lite.kernels.gemm import is_decoding


class LocalNorm(nn.Module):
    """LayerNorm where there is a bias, and RMSNorm where there is none."""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        model: ModelConfig,
        epsilon: float | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.epsilon, self.zero_centered = epsilon or model.norm_epsilon, model.apply_layernorm_1p

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is not None:
            return F.layer_norm(x, gain.shape, gain, self.bias, self.epsilon)
        if is_decoding(x) and x.dtype == torch.float32:
            return _rms_norm_in_few_calls(x, gain, self.epsilon)
        if x.is_cuda:
            return F.rms_norm(x, gain.shape, gain, self.epsilon)
        out: Tensor = _RMSNorm.apply(x, gain, self.epsilon)
        return out


def _rms_norm_in_few_calls(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """For decoding. Arithmetic with a Python number costs a CPU several calls, so there is none."""
    size = x.shape[-1]
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(
        _scalar((size * epsilon) ** 0.5)
    )
    return torch.addcmul(_scalar(0.0), x / norms, gain, value=size**0.5)


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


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
