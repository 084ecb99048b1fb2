"""Products large enough for oneDNN, where this CPU uses it, keep fp32's precision."""

import pytest
import torch

from megatron_lite.kernels.gemm import accumulate_wgrad_, matmul


def assert_fp32_close(found, exact):
    assert (found - exact).abs().max() < 2e-6 * exact.abs().max()  # bf16 inside would give 3e-3


@pytest.mark.parametrize("tokens", [1, 48, 131, 300])
def test_every_token_is_multiplied_once(tokens):
    torch.manual_seed(tokens)
    before = torch.backends.mkldnn.matmul.fp32_precision
    x, weight, bias, grad = map(torch.randn, [(tokens, 256), (384, 256), (384,), (tokens, 384)])
    exact = x.double() @ weight.double().T
    assert_fp32_close(matmul(x, weight.T, bias), exact + bias)
    by_columns = torch.full((384, tokens), torch.nan).T
    matmul(x, weight.T, out=by_columns, alpha=0.5)
    assert_fp32_close(by_columns, exact / 2)

    total = weight.clone()
    accumulate_wgrad_(total, grad.T, x, alpha=0.5)
    assert_fp32_close(total, weight + grad.double().T @ x.double() / 2)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
