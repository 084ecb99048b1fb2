"""Bias, dropout, residual add and LayerNorm or RMSNorm, as one kernel in each direction.

The dropout mask is a function of the seed, the row and the column (Philox), so backward computes it
again and nothing is stored. The norm reads the sum as rounded for storage. Its result is therefore
the same whether or not the add was done separately, at the edge of a pipeline stage.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.config import ModelConfig
from megatron_lite.kernels.fused import Residual
from megatron_lite.kernels.interface import Norm
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Written, ceil_div, next_power_of_2
from megatron_lite.kernels.triton.partial_sums import partial_sums

_TILE = 2048  # elements that a program takes at a time, or one row if that is more
_RESIDENT = 16384  # bytes of backward's tiles that the registers of one multiprocessor hold
_RANDOM_BITS = tl.constexpr(24)
_ANY_POLICY = tl.constexpr("")  # of eviction from the cache


def add_norm(x: Residual, norm: Norm | None, model: ModelConfig) -> tuple[Tensor, Tensor | None]:
    """The sum that `x` stands for, and its norm if there is one."""
    update, bias, bias_added = x.update or (None, None, True)
    gain, shift = (None, None) if norm is None else (norm.weight, norm.bias)
    result: tuple[Tensor, Tensor | None] = _AddNorm.apply(
        x.stream, update, bias, gain, shift, bias_added, x.dropout, x.seed, model
    )
    return result


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor | None,
        update: Tensor | None,
        bias: Tensor | None,
        gain: Tensor | None,
        shift: Tensor | None,
        bias_added: bool,
        dropout: float,
        seed: int,
        model: ModelConfig,
    ) -> tuple[Tensor, Tensor | None]:
        stream, update = _contiguous(stream), _contiguous(update)
        total = stream if update is None else torch.empty_like(update)
        assert total is not None
        rows, width = total.shape
        mean, rstd = (
            None if parameter is None else total.new_empty(rows, dtype=torch.float32)
            for parameter in (shift, gain)
        )
        normed = None if gain is None else torch.empty_like(total)
        block = max(16, next_power_of_2(width))
        tile_rows = max(1, _TILE // block)
        ctx.shared = {
            "rows": rows,
            "seed": seed,
            "DROP_BELOW": round(dropout * 2**_RANDOM_BITS.value),
            "KEPT_SCALE": 1 / (1 - dropout) if dropout < 1 else 0.0,
            "GAIN_OFFSET": float(model.apply_layernorm_1p),
            "WIDTH": width,
            "BLOCK": block,
        }
        launcher.launch(
            _add_norm_forward,
            (ceil_div(rows, tile_rows),),
            num_warps=min(16, tile_rows * block // 512),
            residual=stream,
            update=update,
            bias=None if bias_added else bias,
            gain=gain,
            shift=shift,
            total=None if update is None else total,
            normed=normed,
            mean=mean,
            rstd=rstd,
            epsilon=model.norm_epsilon,
            ROWS=tile_rows,
            **ctx.shared,
        )
        ctx.save_for_backward(None if gain is None else total, mean, rstd)
        ctx.parameters = bias, gain, shift
        ctx.set_materialize_grads(False)  # after the final norm, nothing uses the sum
        if not any(ctx.needs_input_grad[:3]):
            ctx.mark_non_differentiable(total)
        return total, normed

    @staticmethod
    def backward(
        ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (total, mean, rstd), (bias, gain, shift) = ctx.saved_tensors, ctx.parameters
        needs_stream, needs_update, needs_bias = ctx.needs_input_grad[:3]
        grad_total, grad_normed = _contiguous(grad_total), _contiguous(grad_normed)
        like = grad_total if grad_normed is None else grad_normed
        if like is None:
            return (None,) * 9
        drops = ctx.shared["DROP_BELOW"] > 0
        # With no dropout the two terms of the sum share one gradient.
        new_stream = grad_normed is not None and (needs_stream or (needs_update and not drops))
        new_update = needs_update and drops
        grad_stream = torch.empty_like(like) if new_stream else grad_total
        grad_update = torch.empty_like(like) if new_update else grad_stream
        if grad_normed is None:
            total = mean = rstd = gain = shift = None

        if grad_normed is not None or new_update or needs_bias:
            # All programs are resident at once and take turns at the rows. More of them would only
            # make the partial sums longer.
            tile_rows = max(1, _TILE // ctx.shared["BLOCK"])
            tile = tile_rows * ctx.shared["BLOCK"]
            per_multiprocessor = max(1, _RESIDENT // (tile * like.itemsize))
            resident = per_multiprocessor * launcher.multiprocessors(like.device)
            programs = min(ceil_div(len(like), tile_rows), resident)
            with partial_sums([bias, gain, shift], programs) as (bias_sums, gain_sums, shift_sums):
                launcher.launch(
                    _add_norm_backward,
                    (programs,),
                    num_warps=min(16, tile // 512),
                    grad_total=grad_total,
                    grad_normed=grad_normed,
                    total=total,
                    mean=mean,
                    rstd=rstd,
                    gain=gain,
                    grad_stream=grad_stream if new_stream else None,
                    grad_update=grad_update if new_update else None,
                    bias_sums=bias_sums,
                    gain_sums=gain_sums,
                    shift_sums=shift_sums,
                    ROWS=tile_rows,
                    **ctx.shared,
                )
        grads = (grad_stream if needs_stream else None, grad_update if needs_update else None)
        return *grads, *(None,) * 7


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit(do_not_specialize=["rows", "seed"])
def _add_norm_forward(
    residual: Read,  # Triton refuses a launch with an argument named `stream`
    update: Read,
    bias: Read,
    gain: Read,
    shift: Read,
    total: Written,
    normed: Written,
    mean: Written,
    rstd: Written,
    rows: tl.int32,
    seed: tl.int64,
    epsilon: tl.float32,
    DROP_BELOW: tl.constexpr,
    KEPT_SCALE: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    cell = row.to(tl.int64) * WIDTH + column

    if update is None:
        x = _load(residual + cell, inside)
    else:
        x = _load(update + cell, inside)
        if bias is not None:
            x += _load(bias + column, column < WIDTH)
        if DROP_BELOW > 0:
            x = _dropout(x, seed, row, DROP_BELOW, KEPT_SCALE)
        if residual is not None:
            x += _load(residual + cell, inside)
        rounded = x.to(total.dtype.element_ty)
        tl.store(total + cell, rounded, inside)
        x = rounded.to(tl.float32)

    if gain is not None:
        if mean is not None:
            row_mean = tl.sum(x, axis=1, keep_dims=True) / WIDTH
            tl.store(mean + row, row_mean, row < rows)
            x = tl.where(column < WIDTH, x - row_mean, 0.0)
        row_rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + epsilon)
        tl.store(rstd + row, row_rstd, row < rows)
        y = x * row_rstd * (_load(gain + column, column < WIDTH) + GAIN_OFFSET)
        if shift is not None:
            y += _load(shift + column, column < WIDTH)
        tl.store(normed + cell, y, inside)


@triton.jit(do_not_specialize=["rows", "seed"])
def _add_norm_backward(
    grad_total: Read,
    grad_normed: Read,
    total: Read,
    mean: Read,
    rstd: Read,
    gain: Read,
    grad_stream: Written,
    grad_update: Written,
    bias_sums: Written,
    gain_sums: Written,
    shift_sums: Written,
    rows: tl.int32,
    seed: tl.int64,
    DROP_BELOW: tl.constexpr,
    KEPT_SCALE: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The sums over a row end in a barrier. Narrow rows load everything before it, so that the loads
    # overlap. Wide ones lack the registers to hold anything across it, and read the cache again.
    # They also keep the bias's sum there, in this program's own row of `bias_sums`.
    WIDE: tl.constexpr = BLOCK >= 8192 and grad_normed is not None
    column = tl.arange(0, BLOCK)[None, :]
    bias_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    gain_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    shift_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    if WIDE:
        _store_sum(bias_sums, bias_sum, WIDTH)

    first, stride = tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS
    for start in tl.range(first, rows, stride, disable_licm=WIDE):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        cell = row.to(tl.int64) * WIDTH + column
        grad = tl.zeros((ROWS, BLOCK), tl.float32)
        if grad_total is not None and not WIDE:
            grad = _load(grad_total + cell, inside)

        if grad_normed is not None:
            row_rstd = _load(rstd + row, row < rows)
            row_mean = 0.0 if mean is None else _load(mean + row, row < rows)
            x = (_load(total + cell, inside) - row_mean) * row_rstd
            dy = _load(grad_normed + cell, inside)
            gain_sum += dy * x
            shift_sum += dy
            dy *= _load(gain + column, column < WIDTH) + GAIN_OFFSET
            along_x = tl.sum(dy * x, axis=1, keep_dims=True) / WIDTH
            mean_dy = 0.0 if mean is None else tl.sum(dy, axis=1, keep_dims=True) / WIDTH
            if WIDE:  # the eviction policy keeps the compiler from merging these with the above
                x = (_load(total + cell, inside, "evict_first") - row_mean) * row_rstd
                dy = _load(grad_normed + cell, inside, "evict_first")
                dy *= _load(gain + column, column < WIDTH, "evict_last") + GAIN_OFFSET
            grad += (dy - along_x * x - mean_dy) * row_rstd
        if grad_total is not None and WIDE:
            grad += _load(grad_total + cell, inside)

        if grad_stream is not None:
            tl.store(grad_stream + cell, grad, inside)
        if DROP_BELOW > 0:
            grad = _dropout(grad, seed, row, DROP_BELOW, KEPT_SCALE)
        if grad_update is not None:
            tl.store(grad_update + cell, grad, inside)
        if WIDE and bias_sums is not None:
            own_sums = bias_sums + tl.program_id(0) * WIDTH + column
            tl.store(own_sums, tl.load(own_sums, column < WIDTH) + grad, column < WIDTH)
        bias_sum += grad

    if not WIDE:
        _store_sum(bias_sums, bias_sum, WIDTH)
    _store_sum(gain_sums, gain_sum, WIDTH)
    _store_sum(shift_sums, shift_sum, WIDTH)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr = _ANY_POLICY) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def _store_sum(sums: Written, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    if sums is not None:
        column = tl.arange(0, tile.shape[1])
        tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(tile, axis=0), column < WIDTH)


@triton.jit
def _dropout(
    x: tl.tensor,
    seed: tl.tensor,
    row: tl.tensor,
    DROP_BELOW: tl.constexpr,
    KEPT_SCALE: tl.constexpr,
) -> tl.tensor:
    # One round of Philox gives four numbers, which serve four neighbouring columns.
    quad, row = tl.broadcast(tl.arange(0, x.shape[1] // 4)[None, :], row)
    zero = tl.zeros_like(quad)
    a, b, c, d = tl.philox(seed, row, quad, zero, zero)
    bits = tl.join(tl.join(a, c), tl.join(b, d)).reshape(x.shape)
    kept = (bits >> (32 - _RANDOM_BITS)).to(tl.int32) >= DROP_BELOW
    return tl.where(kept, x * KEPT_SCALE, 0.0)
