"""Both ways to run the experts' products, and the permutation around them, against autograd."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megatron_lite.kernels.cpu import CpuOps
from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.gradients import attach_main_grad, main_grad
from megatron_lite.kernels.grouped_linear import LocalGroupedLinear
from megatron_lite.kernels.grouped_mm import GroupedMMLinear
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.permutation import Permutation
from tests.support import SPARSE


def parameters(count, *shape, frozen=()):
    """As the parameter store lays them out: evenly, with gaps, and the frozen ones apart."""
    size = torch.Size(shape).numel()
    values = {trains: iter(torch.randn(count, size + 16)) for trains in (False, True)}
    grads, made = iter(torch.ones(count, size + 16)), []
    for trains in (number not in frozen for number in range(count)):
        made.append(nn.Parameter(next(values[trains])[:size].view(shape), trains))
        if trains:
            attach_main_grad(made[-1], next(grads)[:size].view(shape))
    return made


@pytest.mark.parametrize("sizes", [[3, 0, 5, 1], [0, 0, 0, 4], [0, 0, 0, 0], [7]], ids=str)
@pytest.mark.parametrize("frozen", [(), (0,), (2,), range(4)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_outputs_and_accumulated_gradients(sizes, frozen, bias, grouped):
    torch.manual_seed(0)
    weights = parameters(len(sizes), 12, 8, frozen=frozen)
    biases = parameters(len(sizes) * bias, 12, frozen=frozen)
    x, grad = torch.randn(sum(sizes), 8, requires_grad=True), torch.randn(sum(sizes), 12)
    tokens = TokensPerExpert(torch.tensor(sizes))
    linear = partial(GroupedMMLinear, ops=FusedOps(SPARSE)) if grouped else LocalGroupedLinear
    out = linear(weights, biases)(x, tokens)
    out.backward(grad)

    pairs = zip(x.split(sizes), weights, biases or [0] * len(sizes), strict=True)
    expected = torch.cat([rows @ weight.T + offset for rows, weight, offset in pairs])
    trained = [p for p in (*weights, *biases) if p.requires_grad]
    grad_x, *grads = torch.autograd.grad(expected, [x, *trained], grad)
    torch.testing.assert_close((out, x.grad), (expected, grad_x))
    torch.testing.assert_close([main_grad(p) - 1 for p in trained], grads)
    if grouped:
        assert "sizes" not in vars(tokens), "the counts were read from the device"


@pytest.mark.parametrize("ops", [FusedOps, CpuOps])
@given(st.integers(0, 9), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_permute_and_unpermute_match_autograd(ops, tokens, k, drops, seed):
    torch.manual_seed(seed)
    ops, experts = ops(SPARSE), torch.randint(4, (tokens, k))
    kept = torch.rand(tokens, k) < 0.6 if drops else torch.ones(tokens, k, dtype=torch.bool)
    kept[:1, 0] = True  # a capacity is never 0
    order = Permutation.sorting(experts, kept if drops else None, int(kept.sum()))
    sorted_experts = experts.flatten()[order.slots_N]
    assert sorted_experts.tolist() == sorted(experts[kept].tolist())

    x, raw = (torch.randn(tokens, n, dtype=torch.float64, requires_grad=True) for n in (5, k))
    out = order.unpermute(order.permute(x, ops).sin() * sorted_experts[:, None], raw * kept, ops)
    expected = x.sin() * (raw * kept * experts).sum(dim=1, keepdim=True)
    grad = torch.randn_like(x)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, raw), grad) for y in (out, expected)))
