"""Vocabulary-parallel cross-entropy in two passes over the logits, with one program for each row.

The first pass finds the log-sum-exp with a running maximum. The second overwrites the logits with
their gradient. With one rank they are one launch, so that the second can find the row in the cache.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.fused import VocabShard
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Updated, Written, next_power_of_2

_MAX_BLOCK = 8192
_RUN = tl.constexpr(8)  # neighbouring logits that one thread loads together


def cross_entropy_(
    logits: Tensor,
    labels: Tensor,
    losses: Tensor,
    vocab: VocabShard,
    grad_scale: float | None,
    cap: float | None,
) -> None:
    """See `FusedOps.cross_entropy_`."""
    rows, width = logits.shape
    assert losses.is_contiguous()
    block = min(_MAX_BLOCK, max(512, next_power_of_2(width)))
    shared = {
        "logits": logits,
        "labels": labels.contiguous(),
        "row_stride": logits.stride(0),
        "first_id": vocab.first_id,
        "real_width": vocab.real_size,
        "CAP": cap,
        "STRIDE": logits.stride(1),  # 1 on a GPU
        "WIDTH": width,
        "BLOCK": block,
    }
    all_statistics = None
    if vocab.all_gather:
        statistics = logits.new_empty(1, 2, rows, dtype=torch.float32)
        launcher.launch(_row_statistics, (rows,), block // 512, statistics=statistics, **shared)
        all_statistics = vocab.all_gather(statistics)
    launcher.launch(
        _cross_entropy,
        (rows,),
        num_warps=block // 512,
        statistics=all_statistics,
        losses=losses,
        GRAD_SCALE=grad_scale,
        RANKS=1 if all_statistics is None else len(all_statistics),
        **shared,
    )


@triton.jit(do_not_specialize=["first_id", "real_width"], do_not_specialize_on_alignment=["labels"])
def _row_statistics(
    logits: Read,
    labels: Read,
    statistics: Written,
    row_stride: int,
    first_id: tl.int32,
    real_width: tl.int32,
    CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`statistics` is [2, rows]: this rank's log-sum-exp, and the target's logit or else zero."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * row_stride
    target_column = tl.load(labels + row) - first_id
    log_sum, target = _first_pass(logits, target_column, real_width, CAP, STRIDE, WIDTH, BLOCK)
    tl.store(statistics + row, log_sum)
    tl.store(statistics + tl.num_programs(0) + row, target)


@triton.jit(
    do_not_specialize=["first_id", "real_width"],
    do_not_specialize_on_alignment=["labels", "losses"],
)
def _cross_entropy(
    logits: Updated,
    labels: Read,
    statistics: Read,
    losses: Written,
    row_stride: int,
    first_id: tl.int32,
    real_width: tl.int32,
    GRAD_SCALE: tl.constexpr,
    RANKS: tl.constexpr,
    CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Makes the first pass unless `statistics` is given, and the second if `GRAD_SCALE` is."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    logits += row.to(tl.int64) * row_stride
    target_column = tl.load(labels + row) - first_id
    if statistics is None:
        log_sum, target = _first_pass(logits, target_column, real_width, CAP, STRIDE, WIDTH, BLOCK)
        tl.debug_barrier()  # every thread has the target's logit before one overwrites it
    else:
        largest = tl.load(statistics + row)
        for rank in tl.static_range(1, RANKS):
            largest = tl.maximum(largest, tl.load(statistics + 2 * rank * rows + row))
        total, target = 0.0, 0.0
        for rank in tl.static_range(RANKS):
            total += tl.exp(tl.load(statistics + 2 * rank * rows + row) - largest)
            target += tl.load(statistics + (2 * rank + 1) * rows + row)
        log_sum = largest + tl.log(total)
    loss = log_sum - target
    tl.store(losses + row, loss)

    if GRAD_SCALE is not None:
        at_target = _expm1(-loss)  # its probability minus one
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            x = _softcap(tl.load(logits + column * STRIDE, column < WIDTH).to(tl.float32), CAP)
            grad = tl.where(column == target_column.to(tl.int32), at_target, tl.exp(x - log_sum))
            if CAP is not None:
                grad *= 1 - x * x * (1 / (CAP * CAP))
            grad = tl.where(column < real_width, grad * GRAD_SCALE, 0.0)
            tl.store(logits + column * STRIDE, grad, column < WIDTH)


@triton.jit
def _first_pass(
    logits: Read,
    target_column: tl.tensor,
    real_width: tl.tensor,
    CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    is_here = (target_column >= 0) & (target_column < real_width)
    target = _softcap(tl.load(logits + target_column * STRIDE, is_here, 0.0).to(tl.float32), CAP)
    # A maximum and a sum for each run, so that threads exchange nothing until the loop ends. The
    # maximum starts finite: a run, or a whole rank, may see nothing but padding.
    largest = tl.full((BLOCK // _RUN,), -1e30, tl.float32)
    sums = tl.zeros((BLOCK // _RUN,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK // _RUN)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
        # Masking the load by the real width, which is seldom a round number, would unvectorize it.
        x = tl.load(logits + column * STRIDE, column < WIDTH).to(tl.float32)
        x = tl.where(column < real_width, _softcap(x, CAP), float("-inf"))
        raised = tl.maximum(largest, tl.max(x, axis=1))
        sums = sums * tl.exp(largest - raised) + tl.sum(tl.exp(x - raised[:, None]), axis=1)
        largest = raised
    row_largest = tl.max(largest)
    return row_largest + tl.log(tl.sum(sums * tl.exp(largest - row_largest))), target


@triton.jit
def _softcap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`, or `x` with no cap. Through `expm1`, small logits stay exact."""
    if CAP is not None:
        below_one = _expm1(tl.abs(x) * (-2 / CAP))
        x = tl.where(x < 0, CAP, -CAP) * below_one / (2 + below_one)
    return x


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """`exp(x) - 1` for x <= 0. Near zero, where that would cancel, it is the Taylor series."""
    near = tl.maximum(x, -0.25)
    series = 1.0
    for n in tl.static_range(7, 1, -1):
        series = 1 + series * near / n
    return tl.where(x > -0.25, near * series, tl.exp(x) - 1)
