"""The CPU's in-place operations against their definitions in `FusedOps`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels.cpu import CpuOps
from megatron_lite.kernels.fused import FusedOps, VocabShard
from megatron_lite.kernels.interface import LinearOutput
from tests.support import LLAMA


def assert_same_outputs_and_gradient(model, width, operation):
    results = []
    for ops in (CpuOps(model), FusedOps(model)):
        random = torch.Generator().manual_seed(0)
        x = torch.randn(7, width, dtype=torch.float64, generator=random, requires_grad=True)
        outputs = operation(ops, LinearOutput(x))
        grads = [torch.randn(out.shape, dtype=x.dtype, generator=random) for out in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, x, grads)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-14)


def test_swiglu():
    assert_same_outputs_and_gradient(LLAMA, 10, lambda ops, x: [ops.activation(x)])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [2, 4])
def test_the_split_of_qkv_with_rope(interleaved, pairs):
    angles = torch.arange(7.0 * pairs, dtype=torch.float64).view(7, 1, pairs)
    assert_same_outputs_and_gradient(
        replace(LLAMA, rotary_interleaved=interleaved),
        8 * LLAMA.kv_channels,
        lambda ops, x: ops.split_qkv(x, (4, 2, 2), (angles.cos(), angles.sin())),
    )


@pytest.mark.parametrize(
    ("offset", "peak", "takes_the_short_way"),
    [(0, 0, True), (-20, 0, True), (0, 45, True), (0, 95, False), (-100, 0, False), (60, 0, False)],
)
def test_the_loss_is_exact_in_fp32_wherever_the_logits_lie(offset, peak, takes_the_short_way):
    """All logits are near `offset`, but for one column that is `peak` above the others."""
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 8, generator=random) / 2 for rows in (6, 40))
    x[:, 0], weight[:, 0] = 1, offset
    weight[3, 0] += peak
    weight[37:] = 1e4  # padding
    labels, losses = torch.tensor([0, 3, 3, 36, 9, 9]), torch.empty(6)
    grad, factors = CpuOps(LLAMA).linear_cross_entropy(
        x, weight, torch.empty(240), labels, losses, VocabShard(0, 37), 2.0
    )
    assert (factors is not None) == takes_the_short_way

    logits = (x.double() @ weight.double().T).requires_grad_()
    expected = F.cross_entropy(logits[:, :37], labels, reduction="none")
    (2 * expected.sum()).backward()
    grad = grad if factors is None else grad * factors[:, None]
    torch.testing.assert_close(losses.double(), expected.detach(), rtol=1e-6, atol=2e-5)
    torch.testing.assert_close(grad.double(), logits.grad, rtol=0, atol=4e-5)
