"""--recompute-modules: the same gradients, and the saving that the planner promises."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.config import RECOMPUTE_MODULES
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.planner.activations import Activations
from tests.oracle import build
from tests.planner.peaks import TensorPeak
from tests.support import DEEPSEEK, GPT, MLA, tiny_config

DROPPING = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
LATENT_SPARSE = replace(DEEPSEEK, **MLA)
IDS = torch.arange(32).view(2, 16)


def run(config):
    """The bytes that are alive between the two passes, and the gradients."""
    model, store = build(config, ParallelContext())
    with TensorPeak() as tensors:
        loss = model(IDS).square().sum()
    saved = tensors.live
    loss.backward()
    store.finish_grad_sync()
    return saved, torch.cat([bucket.grads for bucket in store.trained])


def planned(config):
    layers = build(config, ParallelContext())[0].spec.layers
    return Activations(config, on_gpu=False).saved(layers, embedding=True)


@pytest.mark.parametrize(
    ("model", "modules"),
    [
        (replace(GPT, **DROPPING), "core_attn"),
        (replace(GPT, **DROPPING), "layernorm"),
        (replace(GPT, **DROPPING), "mlp"),
        (replace(GPT, **DROPPING), "layernorm mlp core_attn"),
        (DEEPSEEK, "layernorm"),
        (replace(GPT, parallel_residual=True), "layernorm"),
        (replace(GPT, norm_placement="sandwich"), "layernorm"),
        (replace(GPT, norm_placement="post"), "layernorm mlp"),
        (DEEPSEEK, "moe"),
        (DEEPSEEK, "moe_act"),
        (DEEPSEEK, "shared_experts"),
        (DEEPSEEK, "moe moe_act shared_experts"),
        (LATENT_SPARSE, "mla_up_proj"),
        (replace(LATENT_SPARSE, **DROPPING), " ".join(RECOMPUTE_MODULES)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gradients_stay_and_the_planned_bytes_go(model, modules):
    plain = tiny_config(model)
    config = tiny_config(
        model, recompute_granularity="selective", recompute_modules=tuple(modules.split())
    )
    (before, expected), (after, gradients) = run(plain), run(config)
    assert torch.equal(gradients, expected) and expected.any()
    assert after < before
    assert planned(plain) - planned(config) == pytest.approx(before - after, rel=0.1)
