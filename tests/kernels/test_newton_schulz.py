"""The iteration against its effect on each singular value, computed in fp64."""

import pytest
import torch

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.newton_schulz import newton_schulz
from megatron_lite.spec.muon import COEFFICIENTS, coefficients
from tests.optim.plain_muon import QUINTIC, plain_newton_schulz

SHAPES = [(64, 64), (48, 64), (64, 256), (256, 64), (1, 32)]


def matrices(rows, columns):
    """One of full rank; one whose spectrum falls as a gradient's does; one of rank 1; zeros."""
    generator = torch.Generator().manual_seed(0)
    full = torch.randn(rows, columns, generator=generator, dtype=torch.float64)
    u, values, v = torch.linalg.svd(full, full_matrices=False)
    falling = u * torch.logspace(0, -5, len(values)) @ v
    return torch.stack([1e4 * full, 1e-3 * falling, u[:, :1] @ v[:1], 0 * full]).float()


def steps_of(kind, count):
    return coefficients(OptimizerConfig(muon_coefficient_type=kind, muon_num_ns_steps=count))


def errors(x, steps, result):
    expected = torch.stack([plain_newton_schulz(matrix.double(), steps) for matrix in x])
    assert not result[-1].any()
    return ((result.cpu() - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2)))[:-1]


@pytest.mark.parametrize("kind", COEFFICIENTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_cpu_iterates_in_fp32_whatever_the_precision(kind, shape):
    x, steps = matrices(*shape), steps_of(kind, 5)
    low, high = (newton_schulz(x.clone(), steps, precision) for precision in ("low", "high"))
    assert low.dtype == torch.float32 and torch.equal(low, high)
    full, falling, rank_1 = errors(x, steps, low)
    # The polynomials are steepest at a singular value of 1, which a single row has too.
    assert rank_1 < 1e-2 and max(full, falling) < (1e-2 if shape[0] == 1 else 5e-4)


@pytest.mark.parametrize("kind", COEFFICIENTS)
def test_each_tables_own_steps_bring_singular_values_near_1(kind):
    steps = steps_of(kind, 5 if kind == "simple" else len(COEFFICIENTS[kind]))
    values = torch.linalg.svdvals(newton_schulz(matrices(64, 256)[:1], steps, "medium"))
    assert values.min() > 0.65 and values.max() < 1.25


def test_past_its_table_quintic_starts_again_and_polar_express_repeats_its_last():
    assert steps_of("quintic", 7) == QUINTIC + QUINTIC[:2]
    assert steps_of("polar_express", 10)[7:] == [(1.875, -1.25, 0.375)] * 3


@pytest.mark.parametrize(("precision", "dtype"), [("low", "bfloat16"), ("high", "float32")])
def test_the_precision_chooses_the_type_on_a_device(precision, dtype):
    before = torch.backends.cuda.matmul.fp32_precision
    result = newton_schulz(torch.empty(3, 64, 16, device="meta"), QUINTIC, precision)
    assert (result.shape, result.dtype) == ((3, 64, 16), getattr(torch, dtype))
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "limit"), [("medium", 0.1), ("high", 0.02)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_gpu_stays_close_on_a_matrix_of_full_rank(shape, precision, limit):
    x = matrices(*shape)
    result = newton_schulz(x.cuda(), QUINTIC, precision)
    assert result.isfinite().all() and errors(x, QUINTIC, result)[0] < limit
