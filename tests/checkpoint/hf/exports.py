"""Checkpoints and tokenizers to export."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import sentencepiece
import torch
from tokenizers import ByteLevelBPETokenizer

from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.config import CheckpointConfig, RopeScaling, TokenizerConfig, YarnScaling
from megatron_lite.data.indexed import write_dataset
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.state import Progress
from tests.oracle import build
from tests.support import GPT, LLAMA, SPARSE, tiny_config

TEXTS = topics["assignment"].split("\n\n")

_ACROSS_HEADS = {"qk_layernorm": True, "qk_layernorm_across_heads": True}
_ROTARY_GPT = replace(GPT, position_embedding_type="rope")
_GEMMA = replace(
    LLAMA,
    activation="geglu_tanh",
    norm_placement="sandwich",
    embedding_multiplier=LLAMA.hidden_size**0.5,
    softmax_scale=0.5,
    window_size=4,
    window_attn_skip_freq=(0, 1),
)
_GROUPS = {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
_YARN = YarnScaling(4.0, 32, mscale=1.5)
# For each family, a model as it might be trained here, which export gives to that family.
EXAMPLES = {
    "gpt2": GPT,
    "llama": replace(LLAMA, yarn=_YARN),
    "mistral": replace(LLAMA, window_size=4, window_attn_skip_freq=(1, 0)),
    "qwen2": replace(LLAMA, window_size=4, qkv_bias=True),
    "qwen3": replace(LLAMA, qk_layernorm=True, window_size=4, window_attn_skip_freq=(1, 0)),
    "arcee": replace(LLAMA, activation="gelu"),
    "nemotron": _ROTARY_GPT,
    "phi3": replace(LLAMA, rotary_percent=0.5, window_size=4),
    "stablelm": replace(LLAMA, normalization="LayerNorm"),
    "gpt_neox": replace(
        _ROTARY_GPT, parallel_residual=True, num_query_groups=2, rotary_interleaved=True
    ),
    "granite": replace(LLAMA, residual_multiplier=0.5, logits_divisor=2.0),
    "smollm3": replace(LLAMA, no_rope_freq=(1, 0), rotary_interleaved=True),
    "olmo2": replace(LLAMA, norm_placement="post", **_ACROSS_HEADS),
    "gemma2": replace(_GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=2.0),
    "gemma3_text": replace(_GEMMA, qk_layernorm=True, window_rotary_base=50.0, yarn=_YARN),
    "mixtral": replace(SPARSE, kv_channels=16, window_size=4, rope_scaling=RopeScaling()),
    "qwen2_moe": replace(SPARSE, qkv_bias=True, moe_layer_freq=(1, 0), window_size=4),
    "qwen3_moe": replace(SPARSE, qk_layernorm=True, moe_router_pre_softmax=True, yarn=_YARN),
    "olmoe": replace(SPARSE, **_ACROSS_HEADS),
    "deepseek_v3": replace(
        SPARSE,
        multi_latent_attention=True,
        num_query_groups=4,
        rotary_interleaved=True,
        qk_head_dim=6,
        qk_pos_emb_head_dim=4,
        kv_channels=10,
        v_head_dim=8,
        qk_layernorm=True,
        latent_norm_epsilon=1e-6,
        q_lora_rank=12,
        **{"moe_router_score_function": "sigmoid", **_GROUPS},
        yarn=replace(_YARN, mscale=0.0, mscale_all_dim=1.0),
    ),
    "gpt_oss": replace(
        SPARSE,
        activation="quick_geglu",
        glu_linear_offset=1.0,
        softmax_type="off-by-one",
        activation_func_clamp_value=7.0,
    ),
}


def save_random(model, folder, tokenizer=None):
    config = tiny_config(replace(model, max_position_embeddings=128), vocabulary=101)
    config, parallel = replace(config, checkpoint=CheckpointConfig(str(folder))), ParallelContext()
    if tokenizer:
        config = replace(config, tokenizer=tokenizer).with_vocabulary(400)
    store, generator = build(config, parallel)[1], torch.Generator().manual_seed(0)
    for shard in store.sharded_weights():
        shard.tensor.add_(0.2 * torch.randn(shard.tensor.shape, generator=generator))
    tokenizer = load_tokenizer(config.tokenizer)
    Checkpoints(config, parallel, tokenizer, store, None, print).save(Progress(1), None, None)
    return config.model


def one_document(prefix, tokens):
    with write_dataset(prefix, np.uint16) as builder:
        builder.add(tokens.numpy(), np.array([len(tokens)]), np.array([1]))
    return prefix


def megatron_tokenizers(folder):
    text = [*TEXTS, "It's 2048. " * 50]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=400,
        minloglevel=2,
    )
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return [
        TokenizerConfig("GPT2BPETokenizer", *bpe.save_model(str(folder))),
        TokenizerConfig("GPTSentencePieceTokenizer", tokenizer_model=str(folder / "pieces.model")),
    ]
