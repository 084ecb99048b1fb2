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
import torch.nn.functional as F
from torch import Tensor

# Smaller products gain less than the call costs.
MIN_MULTIPLICATIONS = 2**22
FEW_TOKENS = 32  # the most that count as decoding
BLOCK_ROWS = 64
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


def is_decoding(x: Tensor) -> bool:
    """Whether `x` is a CPU decoding batch, whose time goes to call overhead and reading weights.

    Decoding's kernels round differently. Training and its evaluation never run in inference mode,
    so their losses do not depend on these.
    """
    return torch.is_inference_mode_enabled() and x.is_cpu and 0 < x.shape[0] <= FEW_TOKENS


def inference_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with no gradient.

    On AMD's CPUs MKL multiplies a few tokens on one thread. It uses all for the transposed
    product, and so does oneDNN. One token is faster still as a batch of products with blocks of the
    weight's rows.
    """
    if not (is_decoding(x) and x.dtype == torch.float32 and _is_amd()):
        return matmul(x, weight.T, bias)
    (tokens, inputs), (blocks, rest) = x.shape, divmod(weight.shape[0], BLOCK_ROWS)
    if tokens == 1 and not rest:
        out = torch.bmm(weight.reshape(blocks, -1, inputs), x.T.expand(blocks, -1, -1)).view(1, -1)
        return out if bias is None else out.add_(bias)
    if onednn_is_faster():
        with through_onednn():
            return F.linear(x, weight, bias)
    out = torch.mm(weight, x.T).T.contiguous()
    return out if bias is None else out.add_(bias)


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
    """Whether to use oneDNN. The CPU's kind decides, not timing, so a run repeats bit for bit."""
    cpu = _capabilities()
    may_narrow = cpu.get("amx_bf16") or cpu.get("avx10_2")
    if not _is_amd() or not cpu.get("avx512_f") or may_narrow:
        return False
    x, identity = torch.full((64, 64), 1 + 2**-20, dtype=torch.float32), torch.eye(64).float()
    with through_onednn():
        return torch.equal(x @ identity, x)


@cache
def _is_amd() -> bool:
    return "AMD" in _capabilities().get("cpu_name", "")


def _capabilities() -> dict[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


@contextmanager
def through_onednn() -> Iterator[None]:
    """Send fp32 products to oneDNN during a block.

    torch's only switch for that also allows bf16 products, but without AMX oneDNN stays in fp32.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before
