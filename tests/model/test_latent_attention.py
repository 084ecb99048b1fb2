"""Multi-latent attention against transformers' DeepSeek-V3. `test_gpt` holds it to fp64."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    DeepseekV3RotaryEmbedding,
)

from megatron_lite.config import KernelConfig, YarnScaling
from megatron_lite.kernels.fused import with_bias
from megatron_lite.parallel.context import ParallelContext
from tests.oracle import build
from tests.support import LATENT, tiny_config

THEIR_NAMES = {
    "q": "q_proj",
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
    "proj": "o_proj",
}
PREFIX = "layers.0.attention."
YARN = {"factor": 40.0, "original_max_position_embeddings": 64, "mscale": 0.5, "mscale_all_dim": 1}


@pytest.mark.parametrize("q_lora_rank", [None, 12])
@pytest.mark.parametrize("interleave", [True, False])
@pytest.mark.parametrize(("yarn", "bias"), [(YARN, False), (None, True)], ids=["yarn", "biases"])
def test_outputs_and_gradients_are_those_of_transformers(q_lora_rank, interleave, yarn, bias):
    model = replace(
        LATENT,
        num_layers=1,
        q_lora_rank=q_lora_rank,
        rotary_interleaved=interleave,
        yarn=yarn and YarnScaling(**yarn),
        qkv_bias=bias,
        projection_bias=bias,
        norm_epsilon=0.1,
        latent_norm_epsilon=1e-6,
    )
    config = AutoConfig.for_model(
        "deepseek_v3",
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_key_value_heads=model.num_attention_heads,
        q_lora_rank=q_lora_rank,
        kv_lora_rank=model.kv_lora_rank,
        qk_nope_head_dim=model.qk_head_dim,
        qk_rope_head_dim=model.qk_pos_emb_head_dim,
        v_head_dim=model.v_head_dim,
        rope_interleave=interleave,
        attention_bias=bias,
        max_position_embeddings=64 * 40,
        rope_parameters={"rope_type": "yarn" if yarn else "default", "rope_theta": 1e4}
        | (yarn or {}),
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    theirs = DeepseekV3Attention(config, 0).double()
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.3)

    def twin(name):
        module, kind = name.removeprefix(PREFIX).split(".")
        return theirs.get_parameter(f"{THEIR_NAMES[module]}.{kind}")

    def fill(store):
        for shard in store.sharded_weights():
            shard.tensor.copy_(twin(shard.name).detach() if PREFIX in shard.name else 0)

    ours, store = build(
        replace(tiny_config(model), kernels=KernelConfig("float64")), ParallelContext(), fill
    )
    attention, contexts = ours.layers[0].attention, []
    with attention.register_forward_pre_hook(lambda module, inputs: contexts.append(inputs[1])):
        ours(torch.zeros(2, 16, dtype=torch.int64))

    x = torch.randn(2, 16, model.hidden_size, dtype=torch.float64, requires_grad=True)
    table = DeepseekV3RotaryEmbedding(config)(x, torch.arange(16)[None])
    expected = theirs(x, table, torch.full((16, 16), -math.inf).triu(1))[0].flatten(0, 1)
    y = x.detach().requires_grad_()
    found = with_bias(attention(y.flatten(0, 1), contexts[0]))
    expected.square().sum().backward()
    found.square().sum().backward()

    shards = (s for b in store.trained for s in b.sharded_tensors(b.grads, unique=True))
    pairs = [(s.tensor, twin(s.name).grad) for s in shards if PREFIX in s.name]
    assert len(pairs) == len(list(theirs.parameters()))
    for a, b in [(found, expected), (y.grad, x.grad), *pairs]:
        assert (a - b).norm() < 2e-6 * b.norm()  # its norms, angles and softmax are in fp32
