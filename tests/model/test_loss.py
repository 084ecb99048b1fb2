"""The fused output layer and cross-entropy, against `F.cross_entropy` over whole logits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.arguments.environment import read_launch
from megatron_lite.clock import Recorder
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import KernelConfig
from megatron_lite.kernels import cpu
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.model.loss import fused_linear_cross_entropy
from megatron_lite.parallel.context import ParallelContext, init_distributed
from megatron_lite.parallel.launch import choose_device
from megatron_lite.spec import loss_chunks
from tests.oracle import build
from tests.support import LLAMA, tiny_config

SCALE = 0.37


def assert_matches_plain_torch(
    config, parallel, targets=21, weighted=False, input_trains=True, spread=1.0, tolerance=1e-12
):
    model, _ = build(config, parallel)
    output, random = model.output_layer, torch.Generator().manual_seed(0)
    vocabulary, device = config.model.vocab_size, parallel.device
    whole = torch.randn(vocabulary, 32, generator=random).to(device, model.dtype)
    x = (spread * torch.randn(targets, 32, generator=random)).to(device, model.dtype)
    labels = torch.randint(vocabulary, [targets], generator=random).to(device)
    weights = torch.randn(targets, generator=random).to(device, torch.float64) if weighted else None
    own = slice(output.first_id, output.first_id + output.real_rows)
    output.weight.data[: output.real_rows] = whole[own]

    losses, grad = fused_linear_cross_entropy(
        x.requires_grad_(input_trains), labels, output, model.kernels, SCALE, weights
    )
    x, whole = (tensor.detach().double().requires_grad_() for tensor in (x, whole))
    logits, cap = x @ whole.T / config.model.logits_divisor, config.model.final_logit_softcapping
    logits = cap * (logits / cap).tanh() if cap else logits
    expected = F.cross_entropy(logits, labels, reduction="none")
    (SCALE * (expected * weights if weighted else expected).sum()).backward()

    def assert_close(ours, plain):
        assert ours.shape == plain.shape
        assert (ours - plain).norm() <= tolerance * plain.norm()

    assert_close(losses, expected)
    assert (grad is not None) == input_trains
    if input_trains:
        assert_close(parallel.tp.all_reduce_(grad), x.grad)
    if output.weight.requires_grad:
        assert_close(main_grad(output.weight)[: output.real_rows], whole.grad[own])
        assert not main_grad(output.weight)[output.real_rows :].any()


def config_of(dtype="float64", freeze=(), cap=None, **layout):
    capped = {"final_logit_softcapping": cap, "logits_divisor": 1.7} if cap else {}
    config = tiny_config(replace(LLAMA, num_layers=1, **capped), vocabulary=150, **layout)
    training = replace(config.training, freeze=freeze)
    return replace(config, kernels=KernelConfig(dtype, "local"), training=training)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("targets", [0, 1, 8, 21])
def test_any_number_of_chunks_with_or_without_token_weights(targets, weighted, monkeypatch):
    monkeypatch.setattr(loss_chunks, "CPU_ROWS", 8)
    assert_matches_plain_torch(config_of(), ParallelContext(), targets, weighted)


def test_logits_far_beyond_the_range_of_exp():
    assert_matches_plain_torch(config_of(), ParallelContext(), spread=300.0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2), ("float16", 4e-3)]
)
@pytest.mark.parametrize("cap", [None, 1.5, 30.0])
def test_lower_precisions(dtype, tolerance, cap):
    options = {"weighted": True, "spread": 0.3, "tolerance": tolerance}
    assert_matches_plain_torch(config_of(dtype, cap=cap), ParallelContext(), **options)


@pytest.mark.parametrize(("cap", "spread"), [(2.0, 1.0), (30.0, 1.0), (1000.0, 300.0)])
def test_a_soft_cap_and_a_divisor(cap, spread, monkeypatch):
    """Under a small cap, padding rows that were capped too would take much of the probability."""
    monkeypatch.setattr(loss_chunks, "CPU_ROWS", 8)
    monkeypatch.setattr(cpu, "CAPPED_COLUMNS", 64)
    assert_matches_plain_torch(config_of(cap=cap), ParallelContext(), weighted=True, spread=spread)


def test_either_side_may_be_frozen():
    assert_matches_plain_torch(config_of(freeze=("output.weight",)), ParallelContext())
    assert_matches_plain_torch(config_of(), ParallelContext(), input_trains=False)


def on_one_rank(config):
    launch = read_launch()
    with init_distributed(config, launch, choose_device(config, launch), Recorder()) as parallel:
        assert_matches_plain_torch(config, parallel, weighted=True)
        assert_matches_plain_torch(config_of(cap=2.0, tp=4), parallel)
        in_fp16 = config_of("float16", cap=2.0, tp=4)
        assert_matches_plain_torch(in_fp16, parallel, spread=0.3, tolerance=4e-3)
        return build(config, parallel)[0].output_layer.real_rows


def test_a_vocabulary_split_over_ranks_of_which_some_hold_only_padding():
    assert run_on_ranks(4, on_one_rank, config_of(tp=4)) == [128, 22, 0, 0]
