"""MoE's weighted sum of rows (unpermute), and adding the experts' gradients to `main_grad`.

Each program owns what it writes, and adds in a fixed order. Shapes: T tokens, K choices each,
N rows sorted by expert, H hidden, E experts.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Updated, Written, ceil_div, next_power_of_2

_MAX_COLUMNS, _GRADS_BLOCK = 1024, 2048


def sum_rows(rows_TK: Tensor, x_NH: Tensor, weights_TK: Tensor | None) -> Tensor:
    (tokens, choices), width = rows_TK.shape, x_NH.shape[1]
    out_TH, (columns, warps) = x_NH.new_empty(tokens, width), _tile(width)
    launcher.launch(
        _sum_rows,
        (tokens, ceil_div(width, columns)),
        num_warps=warps,
        rows=rows_TK.contiguous(),
        x=x_NH.contiguous(),
        weights=None if weights_TK is None else weights_TK.contiguous(),
        out=out_TH,
        CHOICES=choices,
        WIDTH=width,
        COLUMNS=columns,
    )
    return out_TH


def sum_rows_backward(
    tokens_N: Tensor, grad_TH: Tensor, x_NH: Tensor, weights_N: Tensor
) -> tuple[Tensor, Tensor]:
    rows, width = x_NH.shape
    grad_NH, grad_N = x_NH.new_empty(rows, width), weights_N.new_empty(rows)
    columns, warps = _tile(width)
    launcher.launch(
        _sum_rows_backward,
        (rows,),
        num_warps=warps,
        tokens=tokens_N.contiguous(),
        grad_out=grad_TH.contiguous(),
        x=x_NH.contiguous(),
        weights=weights_N.contiguous(),
        grad_x=grad_NH,
        grad_weights=grad_N,
        WIDTH=width,
        COLUMNS=columns,
    )
    return grad_NH, grad_N


def add_expert_grads_(totals: Tensor, grads: Tensor, experts: Tensor, counts_E: Tensor) -> None:
    """Each of `totals` is contiguous, but there may be gaps between them."""
    size = math.prod(totals.shape[1:])
    assert totals[0].is_contiguous()
    launcher.launch(
        _add_expert_grads,
        (ceil_div(size, _GRADS_BLOCK), len(totals)),
        num_warps=4,
        totals=totals,
        grads=grads.contiguous(),
        experts=experts,
        counts=counts_E,
        SIZE=size,
        STRIDE=totals.stride(0),
        BLOCK=_GRADS_BLOCK,
    )


def _tile(width: int) -> tuple[int, int]:
    """The columns that a program takes at once, and its warps: 8 values for each thread."""
    columns = min(next_power_of_2(width), _MAX_COLUMNS)
    return columns, max(1, columns // 256)


@triton.jit
def _sum_rows(
    rows: Read,
    x: Read,
    weights: Read,
    out: Written,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in range(CHOICES):
        row = tl.load(rows + token * CHOICES + choice)
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * CHOICES + choice)
        total += values
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def _sum_rows_backward(
    tokens: Read,
    grad_out: Read,
    x: Read,
    weights: Read,
    grad_x: Written,
    grad_weights: Written,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, weight = tl.load(tokens + row), tl.load(weights + row)
    products = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        grad = tl.load(grad_out + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        products += grad * tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(grad_x + row * WIDTH + column, grad * weight, column < WIDTH)
    tl.store(grad_weights + row, tl.sum(products, axis=0))


@triton.jit
def _add_expert_grads(
    totals: Updated,
    grads: Read,
    experts: Read,
    counts: Read,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(1).to(tl.int64)
    expert = tl.load(experts + place)
    if tl.load(counts + expert) > 0:
        cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        total = totals + place * STRIDE + cell
        grad = tl.load(grads + expert * SIZE + cell, cell < SIZE).to(tl.float32)
        tl.store(total, tl.load(total, cell < SIZE) + grad, cell < SIZE)
