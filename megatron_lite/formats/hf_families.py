"""The transformers model families, as one table that both import and export read.

A family can express the ModelConfig fields in its `keys`. Any other field must have the value in
`fixed`, or else its default. So export refuses a new model option until it is entered here.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelFamily:
    """How one `model_type` spells our model options and tensor names."""

    architecture: str  # the transformers class
    keys: dict[str, str]  # ModelConfig field -> config.json key
    fixed: dict[str, Any]  # ModelConfig field -> the architecture's value, where it has no key
    activations: dict[str, str]  # config.json's name -> ours; export writes the first match
    modules: dict[str, str]  # our module -> theirs; modules with the same target are fused
    defaults: dict[str, Any]  # what transformers assumes for absent keys; empty if export-only
    prefix: str = "model."
    layers: str = "layers"
    transposed: bool = False  # whether its linear layers store [in, out]


BIAS_FIELDS = ("qkv_bias", "projection_bias", "mlp_bias")
ROPE_SCALING_FIELDS = ("rope_scaling", "rotary_seq_len_interpolation_factor")

_GATED = {"silu": "swiglu", "swish": "swiglu"}
_UNGATED = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_UNGATED |= {"gelu": "gelu", "relu2": "squared_relu"}

_GPT2 = ModelFamily(
    "GPT2LMHeadModel",
    keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "vocab_size": "vocab_size",
        "norm_epsilon": "layer_norm_epsilon",
        "activation": "activation_function",
        "tied_embeddings": "tie_word_embeddings",
        "hidden_dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    fixed=dict.fromkeys(BIAS_FIELDS, True),
    activations=_UNGATED,
    modules={
        "embedding.word": "wte",
        "embedding.position": "wpe",
        "attention_norm": "ln_1",
        **{f"attention.{name}": "attn.c_attn" for name in "qkv"},
        "attention.proj": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
    },
    defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    | dict.fromkeys(("resid_pdrop", "attn_pdrop"), 0.1),
    prefix="transformer.",
    layers="h",
    transposed=True,
)

_LLAMA_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "activation": "hidden_act",
    "tied_embeddings": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
    "rotary_base": "rope_theta",
    **dict.fromkeys(ROPE_SCALING_FIELDS, "rope_scaling"),
}
_LLAMA_FIXED: dict[str, Any] = {"position_embedding_type": "rope", "normalization": "RMSNorm"}
_LLAMA_FIXED |= {"hidden_dropout": 0.0, **dict.fromkeys(BIAS_FIELDS, False)}
_LLAMA_MODULES = {
    "embedding.word": "embed_tokens",
    "attention_norm": "input_layernorm",
    **{f"attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attention.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attention.proj": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "final_norm": "norm",
}


def _like_llama(
    architecture: str, activations: dict[str, str] = _GATED, **changes: dict[str, Any]
) -> ModelFamily:
    """A family, given by how it differs from a Llama with no biases. A key of None is removed."""
    keys = _LLAMA_KEYS | changes.get("keys", {})
    defaults = changes.get("defaults", {})
    return ModelFamily(
        architecture,
        {field: key for field, key in keys.items() if key},
        _LLAMA_FIXED | changes.get("fixed", {}),
        activations,
        _LLAMA_MODULES | changes.get("modules", {}),
        defaults and {"rms_norm_eps": 1e-6, "attention_dropout": 0.0} | defaults,
    )


_ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "projection_bias"), "attention_bias")
_ALL_BIASES = _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}
_PARTIAL_ROTARY = {"rotary_percent": "partial_rotary_factor"}
_MISTRAL = {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

MODEL_FAMILIES = {
    "gpt2": _GPT2,
    "llama": _like_llama(
        "LlamaForCausalLM", keys=_ALL_BIASES, defaults={"max_position_embeddings": 2048}
    ),
    "mistral": _like_llama("MistralForCausalLM", defaults=_MISTRAL),
    "qwen2": _like_llama("Qwen2ForCausalLM", fixed={"qkv_bias": True}, defaults=_QWEN),
    "qwen3": _like_llama(
        "Qwen3ForCausalLM",
        keys=_ATTENTION_BIAS,
        fixed={"qk_layernorm": True},
        defaults=_QWEN | {"head_dim": 128},
    ),
    "arcee": _like_llama("ArceeForCausalLM", _UNGATED, keys=_ALL_BIASES),
    "nemotron": _like_llama(
        "NemotronForCausalLM",
        _UNGATED,
        keys=_ALL_BIASES | _PARTIAL_ROTARY | {"norm_epsilon": "norm_eps"},
        fixed={"normalization": "LayerNorm", "apply_layernorm_1p": True},
    ),
    "phi3": _like_llama(
        "Phi3ForCausalLM",
        keys=_PARTIAL_ROTARY | dict.fromkeys(ROPE_SCALING_FIELDS),
        modules={f"attention.{name}": "self_attn.qkv_proj" for name in "qkv"}
        | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj"),
    ),
    "stablelm": _like_llama(
        "StableLmForCausalLM",
        keys=_PARTIAL_ROTARY
        | {"norm_epsilon": "layer_norm_eps", "qkv_bias": "use_qkv_bias", "kv_channels": None},
        fixed={"normalization": "LayerNorm"},
    ),
}
