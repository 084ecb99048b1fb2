"""Windows, sinks, the soft cap, the scale and the output gate, in a whole model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.config import KernelConfig, OptimizerConfig, ParallelConfig
from megatron_lite.data.batch import MicroBatch, Sample, total_work
from megatron_lite.data.packing import conversation_flops
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.planner.steps import flops_per_step
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.state import TokenCounts
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.oracle import build, initial_weights, plain_loss
from tests.support import GPT, LLAMA, TINY_JOB, launch, tiny_config, words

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


def pairs_seen(length, window):
    """Twice the area of the mask, in which Megatron counts the diagonal as half."""
    return sum(min(i, window + 1) + min(i + 1, window + 1) for i in range(length))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 20))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_flops_count_the_keys_inside_the_window_and_no_padding(lengths, window):
    full = tiny_config(replace(LLAMA, num_layers=3)).model
    model = replace(full, window_size=window, window_attn_skip_freq=(1, 0, 1))
    samples = [Sample.whole(*np.zeros((2, n), dtype=np.int64)) for n in lengths]
    work = total_work([MicroBatch.pack(samples, 32), MicroBatch.pack([], 32)], window)
    hidden = sum(n * n - pairs_seen(n, window) for n in lengths)
    per_pair = 6 * full.num_attention_heads * full.kv_channels
    flops = model_flops(model_spec(model), work)
    assert flops == model_flops(model_spec(full), work) - 2 * per_pair * hidden
    assert sum(conversation_flops(model, lengths, lengths)) == flops


def test_attention_has_no_backward_flops_where_only_its_gate_trains():
    model = tiny_config(replace(LLAMA, num_layers=1, attention_output_gate=True)).model
    pairs = TokenCounts(squared_lengths=1)

    def flops(*frozen):
        return model_flops(model_spec(model, ("embedding.*", "*norm*", *frozen)), pairs)

    assert flops() == flops("*.[qk].*") == 3 * flops("*.[qkv].*")


def test_the_log_the_plan_and_each_stage_count_the_same_flops(tmp_path):
    flags = """--num-layers 4 --window-size 3,0 --window-attn-skip-freq [1,1,0,0] --train-iters 1
        --softmax-type learnable --attention-output-gate --log-straggler --log-interval 1"""
    metrics = tmp_path / "metrics.jsonl"
    launch(TINY_JOB, flags, "--metrics-file", metrics)
    records = {r["event"]: r for r in map(json.loads, metrics.read_text().splitlines())}
    config = parse(words(TINY_JOB, flags), world_size=1).config
    config = config.with_vocabulary(config.tokenizer.vocab_size)
    own = records["straggler"]["ranks"][0]["flops"]
    assert records["train"]["flops"] == own == flops_per_step(config)

    without = replace(config, model=replace(config.model, window_size=None))
    assert flops_per_step(config) < flops_per_step(without)


def test_a_stage_of_windowed_layers_takes_more_of_them():
    model = replace(LLAMA, num_layers=8, window_size=3, window_attn_skip_freq=(1,) * 5 + (0,) * 3)
    config = tiny_config(model, pp=2, balance_pipeline_stages=True)
    config = replace(config, training=replace(config.training, seq_length=8192))
    assert layers_per_stage(config) == [6, 2]
