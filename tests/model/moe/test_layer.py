"""A sparse model in one process, against plain torch."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.config import KernelConfig, OptimizerConfig, RouterConfig, ScheduleConfig
from megatron_lite.data.batch import MicroBatch
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.state import TokenCounts
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.oracle import build, initial_weights, plain_router_losses, plain_token_losses
from tests.support import DEEPSEEK, SPARSE, SPARSE_GPT, tiny_config

ALONE = ParallelContext()
ALL_LOSSES = RouterConfig(("aux_loss", "seq_aux_loss", "global_aux_loss"), (0.3, 0.5, 0.7), 0.2)
PER_TOKEN_OR_SAMPLE = RouterConfig(("seq_aux_loss",), (0.5,), 0.2, moe_input_jitter_eps=0.3)


def job(model, router, rows=8, **layout):
    config = tiny_config(replace(model, init_method_std=0.2), **layout)
    return replace(
        config,
        training=replace(config.training, micro_batch_size=rows, train_iters=1),
        kernels=KernelConfig("float64"),
        optimizer=OptimizerConfig(clip_grad=0.0),
        schedule=ScheduleConfig(1e-2),
        router=router,
    )


@pytest.mark.parametrize(
    "model", [SPARSE, SPARSE_GPT, DEEPSEEK], ids=["mixtral", "gpt", "deepseek"]
)
def test_the_loss_and_all_gradients_match_plain_torch(model):
    config = job(model, ALL_LOSSES)
    weights, samples, router_logits = initial_weights(config), probe_samples(config, 1), {}
    losses, labels = plain_token_losses(config.model, weights, samples, router_logits)
    lm_loss = losses.sum() / (labels >= 0).sum()
    auxiliary = plain_router_losses(config.model, router_logits, [len(s.tokens) for s in samples])
    (lm_loss + sum(c * auxiliary[k] for k, c in ALL_LOSSES.loss_coefficients.items())).backward()

    found = whole_tensors(config, trace_rank(config))
    assert found["loss", 1, "training loss"] == pytest.approx(lm_loss.item(), rel=1e-12)
    for name, weight in weights.items():
        if not name.endswith("expert_bias"):
            expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradient = torch.from_numpy(found["gradients", 1, name])
            torch.testing.assert_close(gradient, expected, atol=1e-12, rtol=1e-9, msg=name)


def one_step(config, microbatches, iteration=1):
    model, store = build(config, ALONE)
    step = ForwardStep(model, microbatches, iteration=iteration)
    run_pipeline(step, ALONE.pp, config.layout)
    work = sum((microbatch.work for microbatch in microbatches), TokenCounts())
    sums = [value for tensor in step.sums() for value in tensor.flatten().tolist()]
    metrics, routing = step.report(sums, work)
    return torch.cat([bucket.grads for bucket in store.trained]), metrics, routing, step.loss.item()


@pytest.mark.parametrize("forced", [False, True])
def test_padding_filler_and_packing_change_no_gradient_or_count(forced):
    config = job(DEEPSEEK, replace(PER_TOKEN_OR_SAMPLE, moe_router_force_load_balancing=forced))
    samples = probe_samples(config, 1)
    packed = one_step(config, [MicroBatch.pack(samples)])
    apart = [MicroBatch.pack([sample], multiple=32) for sample in samples]
    padded = one_step(config, [MicroBatch.pack([], 4), *apart, MicroBatch.pack([])])
    torch.testing.assert_close(padded[0], packed[0], atol=1e-11, rtol=0)
    assert padded[1] == pytest.approx(packed[1], rel=1e-12)
    assert padded[2].expert_tokens == packed[2].expert_tokens


@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "full"},
        {"recompute_granularity": "selective"},
        {"moe_layer_recompute": True},
    ],
    ids=str,
)
def test_recomputation_counts_once(recompute):
    router = replace(ALL_LOSSES, moe_input_jitter_eps=0.1)
    samples = probe_samples(job(DEEPSEEK, router), 1)
    microbatches = [MicroBatch.pack(samples[:3]), MicroBatch.pack(samples[3:])]
    kept = one_step(job(DEEPSEEK, router), microbatches)
    recomputed = one_step(job(DEEPSEEK, router, **recompute), microbatches)
    torch.testing.assert_close(recomputed[0], kept[0], atol=1e-12, rtol=0)
    assert recomputed[1:] == kept[1:]
    assignments = DEEPSEEK.moe_router_topk * sum(len(sample.tokens) for sample in samples)
    assert {sum(counts) for counts in recomputed[2].expert_tokens} == {assignments}


def test_dropping_and_jitter_act_in_training_and_not_in_evaluation():
    plain = job(SPARSE, RouterConfig())
    microbatches = [MicroBatch.pack(probe_samples(plain, 1))]
    _, metrics, _, loss = one_step(plain, microbatches)
    assert metrics["dropped_token_fraction"] == 0
    for setting in ({"moe_expert_capacity_factor": 0.5}, {"moe_input_jitter_eps": 0.5}):
        config = job(SPARSE, RouterConfig(**setting))
        _, metrics, _, trained_loss = one_step(config, microbatches)
        assert trained_loss != pytest.approx(loss, rel=1e-6)
        assert (metrics["dropped_token_fraction"] > 0.45) == ("capacity" in str(setting))
        assert one_step(config, microbatches, iteration=None)[1:] == ({}, None, loss)


def test_forced_load_balancing_evens_out_a_collapsed_router():
    config = job(SPARSE_GPT, RouterConfig())
    config = replace(config, training=replace(config.training, global_batch_size=200))
    microbatches = [MicroBatch.pack(probe_samples(config, 1))]
    assert one_step(config, microbatches)[1]["max_expert_load"] > 1.3
    forced = replace(config, router=RouterConfig(moe_router_force_load_balancing=True))
    assert one_step(forced, microbatches)[1]["max_expert_load"] < 1.15


@pytest.mark.parametrize(("freeze", "moves"), [((), True), (("*.router.*",), False)])
def test_the_expert_bias_moves_by_its_rate_unless_frozen(freeze, moves):
    config = job(DEEPSEEK, RouterConfig(moe_router_bias_update_rate=0.25))
    config = replace(config, training=replace(config.training, freeze=freeze))
    bias = whole_tensors(config, trace_rank(config))[
        "weights", 1, "layers.1.mlp.router.expert_bias"
    ]
    (counts,) = one_step(config, [MicroBatch.pack(probe_samples(config, 1))])[2].expert_tokens
    counts = torch.tensor(counts, dtype=torch.float64)
    assert bias.tolist() == (0.25 * moves * (counts.mean() - counts).sign()).tolist()
