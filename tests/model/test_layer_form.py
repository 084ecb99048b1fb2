"""Gates, the places of norms, parallel residuals, multipliers and the cap, against plain torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_lite.config import KernelConfig, OptimizerConfig, ScheduleConfig
from megatron_lite.data.batch import MicroBatch
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.spec.model import model_spec, spec_of
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.oracle import build, initial_weights, logits_of, plain_logits, plain_loss
from tests.support import (
    CLAMPED,
    GPT,
    LATENT,
    LLAMA,
    PARALLEL,
    POST_NORM,
    SANDWICH,
    SPARSE,
    SPARSE_GPT,
    tiny_config,
)

ALONE = ParallelContext()
MODELS = {
    "gemma2": replace(LLAMA, **SANDWICH, apply_layernorm_1p=True, tied_embeddings=True),
    "olmo2": replace(LLAMA, **POST_NORM),
    "gpt_neox": replace(GPT, **PARALLEL, embedding_multiplier=3.0, logits_divisor=4.0),
    "stablelm": replace(GPT, **PARALLEL, parallel_residual_shared_norm=True, activation="geglu"),
    "parallel post-norm": replace(GPT, **PARALLEL, **POST_NORM),
    "gpt_oss": replace(SPARSE_GPT, **CLAMPED),
    "clamped swiglu": replace(LLAMA, activation_func_clamp_value=0.5),
    "offset swiglu": replace(LLAMA, glu_linear_offset=-0.5),
    "sparse sandwich": replace(SPARSE, **SANDWICH, **PARALLEL),
}


def job(model, freeze=(), **layout):
    config = tiny_config(replace(model, init_method_std=0.1), **layout)
    training = replace(config.training, freeze=freeze, train_iters=1)
    return replace(config, training=training, kernels=KernelConfig("float64", "local"))


def uneven_weights(config):
    """No two norms are alike and no bias is zero, so that mixing them up shows."""
    weights, random = initial_weights(config), torch.Generator().manual_seed(0)
    for weight in weights.values():
        weight.data += 0.2 * (weight.ndim == 1) * torch.randn(weight.shape, generator=random)

    def fill(store):
        for shard in store.sharded_weights():
            shard.tensor.copy_(weights[shard.name].detach())

    return weights, fill


def assert_gradients_match_plain_torch(config):
    (weights, fill), samples = uneven_weights(config), probe_samples(config, 1)
    model, store = build(config, ALONE, fill)
    batch = MicroBatch.pack(samples)
    step = ForwardStep(model, [batch], iteration=1, scale=1 / batch.work.loss_tokens)
    run_pipeline(step, ALONE.pp, config.layout)

    loss = plain_loss(config.model, weights, samples)
    loss.backward()
    assert step.loss.item() / batch.work.loss_tokens == pytest.approx(loss.item(), rel=1e-12)
    grads = {s.name: s.tensor for b in store.trained for s in b.sharded_tensors(b.grads, False)}
    assert grads.keys() == weights.keys() - set(spec_of(config).frozen)
    for name, grad in grads.items():
        torch.testing.assert_close(grad, weights[name].grad, rtol=0, atol=1e-12, msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients(name):
    config = job(MODELS[name])
    assert_gradients_match_plain_torch(config)
    (weights, fill), tokens = uneven_weights(config), torch.arange(0, 250, 25)
    expected = plain_logits(config.model, weights, tokens, torch.arange(10))
    actual = logits_of(config, ALONE, fill, tokens[None])[0]
    torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["olmo2", "stablelm", "gpt_neox", "sparse sandwich"])
@pytest.mark.parametrize("modules", [(), ("layernorm", "mlp", "moe")], ids=["default", "modules"])
def test_with_recomputation_behind_frozen_tensors(name, modules):
    selective = {"recompute_granularity": "selective", "recompute_modules": modules}
    freeze = ("embedding.*", "layers.0.mlp*", "layers.0.attention_norm.*")
    assert_gradients_match_plain_torch(job(MODELS[name], freeze, **selective))


@pytest.mark.parametrize(
    ("name", "trained", "needs_dgrad"),
    [
        ("olmo2", "attention.proj", True),
        ("gpt_neox", "attention.proj", False),
        ("gpt_neox", "attention_norm", False),
        ("stablelm", "attention.proj", False),
        ("stablelm", "attention_norm", True),
    ],
)
def test_a_parallel_mlp_has_no_gradient_to_pass_to_attention(name, trained, needs_dgrad):
    names = model_spec(MODELS[name]).parameters
    spec = model_spec(MODELS[name], tuple(n for n in names if f"layers.0.{trained}." not in n))
    assert spec.layers[0].mlp.up.needs_dgrad == needs_dgrad
    assert spec.layers[1].needs_dgrad


@pytest.mark.parametrize(
    ("model", "decayed"),
    [
        (replace(GPT, qk_layernorm=True), {"q_norm", "k_norm"}),
        (replace(LLAMA, **POST_NORM), {"q_norm", "k_norm"}),
        (LATENT, {"q_norm"}),  # Megatron's rule goes by names, and misses the other latent's norm
    ],
)
def test_weight_decay_on_the_query_and_key_norms(model, decayed):
    def weights_after_a_step(decays):
        optimizer = OptimizerConfig("sgd", apply_wd_to_qk_layernorm=decays)
        schedule = ScheduleConfig(0.5, lr_decay_style="constant")
        config = replace(job(model), optimizer=optimizer, schedule=schedule)
        tensors = whole_tensors(config, trace_rank(config))
        return {name: x for (kind, step, name), x in tensors.items() if kind == "weights" and step}

    plain, ours = weights_after_a_step(False), weights_after_a_step(True)
    for name in plain:
        is_decayed = name.endswith(tuple(f".{norm}.weight" for norm in decayed))
        np.testing.assert_allclose(plain[name] - ours[name], 0.5 * 0.01 * is_decayed, atol=1e-15)
