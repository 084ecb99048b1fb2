"""The MLP's activation functions, plain and gated (GLU), in a form that `torch.compile` fuses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

QUICK_GELU_SLOPE = 1.702  # x * sigmoid(1.702 x) is close to GELU


def activation(x: Tensor, name: str, offset: float, limit: float | None) -> Tensor:
    """`name` is `ModelConfig.activation`. A GLU takes the gate's columns and then the up's.

    Its result is `f(gate) * (up + offset)`, once the gate is at most `limit` and up is within it.
    """
    if name == "squared_relu":
        return F.relu(x).square()
    if name in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate=_gelu_form(name))
    out: Tensor = _GatedLinearUnit.apply(x, name, offset, limit)
    return out


class _GatedLinearUnit(torch.autograd.Function):
    """Keeps only its input; autograd would keep the activated gate as well."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, offset: float, limit: float | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = name, offset, limit
        gate, up = x.chunk(2, dim=-1)
        # Not in place: compiled by torch 2.11, that gives gradients of zero and no error.
        return _activate(_clamp_gate(gate, limit), name) * _linear_half(up, offset, limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (gate, up), (name, offset, limit) = ctx.saved_tensors[0].chunk(2, dim=-1), ctx.settings
        # Where the gate is clamped its gradient is zero, so the slope there does not matter.
        grad_gate = _activate_backward(grad * _linear_half(up, offset, limit), gate, name)
        grad_up = _activate(_clamp_gate(gate, limit), name).mul_(grad)
        if limit is not None:
            grad_gate.masked_fill_(gate > limit, 0)
            grad_up.masked_fill_(up.abs() > limit, 0)
        return torch.cat([grad_gate, grad_up], dim=-1), None, None, None


def _clamp_gate(gate: Tensor, limit: float | None) -> Tensor:
    return gate if limit is None else gate.clamp(max=limit)


def _linear_half(up: Tensor, offset: float, limit: float | None) -> Tensor:
    up = up if limit is None else up.clamp(-limit, limit)
    return up + offset if offset else up


def _activate(gate: Tensor, name: str) -> Tensor:
    if name == "swiglu":
        return F.silu(gate)
    if name == "quick_geglu":
        return gate * torch.sigmoid(QUICK_GELU_SLOPE * gate)
    return F.gelu(gate, approximate=_gelu_form(name))


def _activate_backward(grad: Tensor, gate: Tensor, name: str) -> Tensor:
    out: Tensor
    if name == "swiglu":
        out = torch.ops.aten.silu_backward(grad, gate)
    elif name == "quick_geglu":  # which is silu(a x) / a
        out = torch.ops.aten.silu_backward(grad, QUICK_GELU_SLOPE * gate)
    else:
        out = torch.ops.aten.gelu_backward(grad, gate, approximate=_gelu_form(name))
    return out


def _gelu_form(name: str) -> str:
    return "tanh" if name in ("gelu_tanh", "geglu_tanh") else "none"
