"""The transformers architecture that computes what a model of ours does, and its config.json."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError

_ACTIVATIONS = {"gelu_tanh": "gelu_new", "gelu": "gelu", "squared_relu": "relu2", "swiglu": "silu"}
_CLASSES = {
    "arcee": "ArceeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "nemotron": "NemotronForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "stablelm": "StableLmForCausalLM",
}
# Keys of the original config that would contradict ours, or name code that does not come along.
_STALE = {"rope_parameters", "auto_map", "transformers_version", "_name_or_path"}


@dataclass(frozen=True)
class ExportTarget:
    """`model` may hold more than the source: biases and positions of zero, or repeated heads."""

    model_type: str
    model: ModelConfig


def choose_target(model: ModelConfig, original_type: str | None) -> ExportTarget:
    model_type = _family(model, original_type)
    if obstacle := next(_obstacles(model, model_type), None):
        raise ConfigError(
            f"no transformers architecture is known to express this model: the nearest, "
            f"{_CLASSES[model_type]}, has no {obstacle}."
        )
    target = replace(model, rotary_interleaved=False, apply_layernorm_1p=model_type == "nemotron")
    if model_type == "gpt2":
        target = replace(
            target,
            position_embedding_type="learned_absolute",
            num_query_groups=model.num_attention_heads,
            qkv_bias=True,
            projection_bias=True,
            mlp_bias=True,
        )
    elif model_type not in ("qwen2", "stablelm"):
        bias = model.qkv_bias or model.projection_bias
        target = replace(target, qkv_bias=bias, projection_bias=bias)
    return ExportTarget(model_type, target)


def config_json(target: ExportTarget, original: dict[str, Any]) -> dict[str, Any]:
    """Spelled as transformers 4 does, which version 5 and the inference servers all read."""
    model = target.model
    kept = original if original.get("model_type") == target.model_type else {}
    if not kept and target.model_type == "mistral":
        kept = {"sliding_window": None}  # left out, it would be 4096
    return {key: value for key, value in kept.items() if key not in _STALE} | {
        "architectures": [_CLASSES[target.model_type]],
        "model_type": target.model_type,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        **(_gpt2_keys(model) if target.model_type == "gpt2" else _rotary_keys(target)),
    }


def _family(model: ModelConfig, original_type: str | None) -> str:
    gated = model.activation == "swiglu"
    if model.position_embedding_type != "rope":
        return "gpt2"
    if model.normalization == "LayerNorm":
        return "stablelm" if gated else "nemotron"
    if not gated:
        return "arcee"
    if model.qk_layernorm:
        return "qwen3"
    if model.rotary_percent < 1:
        return "phi3"
    # Llama where it will do: for a Qwen2, AutoTokenizer splits any vocabulary by Qwen's rules.
    relative = "qwen2" if model.qkv_bias else "mistral"
    needed = original_type == relative or model.hidden_size % model.num_attention_heads
    return relative if needed and not (model.projection_bias or model.mlp_bias) else "llama"


def _obstacles(model: ModelConfig, family: str) -> Iterator[str]:
    stretched = model.rotary_seq_len_interpolation_factor is not None
    odd_heads = model.kv_channels * model.num_attention_heads != model.hidden_size
    lacks = {
        "--qk-layernorm": model.qk_layernorm and family != "qwen3",
        "--normalization RMSNorm": model.normalization == "RMSNorm" and family == "gpt2",
        "--swiglu": model.activation == "swiglu" and family == "gpt2",
        "--kv-channels other than the hidden size over the heads": (
            odd_heads and family in ("gpt2", "stablelm")
        ),
        "--hidden-size that the heads do not divide": (
            model.hidden_size % model.num_attention_heads and family in ("llama", "arcee")
        ),
        "--rotary-percent below 1": model.rotary_percent < 1 and family in ("arcee", "qwen3"),
        "biases in the MLP (see --disable-bias-linear)": (
            (model.mlp_bias and family in ("qwen3", "phi3", "stablelm"))
            or (model.projection_bias and family in ("phi3", "stablelm"))
        ),
        "--add-qkv-bias": model.qkv_bias and family == "phi3",
        "--use-rope-scaling or --rotary-seq-len-interpolation-factor": (
            (stretched or model.rope_scaling) and family == "phi3"
        ),
        "--use-rope-scaling together with --rotary-seq-len-interpolation-factor": (
            stretched and model.rope_scaling and family != "gpt2"
        ),
    }
    return (feature for feature, lacking in lacks.items() if lacking)


def _gpt2_keys(model: ModelConfig) -> dict[str, Any]:
    return {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_inner": model.ffn_hidden_size,
        "n_positions": model.max_position_embeddings,
        "activation_function": _ACTIVATIONS[model.activation],
        "layer_norm_epsilon": model.norm_epsilon,
        "resid_pdrop": model.hidden_dropout,
        "embd_pdrop": model.hidden_dropout,
        "attn_pdrop": model.attention_dropout,
    }


def _rotary_keys(target: ExportTarget) -> dict[str, Any]:
    model, family = target.model, target.model_type
    scaling: dict[str, Any] | None = None
    if model.rope_scaling:
        scaling = {"rope_type": "llama3", **asdict(model.rope_scaling)}
    elif model.rotary_seq_len_interpolation_factor:
        scaling = {
            "rope_type": "linear",
            "factor": float(model.rotary_seq_len_interpolation_factor),
        }
    epsilon = {"nemotron": "norm_eps", "stablelm": "layer_norm_eps"}.get(family, "rms_norm_eps")
    keys = {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "head_dim": model.kv_channels,
        "intermediate_size": model.ffn_hidden_size,
        "max_position_embeddings": model.max_position_embeddings,
        "hidden_act": _ACTIVATIONS[model.activation],
        epsilon: model.norm_epsilon,
        "attention_dropout": model.attention_dropout,
        "rope_theta": float(model.rotary_base),
        "rope_scaling": scaling,
    }
    if family in ("nemotron", "stablelm", "phi3"):
        keys["partial_rotary_factor"] = float(model.rotary_percent)
    if family in ("llama", "arcee", "nemotron", "qwen3"):
        keys["attention_bias"] = model.qkv_bias
    if family in ("llama", "arcee", "nemotron"):
        keys["mlp_bias"] = model.mlp_bias
    if family == "stablelm":
        keys["use_qkv_bias"] = model.qkv_bias
    return keys
