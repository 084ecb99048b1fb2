"""The gradients of biases and gains, summed over tokens in two stages with no atomics.

Each program of a backward kernel sums its own tokens into one row of a small fp32 buffer. The
kernel here adds those rows to `main_grad` in a fixed order, so the result repeats bit for bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Updated, ceil_div

_ROWS, _COLUMNS = 128, 32


@contextmanager
def partial_sums(parameters: Sequence[Tensor | None], rows: int) -> Iterator[list[Tensor | None]]:
    """Give a [rows, width] buffer for each of up to three vectors of one width, to be filled.

    On exit the buffers are added to the gradients. A missing or frozen parameter gets None.
    """
    grads = [main_grad(p) if p is not None and p.requires_grad else None for p in parameters]
    totals = [grad for grad in grads if grad is not None]
    if not totals:
        yield [None] * len(grads)
        return
    width = len(totals[0])
    partials = totals[0].new_empty(len(totals), rows, width, dtype=torch.float32)
    buffers = iter(partials.unbind())
    yield [None if grad is None else next(buffers) for grad in grads]
    first, second, third = (*totals, None, None)[:3]
    launcher.launch(
        _add_partial_sums,
        (ceil_div(width, _COLUMNS), len(totals)),
        num_warps=8,
        partials=partials,
        first=first,
        second=second,
        third=third,
        rows=rows,
        WIDTH=width,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )


@triton.jit(do_not_specialize=["rows"])
def _add_partial_sums(
    partials: Read,
    first: Updated,
    second: Updated,
    third: Updated,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    which = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        sums += tl.load(partials + (which * rows + row) * WIDTH + column, inside, other=0.0)
    total = tl.sum(sums, axis=0)
    _add_to(first, column, total, (column < WIDTH) & (which == 0))
    _add_to(second, column, total, (column < WIDTH) & (which == 1))
    _add_to(third, column, total, (column < WIDTH) & (which == 2))


@triton.jit
def _add_to(target: Updated, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target is not None:
        tl.store(target + index, tl.load(target + index, mask) + values, mask)
