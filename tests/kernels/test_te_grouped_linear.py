"""The experts on the double of Transformer Engine's grouped linear layer, against plain layers."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.config import Fp8Config, KernelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.gradients import attach_main_grad, main_grad
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.kernels.te_grouped_linear import run_padded
from tests.kernels import doubles
from tests.support import SPARSE, TINY_JOB, tiny_config, words

INPUTS, OUTPUTS = 32, 64


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.sampled_from([16, 32]))
def test_each_experts_rows_are_followed_by_zeros_up_to_a_multiple(sizes, multiple):
    x = torch.arange(1.0, sum(sizes) + 1)[:, None].requires_grad_()

    def experts(padded, tokens):
        assert tokens.counts.tolist() == tokens.sizes and len(padded)
        for rows, own in zip(padded.split(tokens.sizes), x.split(sizes), strict=True):
            assert len(rows) % multiple == 0 and len(rows) - len(own) < multiple + (not len(x))
            assert torch.equal(rows[: len(own)], own) and not rows[len(own) :].any()
        return padded.square() + 1

    out = run_padded(experts, x, TokensPerExpert(torch.tensor(sizes)), multiple)
    assert torch.equal(out, x.square() + 1)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * x)


def prepare(parameters, values, trains):
    for parameter, value, is_trained in zip(parameters, values, trains, strict=False):
        parameter.data.copy_(value)
        if parameter.requires_grad_(is_trained).requires_grad:
            attach_main_grad(parameter, torch.zeros_like(value))


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize(
    ("recipe", "bias"), [(None, False), ("tensorwise", True), ("mxfp8", False)]
)
def test_each_expert_computes_what_a_linear_layer_of_its_own_does(
    monkeypatch, recipe, bias, frozen
):
    """Over a step's microbatches, in the first of which the rank has no rows at all."""
    doubles.install(monkeypatch, doubles.TRANSFORMER_ENGINE)
    torch.manual_seed(0)
    settings = KernelConfig(fp8=recipe and Fp8Config(recipe=recipe))
    kernels = choose_kernels(
        replace(tiny_config(SPARSE), kernels=settings), torch.device("cpu"), None
    )
    grouped = kernels.grouped_linear(3, INPUTS, OUTPUTS, bias)
    singles = [kernels.linear(INPUTS, OUTPUTS, bias) for _ in range(3)]
    pairs = [(grouped.weights, [single.weight for single in singles], (3, OUTPUTS, INPUTS))]
    pairs += [(grouped.biases, [single.bias for single in singles], (3, OUTPUTS))] * bias
    for ours, theirs, shape in pairs:
        values = torch.randn(shape)
        for parameters in (ours, theirs):
            prepare(parameters, values, [number not in frozen for number in range(3)])

    def alone(single, rows):
        padded = torch.cat([rows, rows.new_zeros(32 - len(rows), INPUTS)])
        return with_bias(single(padded))[: len(rows)]

    for number, sizes in enumerate([[0, 0, 0], [5, 0, 17], [16, 1, 0]]):
        x, grad = torch.randn(sum(sizes), INPUTS).requires_grad_(), torch.randn(sum(sizes), OUTPUTS)
        twin = x.detach().requires_grad_()
        with kernels.forward_region(is_first_microbatch=number == 0):
            out = kernels.run_experts(grouped, x, TokensPerExpert(torch.tensor(sizes)), True)
            expected = torch.cat(list(map(alone, singles, twin.split(sizes))))
        torch.autograd.backward([out, expected], [grad, grad])
        torch.testing.assert_close((out, x.grad), (expected, twin.grad))

    assert any(what.startswith("experts") for what in doubles.state.seen) == bool(
        recipe or not frozen
    )
    for ours, theirs, _ in pairs:
        assert [p.requires_grad for p in ours] == [p.requires_grad for p in theirs]
        assert all(parameter.grad is None for parameter in ours)
        grads = ([main_grad(p) for p in side if p.requires_grad] for side in (ours, theirs))
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("flags", ["--expert-tensor-parallel-size 2", "--fp8-recipe mxfp8"])
def test_an_experts_width_that_fp8_cannot_take_is_refused_before_any_rank_starts(flags):
    job = f"{TINY_JOB} --num-experts 4 --moe-ffn-hidden-size 48 --disable-bias-linear --bf16"
    with pytest.raises(ConfigError, match="--moe-ffn-hidden-size to be a multiple of 32"):
        parse(words(job, "--fp8-format hybrid", flags), world_size=2)
