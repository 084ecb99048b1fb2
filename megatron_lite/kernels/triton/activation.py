"""The backward pass of the MLP's activation, which also sums the gradient of the bias before it.

`torch.compile` makes one kernel of the activation alone, in either direction. It would read the
gradient a second time to sum it over tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Written, ceil_div
from megatron_lite.kernels.triton.partial_sums import partial_sums

_ROWS, _COLUMNS = 8, 256
_TILES_PER_PROGRAM = 16


def activation(
    x: Tensor, bias: Tensor, model: ModelConfig, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """`function(x)`, which is the model's activation. `x` already includes the bias."""
    out: Tensor = _Activation.apply(x, bias, model, function)
    return out


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, model: ModelConfig, function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.bias, ctx.model = bias, model
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x = ctx.saved_tensors[0].contiguous()
        rows, width = grad.shape
        grad_x = torch.empty_like(x)
        row_groups = ceil_div(rows, _ROWS * _TILES_PER_PROGRAM)
        with partial_sums([ctx.bias], row_groups) as (bias_sums,):
            launcher.launch(
                _activation_backward,
                (ceil_div(width, _COLUMNS), row_groups),
                num_warps=4,
                grad_out=grad.contiguous(),
                x=x,
                grad_x=grad_x,
                bias_sums=bias_sums,
                rows=rows,
                NAME=ctx.model.activation,
                OFFSET=ctx.model.glu_linear_offset,
                LIMIT=ctx.model.activation_func_clamp_value,
                WIDTH=width,
                X_WIDTH=x.shape[1],
                TILES=_TILES_PER_PROGRAM,
                ROWS=_ROWS,
                COLUMNS=_COLUMNS,
            )
        return grad_x, None, None, None


@triton.jit(do_not_specialize=["rows"])
def _activation_backward(
    grad_out: Read,
    x: Read,
    grad_x: Written,
    bias_sums: Written,
    rows: tl.int32,
    NAME: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """If gated, `x` has `WIDTH` columns of the gate and then as many of the up projection."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(1) * TILES * ROWS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_sums = tl.zeros((ROWS, COLUMNS), tl.float32)

    for start in range(first, tl.minimum(first + TILES * ROWS, rows), ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        cell = row.to(tl.int64) * X_WIDTH + column
        grad = tl.load(grad_out + row.to(tl.int64) * WIDTH + column, inside, 0.0).to(tl.float32)
        z = tl.load(x + cell, inside, 0.0).to(tl.float32)
        if X_WIDTH > WIDTH:
            up = tl.load(x + cell + WIDTH, inside, 0.0).to(tl.float32)
            grad_up = grad
            if LIMIT is not None:
                # Rounded as the forward pass's clamp rounds it.
                limit = tl.full((), LIMIT, tl.float32).to(x.dtype.element_ty).to(tl.float32)
                grad_up = tl.where(tl.abs(up) > limit, 0.0, grad)
                grad = tl.where(z > limit, 0.0, grad)
                z, up = tl.minimum(z, limit), tl.minimum(tl.maximum(up, -limit), limit)
            if OFFSET != 0:
                up += OFFSET
            share, slope = _share_and_slope(z, NAME)
            grad_up = grad_up * z * share
            tl.store(grad_x + cell + WIDTH, grad_up, inside)
            up_sums += grad_up
            if NAME == "swiglu":
                grad *= up * share * (1 + z * (1 - share))  # in this order, to keep its rounding
            else:
                grad *= up * slope
        elif NAME == "squared_relu":
            grad *= tl.where(z < 0, 0.0, 2 * z)
        else:
            grad *= _share_and_slope(z, NAME)[1]
        tl.store(grad_x + cell, grad, inside)
        sums += grad

    own_sums = bias_sums + tl.program_id(1) * X_WIDTH + column
    tl.store(own_sums, tl.sum(sums, axis=0), column < WIDTH)
    if X_WIDTH > WIDTH:
        tl.store(own_sums + WIDTH, tl.sum(up_sums, axis=0), column < WIDTH)


@triton.jit
def _share_and_slope(z: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    """SiLU and each GELU are `z * share(z)`. Returns `share(z)`, and the product's derivative."""
    if NAME == "gelu" or NAME == "geglu":
        share = 0.5 * (1 + tl.erf(0.7071067811865476 * z))
        slope = share + z * (0.3989422804014327 * tl.exp(-0.5 * z * z))
    elif NAME == "gelu_tanh" or NAME == "geglu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is 2 sqrt(2/pi) (z + 0.044715 z^3).
        share = tl.sigmoid(1.5957691216057308 * z * (1 + 0.044715 * z * z))
        inner_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * z * z)
        slope = share * (1 + z * (1 - share) * inner_slope)
    else:
        tl.static_assert(NAME == "swiglu" or NAME == "quick_geglu")
        scaled = 1.702 * z if NAME == "quick_geglu" else z
        share = tl.sigmoid(scaled)
        slope = share * (1 + scaled * (1 - share))
    return share, slope
