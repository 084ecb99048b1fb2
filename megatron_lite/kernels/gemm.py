"""Matrix products for linear layers: torch's own, or on some CPUs oneDNN's, in the same precision.

torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is about twice
as fast there. But it compiles and keeps a kernel for each shape, and the number of tokens varies by
expert and by microbatch. So it gets a round number of the tokens, and MKL gets the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Smaller products gain less than the call costs.
MIN_MULTIPLICATIONS = 2**22
# The most of a bf16 gradient that a CPU holds in fp32 at a time.
WIDENED_ELEMENTS = 2**20


def matmul(
    x: Tensor, w: Tensor, bias: Tensor | None = None, out: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`alpha * x @ w + bias`, for `x` of [tokens, in] and `w` of [in, out]."""

    def product(x: Tensor, out: Tensor | None) -> Tensor:
        if bias is not None:
            return torch.addmm(bias, x, w, alpha=alpha, out=out)
        if alpha == 1:
            return torch.mm(x, w, out=out)
        out = x.new_empty(len(x), w.shape[1]) if out is None else out
        return out.addmm_(x, w, beta=0, alpha=alpha)

    if not (rows := _onednn_rows(len(x), w, x)):
        return product(x, out)
    out = x.new_empty(len(x), w.shape[1]) if out is None else out
    with through_onednn():
        product(x[:rows], out[:rows])
    if rows < len(x):
        product(x[rows:], out[rows:])
    return out


def accumulate_wgrad_(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> None:
    """`total += alpha * a @ b`, in place. Only the sum is rounded, to the precision of `total`."""
    if total.is_cuda and a.dtype.itemsize < total.dtype.itemsize:
        torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
        return
    if total.is_cpu and total.dtype == torch.bfloat16:  # most CPUs are much faster in fp32
        b, rows = b.float(), max(1, WIDENED_ELEMENTS // total.shape[1])
        for block, a_rows in zip(total.split(rows), a.split(rows), strict=True):
            wide = block.float()
            accumulate_wgrad_(wide, a_rows, b, alpha)
            block.copy_(wide)
        return
    a, b = a.to(total.dtype), b.to(total.dtype)
    if rows := _onednn_rows(len(b), total, b):
        with through_onednn():
            total.addmm_(a[:, :rows], b[:rows], alpha=alpha)
        if rows == len(b):
            return
        a, b = a[:, rows:], b[rows:]
    total.addmm_(a, b, alpha=alpha)


def _onednn_rows(tokens: int, weight: Tensor, x: Tensor) -> int:
    """How many of the tokens oneDNN gets: a multiple of 16, with eight sizes for each doubling."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return 0
    rows = tokens - tokens % max(16, 2 ** tokens.bit_length() // 16)
    return rows if rows * weight.numel() >= MIN_MULTIPLICATIONS and onednn_is_faster() else 0


@cache
def onednn_is_faster() -> bool:
    """Decided by the kind of CPU and never by timing, so that a run repeats bit for bit."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    may_narrow = cpu.get("amx_bf16") or cpu.get("avx10_2")
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_f") or may_narrow:
        return False
    x, identity = torch.full((64, 64), 1 + 2**-20, dtype=torch.float32), torch.eye(64).float()
    with through_onednn():
        return torch.equal(x @ identity, x)


@contextmanager
def through_onednn() -> Iterator[None]:
    """torch's one switch for oneDNN *allows* bf16 products. Without AMX, oneDNN stays in fp32."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before
