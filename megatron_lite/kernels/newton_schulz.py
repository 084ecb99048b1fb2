"""Newton-Schulz iteration on a batch of matrices, which drives their singular values towards 1."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from megatron_lite.kernels.gemm import onednn_is_faster, through_onednn
from megatron_lite.spec.muon import Coefficients

MIN_NORM = 1e-7
# Steps between two fresh Gram matrices. Each step multiplies the Gram matrix's rounding errors by
# about 16, which is too much for bf16 and TF32 at once, and for fp32 after three.
GRAM_STEPS = 3


def newton_schulz(x: Tensor, steps: Sequence[Coefficients], precision: str) -> Tensor:
    """Orthogonalise each matrix of `x`, which is [batch, rows, columns] and is overwritten.

    On a GPU, fp32 matrices iterate in TF32 if `precision` is "high", and otherwise in bf16. A CPU
    keeps their type, since most are slow in bf16.
    """
    # Row by row: a CPU adds up a long fp32 vector in order, and would round its later terms away.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=2), dim=1)
    x = x.div_(norms.clamp_min_(MIN_NORM)[:, None, None])
    if is_tall := x.shape[1] > x.shape[2]:
        x = x.mT

    is_narrow = not x.is_cpu and x.dtype == torch.float32
    products: AbstractContextManager[None] = nullcontext()
    if is_narrow and precision == "high":
        products = _through_tf32()
    elif is_narrow:
        x = x.bfloat16()
    elif x.dtype == torch.float32 and onednn_is_faster():
        products = through_onednn()

    with products:
        if is_narrow or x.shape[2] < 2 * x.shape[1]:
            for a, b, c in steps:
                x = torch.baddbmm(x, _polynomial(x @ x.mT, b, c), x, beta=a)
        else:
            for first in range(0, len(steps), GRAM_STEPS):
                factor = _left_factor(x @ x.mT, steps[first : first + GRAM_STEPS])
                x = (x.mT @ factor.mT).mT if is_tall else factor @ x  # in the caller's layout
    return x.mT if is_tall else x


def _polynomial(gram: Tensor, b: float, c: float) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)


def _left_factor(gram: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """The matrix by which these steps together multiply X, from its Gram matrix XX^T alone.

    A step multiplies X by a polynomial P of that matrix, which turns it into P XX^T P. For a wide
    X, these small square products cost less than products with X itself.
    """
    factor = None
    for done, (a, b, c) in enumerate(steps, start=1):
        step = _polynomial(gram, b, c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        factor = step if factor is None else step @ factor
        if done < len(steps):
            gram = step @ gram @ step
    assert factor is not None
    return factor


@contextmanager
def _through_tf32() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before
