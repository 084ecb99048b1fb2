"""Small random transformers models, and our logits for whatever a command line loads."""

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
_SPARSE = _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": None}
_QWEN_SPARSE = _SPARSE | {"moe_intermediate_size": 24}
FAMILIES = {
    "gpt2": ("gpt2", _SMALL),
    "llama2": ("llama", _GROUPED | {"num_key_value_heads": 4, "rope_parameters": _LINEAR}),
    "llama3": ("llama", _GROUPED | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3}),
    "biased": ("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", _GROUPED | {"head_dim": 16, "sliding_window": 100}),
    "qwen2": ("qwen2", _GROUPED | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 12}),
    "mixtral": ("mixtral", _SPARSE | {"router_jitter_noise": 0.1, "sliding_window": 100}),
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_SPARSE | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_SPARSE | {"head_dim": 12, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "olmoe": ("olmoe", _SPARSE | {"num_key_value_heads": 1, "attention_bias": True}),
}
SPARSE_FAMILIES = [name for name, (_, settings) in FAMILIES.items() if "num_experts" in settings]


def save_random_model(family, folder, fused_experts=False, **changes):
    """Biases and gains are random too: zeros and ones would hide a mix-up."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = FAMILIES[family]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.detach().normal_(weight.ndim == 1 and "weight" in name, 0.2, generator=generator)
    size = "30KB" if model_type in ("llama", "mixtral") else "1GB"
    model.save_pretrained(folder, max_shard_size=size, save_original_format=not fused_experts)


def their_model(location):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        location, dtype=torch.float32, output_loading_info=True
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
