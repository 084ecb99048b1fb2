"""bf16 gradients and moments: what is added to them, and the updates that read them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels import gemm, narrow_state
from megatron_lite.kernels.adam import FlatBuffers, TorchAdam
from megatron_lite.kernels.gradients import accumulate_embedding_grad_
from megatron_lite.kernels.narrow_state import round_to_bf16_, update_in_fp32

BF16, FP32 = torch.bfloat16, torch.float32


def draw(*shape, dtype=BF16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def buffers_of(size, dtypes=(BF16, BF16, BF16), spans=None):
    grads, *moments = (torch.zeros(size, dtype=dtype) for dtype in dtypes)
    return FlatBuffers(draw(size, dtype=FP32), grads, moments, None, spans or [slice(0, size)])


class LargestFp32(TorchDispatchMode):
    """The most elements of any fp32 tensor that an operator allocates."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        is_new = not (operator.is_view or operator._schema.is_mutable)
        if is_new and isinstance(out, torch.Tensor) and out.dtype == FP32:
            self.elements = max(self.elements, out.numel())
        return out


def test_rounding_is_unbiased_and_leaves_bf16_values_alone():
    values = torch.tensor([1.001, -1.001, 3e-30, -77.7, 0.0, 2.5, torch.inf])
    noise = torch.arange(2**16, dtype=torch.int32)
    rounded = round_to_bf16_(values[:, None].repeat(1, 2**16), noise)
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert torch.equal(rounded.double().mean(dim=1), values.double())
    assert [len(row.unique()) for row in rounded] == [2, 2, 2, 2, 1, 1, 1]


def test_the_second_moment_follows_a_gradient_that_shrinks():
    """Rounded to nearest it would stay where it is, 4.4 times too large by the end."""
    narrow, wide = buffers_of(64), buffers_of(64, (FP32,) * 3)
    for each in (narrow, wide):
        update = update_in_fp32(TorchAdam, OptimizerConfig(adam_beta2=0.999), [each])
        each.moments[1].copy_(draw(64).square())
        each.grads.copy_(draw(64) / 16)
        for step in range(1, 1501):
            update(step=step, lr=1e-3, weight_decay=0.0, grad_factor=1.0)
    assert (wide.moments[1] < 0.23 * draw(64).square().float()).all()
    errors = narrow.moments[1] / wide.moments[1] - 1
    assert errors.mean().abs() < 0.005 and errors.abs().max() < 0.05  # noise, and no bias
    torch.testing.assert_close(narrow.main_params, wide.main_params, rtol=0, atol=2e-3)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    edges=st.lists(st.integers(0, 200), min_size=2, max_size=8, unique=True).map(sorted),
    chunk=st.integers(7, 250),
    dtypes=st.tuples(*[st.sampled_from([BF16, FP32])] * 3),
)
def test_any_spans_and_chunks_give_torchs_adamw(edges, chunk, dtypes):
    spans = [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=False)]
    each, inside = buffers_of(200, dtypes, spans), torch.zeros(200, dtype=torch.bool)
    for span in spans:
        inside[span] = True
    before, other = each.main_params.clone(), each.main_params[inside].double()
    oracle = torch.optim.AdamW([other], lr=0.1, betas=(0.9, 0.999), eps=0.1, weight_decay=0.2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(narrow_state.UPDATE_CHUNK, "cpu", chunk)
        update = update_in_fp32(TorchAdam, OptimizerConfig(adam_eps=0.1), [each])

    for step in (1, 2, 3):
        each.grads.copy_(draw(200, seed=step))
        other.grad = each.grads[inside].double() * 0.3
        update(step=step, lr=0.1, weight_decay=0.2, grad_factor=0.3)
        oracle.step()
        torch.testing.assert_close(each.main_params[inside], other.float())
        for ours, name in zip(each.moments, ("exp_avg", "exp_avg_sq"), strict=True):
            theirs, rtol = oracle.state[other][name], 2**-7 if ours.dtype == BF16 else 1e-5
            torch.testing.assert_close(ours[inside].double(), theirs, rtol=rtol, atol=1e-8)
            theirs.copy_(ours[inside])  # so that the next update starts from what was stored
    assert torch.equal(each.main_params[~inside], before[~inside])
    assert not any(moment[~inside].any() for moment in each.moments)


def test_a_moment_is_rounded_the_same_wherever_it_lies():
    whole, shard = buffers_of(512), buffers_of(128)
    for each, start in ((whole, 0), (shard, 320)):
        update = update_in_fp32(TorchAdam, OptimizerConfig(), [each])
        for step in range(1, 20):
            each.grads.copy_(draw(512, seed=step)[start : start + len(each.grads)])
            update(step=step, lr=0.1, weight_decay=0.0, grad_factor=1.0)
    assert all(map(torch.equal, [moment[320:448] for moment in whole.moments], shard.moments))


def test_a_frequent_tokens_gradient_is_summed_in_fp32():
    rows = torch.tensor([5, 2, 5, 7] * 600)
    total, values = draw(9, 4), draw(len(rows), 4).abs()
    expected = total.double().index_add(0, rows, values.double())
    accumulate_embedding_grad_(total, rows, values)
    assert torch.equal(total, expected.bfloat16())


def test_a_product_is_added_with_one_rounding(monkeypatch):
    monkeypatch.setattr(gemm, "WIDENED_ELEMENTS", 100)
    total, a, b = draw(31, 16), draw(500, 31, seed=1), draw(500, 16, seed=2)
    expected = total.double() + 0.3 * a.T.double() @ b.double()
    gemm.accumulate_wgrad_(total, a.T, b, alpha=0.3)
    torch.testing.assert_close(total.double(), expected, rtol=2**-8, atol=1e-5)


def test_nothing_makes_an_fp32_copy_of_a_whole_buffer():
    each, ids = buffers_of(2**22), torch.arange(8)
    matrix, x = each.grads.view(2**12, 2**10), draw(8, 2**10)
    update, grad = update_in_fp32(TorchAdam, OptimizerConfig(), [each]), draw(2**12, 8)
    with LargestFp32() as largest:
        gemm.accumulate_wgrad_(matrix, grad, x)
        accumulate_embedding_grad_(matrix, ids, x)
        update(step=1, lr=0.1, weight_decay=0.0, grad_factor=0.5)
    assert 0 < largest.elements <= 2**20
