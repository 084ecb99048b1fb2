"""Products large enough for oneDNN, where this CPU uses it, keep fp32's precision."""

import pytest
import torch

from megatron_lite.kernels import gemm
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


@pytest.mark.parametrize(("tokens", "outputs"), [(1, 384), (1, 100), (5, 384), (40, 384)])
def test_decoding_keeps_the_precision_too(monkeypatch, tokens, outputs):
    gemm.onednn_is_faster()  # is cached, for the real CPU
    monkeypatch.setattr(gemm, "_is_amd", lambda: True)
    torch.manual_seed(tokens)
    x, weight, bias = map(torch.randn, [(tokens, 256), (outputs, 256), (outputs,)])
    with torch.inference_mode():
        found = gemm.inference_linear(x, weight, bias)
    assert_fp32_close(found, x.double() @ weight.double().T + bias)


def test_evaluation_and_recomputation_do_not_take_decodings_kernels():
    x = torch.zeros(1, 8)
    with torch.no_grad():
        assert not gemm.is_decoding(x)
    with torch.inference_mode():
        assert gemm.is_decoding(x)
