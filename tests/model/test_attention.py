"""Windows, sinks, the soft cap, the scale and the output gate, in a whole model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_lite.config import KernelConfig, OptimizerConfig, ParallelConfig
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.oracle import build, initial_weights, plain_loss
from tests.support import GPT, LLAMA, tiny_config

EVERY_OPTION = {
    "window_size": 2,
    "softmax_type": "learnable",
    "softmax_scale": 0.9,
    "attn_logit_softcapping": 0.5,
    "attention_output_gate": True,
}
SELECTIVE = ParallelConfig(recompute_granularity="selective")


@pytest.mark.parametrize(
    ("model", "layout", "freeze"),
    [
        (replace(LLAMA, num_layers=2, window_size=3, window_attn_skip_freq=(0, 1)), None, ()),
        (replace(LLAMA, softmax_type="off-by-one"), None, ()),
        (replace(LLAMA, softmax_scale=0.9), None, ()),
        (replace(GPT, **EVERY_OPTION), None, ()),
        (replace(LLAMA, qk_layernorm=True, **EVERY_OPTION), SELECTIVE, ("*.attention.gate.*",)),
        (replace(GPT, **EVERY_OPTION), SELECTIVE, ("*.weight", "*.bias")),
    ],
    ids=["window", "off-by-one", "scale", "all", "frozen gate", "only the sinks train"],
)
def test_gradients_match_plain_torch(model, layout, freeze):
    config = tiny_config(replace(model, init_method_std=0.1))
    config = replace(
        config,
        training=replace(config.training, train_iters=1, freeze=freeze),
        layout=layout or config.layout,
        kernels=KernelConfig("float64"),
        optimizer=OptimizerConfig(clip_grad=0.0),
    )
    ours, weights = whole_tensors(config, trace_rank(config)), initial_weights(config)
    loss = plain_loss(config.model, weights, probe_samples(config, 1))
    loss.backward()
    assert ours["loss", 1, "training loss"] == pytest.approx(loss.item(), rel=1e-12)
    gradients = {name: value for (kind, _, name), value in ours.items() if kind == "gradients"}
    assert gradients
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, weights[name].grad, atol=1e-13)


@pytest.mark.parametrize("seq_length", [4, 16], ids=["longer than the run's samples", "as usual"])
def test_with_a_window_of_four_the_fourth_token_back_does_not_reach_a_logit(seq_length):
    config = tiny_config(replace(LLAMA, num_layers=1, window_size=3))
    config = replace(config, training=replace(config.training, seq_length=seq_length))
    model = build(config, ParallelContext())[0].eval()
    ids = torch.arange(10).repeat(2, 1)
    ids[1, 2] = 99
    same, changed = model(ids)
    assert (same != changed).any(dim=1).nonzero().flatten().tolist() == [2, 3, 4, 5]
