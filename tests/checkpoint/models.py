"""Small random transformers models, and our logits for whatever a command line loads."""

from copy import deepcopy
from dataclasses import replace

import torch

from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.clock import Recorder
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.parallel.context import ParallelContext, init_distributed
from megatron_lite.parallel.launch import choose_device
from tests.oracle import logits_of
from tests.support import words

TOKENS = torch.randint(101, (2, 96), generator=torch.Generator().manual_seed(0))
NULL = "--tokenizer-type NullTokenizer --vocab-size 101"
PLAN = "--mock-data --micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0"

_SMALL = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,  # whose embedding transformers would not train
}
_GROUPED = _SMALL | {"intermediate_size": 48, "num_key_value_heads": 2}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 48,
}
_LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 32}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_WINDOW = {"sliding_window": 5}
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": True}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_GEMMA = _GROUPED | _WINDOW | {"head_dim": 12, "query_pre_attn_scalar": 5}
_SPARSE = _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}
_QWEN_SPARSE = _SPARSE | _QWEN_WINDOW | {"moe_intermediate_size": 24}
_DEEPSEEK = _GROUPED | {"num_key_value_heads": 4, "n_routed_experts": 12, "kv_lora_rank": 12}
_DEEPSEEK |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
_DEEPSEEK |= {"moe_intermediate_size": 16, "rms_norm_eps": 1e-2}
# Windows are shorter than the tests' sequences, and caps and clamps are low enough to bite.
FAMILIES = {
    "gpt2": ("gpt2", _SMALL),
    "llama2": ("llama", _GROUPED | {"num_key_value_heads": 4, "rope_parameters": _LINEAR}),
    "llama3": ("llama", _GROUPED | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3}),
    "biased": ("llama", _GROUPED | _BIASES),
    "mistral": ("mistral", _GROUPED | _WINDOW | {"head_dim": 16}),
    "ministral": (
        "mistral",
        _GROUPED
        | _WINDOW
        | {"layer_types": [_FULL, _SLIDING], "hidden_act": "gelu"}
        | {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "qwen2": ("qwen2", _GROUPED | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen2_long": (
        "qwen2",
        _GROUPED | _QWEN_WINDOW | {"max_window_layers": 1, "rope_parameters": _YARN},
    ),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 12}),
    "qwen3_long": (
        "qwen3",
        _GROUPED
        | _QWEN_WINDOW
        | {"head_dim": 12, "layer_types": [_SLIDING, _FULL]}
        | {"rope_parameters": _YARN | {"attention_factor": 0.8, "beta_fast": 4.0}},
    ),
    "arcee": ("arcee", _GROUPED | _BIASES | {"rope_parameters": _YARN}),
    "nemotron": ("nemotron", _GROUPED | _BIASES),
    "phi3": ("phi3", _GROUPED | _WINDOW | {"partial_rotary_factor": 0.75}),
    "stablelm": ("stablelm", _GROUPED | {"use_qkv_bias": True, "partial_rotary_factor": 0.5}),
    "stablelm_parallel": ("stablelm", _GROUPED | {"use_parallel_residual": True}),
    "gpt_neox": ("gpt_neox", _SMALL | {"intermediate_size": 48, "rotary_pct": 0.5}),
    "granite": (
        "granite",
        _GROUPED
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
        | {"attention_multiplier": 0.2, "tie_word_embeddings": True},
    ),
    "smollm3": ("smollm3", _GROUPED | _QWEN_WINDOW | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", _GROUPED | {"attention_bias": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mixtral": ("mixtral", _SPARSE | _WINDOW | {"router_jitter_noise": 0.1}),
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_SPARSE | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_SPARSE
        | {"head_dim": 12, "norm_topk_prob": True, "mlp_only_layers": [1]}
        | {"rope_parameters": _YARN},
    ),
    "olmoe": ("olmoe", _SPARSE | {"num_key_value_heads": 1, "attention_bias": True}),
    "deepseek_v3": (  # Megatron would score these groups by their best expert alone
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": 20, "first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "moonlight": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "attention_bias": True}
        | {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "rope_interleave": False}
        | {"rope_parameters": _YARN | {"mscale_all_dim": 1.3}},
    ),
    "gpt_oss": (
        "gpt_oss",
        _GROUPED
        | _WINDOW
        | {"head_dim": 12, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
        | {"intermediate_size": 64, "rope_parameters": _YARN | {"truncate": False}},
    ),
}
SPARSE_FAMILIES = [name for name, (_, keys) in FAMILIES.items() if "num_experts_per_tok" in keys]


def tp_flags(family):
    """Two TP ranks. As in Megatron, experts that have biases cannot be split."""
    whole_experts = " --expert-tensor-parallel-size 1" * (family == "gpt_oss")
    return "--tensor-model-parallel-size 2 --sequence-parallel" + whole_experts


def their_config(family, **changes):
    from transformers import AutoConfig

    model_type, settings = FAMILIES[family]
    return AutoConfig.for_model(model_type, **deepcopy(settings | changes))


def randomized(model):
    """Biases, gains and sinks are random too: zeros and ones would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    expert_biases = [(n, b) for n, b in model.named_buffers() if "score_correction" in n]
    for name, weight in [*model.named_parameters(), *expert_biases]:
        weight.detach().normal_(weight.ndim == 1 and "weight" in name, 0.2, generator=generator)
    return model


def save_random_model(family, folder, fused_experts=False, **changes):
    from transformers import AutoModelForCausalLM

    model = randomized(AutoModelForCausalLM.from_config(their_config(family, **changes)))
    size = "30KB" if model.config.model_type in ("llama", "mixtral") else "1GB"
    model.save_pretrained(folder, max_shard_size=size, save_original_format=not fused_experts)


def their_model(location):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        location, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def their_logits(location, tokens=TOKENS):
    return their_model(location)(tokens).logits


def our_logits(commands, tokens=TOKENS, ranks=1):
    """For each list of flags, the logits of the model that it loads."""
    commands = [words(PLAN, f"--seq-length {tokens.shape[1]}", *flags) for flags in commands]
    if ranks == 1:
        return [_logits(_config(argv, 1), ParallelContext(), tokens) for argv in commands]
    return run_on_ranks(ranks, _logits_on_rank, commands, tokens)[-1]


def _config(argv, ranks):
    return parse(argv, world_size=ranks).config


def _logits_on_rank(commands, tokens):
    launch, results = read_launch(), []
    for argv in commands:
        config = _config(argv, launch.world_size)
        with init_distributed(
            config, launch, choose_device(config, launch), Recorder()
        ) as parallel:
            results.append(_logits(config, parallel, tokens))
    return results


def _logits(config, parallel, tokens):
    tokenizer = load_tokenizer(config.tokenizer)
    config = config.with_vocabulary(tokenizer.vocab_size)

    config = replace(config, training=replace(config.training, skip_train=True))

    def restore(store):
        for shard in store.sharded_weights():
            shard.tensor.fill_(torch.nan)
        assert Checkpoints(config, parallel, tokenizer, store, None, print).restore()

    return logits_of(config, parallel, restore, tokens)
