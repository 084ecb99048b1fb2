"""Splitting the QKV projection's output into q, k and v, with the rotary embedding.

Backward is one kernel that undoes the rotation, joins the three gradients and sums the bias's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.fused import Rotary
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Written, ceil_div, next_power_of_2
from megatron_lite.kernels.triton.partial_sums import partial_sums

_TILE = 2048  # elements
_HEADS = 4  # in a tile, which share its angles
_ROWS_PER_SUM = 128


def split_qkv(
    qkv: Tensor, bias: Tensor | None, heads: Sequence[int], rotary: Rotary | None, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`heads` counts those of q, k and v. `qkv` already includes the bias."""
    result: tuple[Tensor, Tensor, Tensor] = _SplitQKV.apply(
        qkv, bias, heads, *(rotary or (None, None)), interleaved
    )
    return result


class _SplitQKV(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        bias: Tensor | None,
        heads: Sequence[int],
        cos: Tensor | None,
        sin: Tensor | None,
        interleaved: bool,
    ) -> tuple[Tensor, ...]:
        rows, size = len(qkv), qkv.shape[1] // sum(heads)
        block = max(16, next_power_of_2(size))
        tile_rows = max(1, _TILE // (_HEADS * block))
        ctx.bias, ctx.head_groups = bias, sum(ceil_div(count, _HEADS) for count in heads)
        ctx.shared = {
            "rows": rows,
            "Q_HEADS": heads[0],
            "KV_HEADS": heads[1],
            "SIZE": size,
            "PAIRS": 0 if cos is None else cos.shape[-1],
            "INTERLEAVED": interleaved,
            "ROWS": tile_rows,
            "HEADS": _HEADS,
            "BLOCK": block,
        }
        if cos is None or sin is None:
            ctx.save_for_backward(None, None)
            return qkv.view(rows, sum(heads), size).split_with_sizes(list(heads), dim=1)
        cos, sin = cos.contiguous(), sin.contiguous()
        ctx.save_for_backward(cos, sin)
        q, k, v = (qkv.new_empty(rows, count, size) for count in heads)
        launcher.launch(
            _split_qkv,
            (ctx.head_groups * ceil_div(rows, tile_rows),),
            num_warps=4,
            qkv=qkv.contiguous(),
            cos=cos,
            sin=sin,
            q=q,
            k=k,
            v=v,
            **ctx.shared,
        )
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        q, k, v = (grad if grad.stride(2) == 1 else grad.contiguous() for grad in grads)
        grad_qkv = q.new_empty(len(q), (q.shape[1] + 2 * k.shape[1]) * q.shape[2])
        # Short programs keep the GPU full to the end. Long ones make fewer partial sums.
        span = max(ctx.shared["ROWS"], _ROWS_PER_SUM * ctx.needs_input_grad[1])
        with partial_sums([ctx.bias], ceil_div(len(q), span)) as (bias_sums,):
            launcher.launch(
                _join_qkv_grads,
                (ctx.head_groups * ceil_div(len(q), span),),
                num_warps=4,
                grad_q=q,
                grad_k=k,
                grad_v=v,
                cos=cos,
                sin=sin,
                grad_qkv=grad_qkv,
                bias_sums=bias_sums,
                q_strides=q.stride()[:2],
                k_strides=k.stride()[:2],
                v_strides=v.stride()[:2],
                SPAN=span,
                **ctx.shared,
            )
        return grad_qkv, *(None,) * 5


@triton.jit(do_not_specialize=["rows"])
def _split_qkv(
    qkv: Read,
    cos: Read,
    sin: Read,
    q: Written,
    k: Written,
    v: Written,
    rows: tl.int32,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row_group, part, head, heads, heads_before = _locate(Q_HEADS, KV_HEADS, HEADS)
    row = (row_group * ROWS + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)
    channel = tl.arange(0, BLOCK)[None, None, :]
    inside = (row < rows) & (head < heads) & (channel < SIZE)
    source = qkv + (row * (Q_HEADS + 2 * KV_HEADS) + heads_before + head) * SIZE
    x = tl.load(source + channel, inside, 0.0).to(tl.float32)
    if part < 2:
        x = _rotate(x, source, inside, cos, sin, row, rows, 1.0, PAIRS, INTERLEAVED)
    target = _pick(part, q, k, v)
    tl.store(target + (row * heads + head) * SIZE + channel, x, inside)


@triton.jit(do_not_specialize=["rows"])
def _join_qkv_grads(
    grad_q: Read,
    grad_k: Read,
    grad_v: Read,
    cos: Read,
    sin: Read,
    grad_qkv: Written,
    bias_sums: Written,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    rows: tl.int32,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = (Q_HEADS + 2 * KV_HEADS) * SIZE
    row_group, part, head, heads, heads_before = _locate(Q_HEADS, KV_HEADS, HEADS)
    channel = tl.arange(0, BLOCK)[None, None, :]
    column = (heads_before + head) * SIZE + channel
    real_column = (head < heads) & (channel < SIZE)
    row_stride = _pick(part, q_strides[0], k_strides[0], v_strides[0])
    head_stride = _pick(part, q_strides[1], k_strides[1], v_strides[1])
    first_row = _pick(part, grad_q, grad_k, grad_v) + head.to(tl.int64) * head_stride

    sums = tl.zeros((ROWS, HEADS, BLOCK), tl.float32)
    for start in range(0, SPAN, ROWS):
        row = (row_group * SPAN + start + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)
        inside = (row < rows) & real_column
        source = first_row + row * row_stride
        grad = tl.load(source + channel, inside, 0.0).to(tl.float32)
        if PAIRS > 0 and part < 2:
            grad = _rotate(grad, source, inside, cos, sin, row, rows, -1.0, PAIRS, INTERLEAVED)
        tl.store(grad_qkv + row * WIDTH + column, grad, inside)
        sums += grad
    if bias_sums is not None:
        total = tl.sum(sums, axis=0, keep_dims=True)
        tl.store(bias_sums + row_group * WIDTH + column, total, real_column)


@triton.jit
def _locate(Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """This program's group of rows, and its part: 0, 1 or 2 for q, k or v.

    Then its heads within the part, the part's number of heads, and that of the parts before it.
    """
    Q_GROUPS: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    KV_GROUPS: tl.constexpr = (KV_HEADS + HEADS - 1) // HEADS
    row_group = tl.program_id(0) // (Q_GROUPS + 2 * KV_GROUPS)
    group = tl.program_id(0) % (Q_GROUPS + 2 * KV_GROUPS)
    part = (group >= Q_GROUPS).to(tl.int32) + (group >= Q_GROUPS + KV_GROUPS).to(tl.int32)
    group -= _pick(part, 0, Q_GROUPS, Q_GROUPS + KV_GROUPS)
    head = group * HEADS + tl.arange(0, HEADS)[None, :, None]
    heads = _pick(part, Q_HEADS, KV_HEADS, KV_HEADS)
    return row_group, part, head, heads, _pick(part, 0, Q_HEADS, Q_HEADS + KV_HEADS)


@triton.jit
def _pick(part: tl.tensor, for_q: tl.tensor, for_k: tl.tensor, for_v: tl.tensor) -> tl.tensor:
    return tl.where(part == 0, for_q, tl.where(part == 1, for_k, for_v))


@triton.jit
def _rotate(
    x: tl.tensor,
    source: tl.tensor,
    inside: tl.tensor,
    cos: Read,
    sin: Read,
    row: tl.tensor,
    rows: tl.tensor,
    DIRECTION: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Rotate the heads `x`, loaded from `source`. Each channel's partner comes from the cache."""
    channel = tl.arange(0, x.shape[2])[None, None, :]
    if INTERLEAVED:
        pair, is_first, partner = channel // 2, channel % 2 == 0, channel ^ 1
    else:
        pair, is_first, partner = channel % PAIRS, channel < PAIRS, (channel + PAIRS) % (2 * PAIRS)
    turns = channel < 2 * PAIRS
    other = tl.load(source + partner, inside & turns, 0.0).to(tl.float32)
    cosine = tl.load(cos + row * PAIRS + pair, (row < rows) & turns, 1.0)
    sine = tl.load(sin + row * PAIRS + pair, (row < rows) & turns, 0.0)
    return x * cosine + other * (sine * tl.where(is_first, -DIRECTION, DIRECTION))
