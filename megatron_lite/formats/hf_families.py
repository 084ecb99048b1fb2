"""The transformers model families, as one table that both import and export read.

A family can express the ModelConfig fields in its `keys`. Any other field must have the value in
`fixed`, or else its default. So export refuses a new model option until it is entered here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.formats.hf_keys import (
    ROPE_SCALING_FIELDS,
    Aliased,
    Key,
    Named,
    Negated,
    Paired,
    Rotary,
    SparseLayers,
    Width,
)


@dataclass(frozen=True)
class ModelFamily:
    """How one `model_type` spells our model options and tensor names.

    `modules` maps our modules to theirs, and `tensors` our single tensors, where theirs is not the
    module's `.weight` or `.bias`. Those with the same target are fused. `{e}` is an expert's
    number; experts whose target has none are stacked along a first axis.
    """

    architecture: str  # the transformers class
    keys: dict[str, Key]  # by ModelConfig field
    fixed: dict[str, Any]  # ModelConfig field -> the architecture's value, where it has no key
    modules: dict[str, str]
    defaults: dict[str, Any]  # what transformers assumes for absent keys; empty if export-only
    tensors: dict[str, str] = field(default_factory=dict)
    other_spelling: dict[str, str] = field(default_factory=dict)  # of `tensors`; import reads both
    required: dict[str, Any] = field(default_factory=dict)  # config key -> the only value we follow
    window: tuple[str, ...] = ()  # the key of its sliding window, and then any that switch it on
    heads_divide_hidden_size: bool = False  # whether it insists on that even with a `head_dim`
    prefix: str = "model."
    layers: str = "layers"
    transposed: bool = False  # whether its linear layers store [in, out]


BIAS_FIELDS = ("qkv_bias", "projection_bias", "mlp_bias")
# Keys that say how a model was trained. A run does not adopt them: each has a RouterConfig field.
TRAINING_KEYS = {
    "router_aux_loss_coef": "moe_aux_loss_coeff",
    "router_jitter_noise": "moe_input_jitter_eps",
}

_GATED = {"silu": "swiglu", "swish": "swiglu"}
_UNGATED = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_UNGATED |= {"gelu": "gelu", "relu2": "squared_relu"}


def _as_keys(keys: Mapping[str, Key | str | None]) -> dict[str, Key]:
    return {name: Key(key) if isinstance(key, str) else key for name, key in keys.items() if key}


_GPT2_KEYS: dict[str, Key | str] = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "ffn_hidden_size": Width("n_inner", 4),
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
    "norm_epsilon": "layer_norm_epsilon",
    "activation": Named("activation_function", _UNGATED),
    "tied_embeddings": "tie_word_embeddings",
    "hidden_dropout": Paired("resid_pdrop", "embd_pdrop"),
    "attention_dropout": "attn_pdrop",
}
_GPT2 = ModelFamily(
    "GPT2LMHeadModel",
    _as_keys(_GPT2_KEYS),
    fixed=dict.fromkeys(BIAS_FIELDS, True),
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
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
    required={"scale_attn_weights": True}
    | dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
    prefix="transformer.",
    layers="h",
    transposed=True,
)

_PROJECTIONS = ("gate", "up", "down")
_LLAMA_KEYS: dict[str, Key | str] = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "activation": Named("hidden_act", _GATED),
    "tied_embeddings": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
    "rotary_base": Rotary("rope_theta"),
    **dict.fromkeys(ROPE_SCALING_FIELDS, Rotary("rope_scaling")),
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
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    "mlp.router": "mlp.gate",
    **{f"mlp.experts.{{e}}.{name}": f"mlp.experts.{{e}}.{name}_proj" for name in _PROJECTIONS},
    **{f"mlp.shared_expert.{name}": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "mlp.shared_gate": "mlp.shared_expert_gate",
    "final_norm": "norm",
}
# How transformers 5 holds experts in memory, and saves them without `save_original_format`.
_FUSED_EXPERTS = {
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.{e}.gate.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.{e}.up.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.{e}.down.weight": "mlp.experts.down_proj",
}


def _like_llama(architecture: str, **changes: Any) -> ModelFamily:
    """A family, given by how it differs from a Llama with no biases. A key of None is removed."""
    defaults = changes.pop("defaults", {})
    family = ModelFamily(
        architecture,
        _as_keys(_LLAMA_KEYS | changes.pop("keys", {})),
        _LLAMA_FIXED | changes.pop("fixed", {}),
        _LLAMA_MODULES | changes.pop("modules", {}),
        defaults and {"rms_norm_eps": 1e-6, "attention_dropout": 0.0} | defaults,
        other_spelling=_FUSED_EXPERTS,
    )
    return replace(family, **changes)


_ATTENTION_BIAS: dict[str, Any] = dict.fromkeys(("qkv_bias", "projection_bias"), "attention_bias")
_ALL_BIASES = _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}
_PLAIN_MLP = {"activation": Named("hidden_act", _UNGATED)}
_PARTIAL_ROTARY: dict[str, Any] = {"rotary_percent": "partial_rotary_factor"}
_WINDOW, _QWEN_WINDOW = ("sliding_window",), ("sliding_window", "use_sliding_window")
_MISTRAL = {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_EXPERTS: dict[str, Any] = {
    "num_experts": Aliased("num_experts", "num_local_experts"),
    "moe_ffn_hidden_size": "intermediate_size",
    "moe_router_topk": "num_experts_per_tok",
    # To renormalise the top k of a softmax is to take the softmax over those k.
    "moe_router_pre_softmax": Negated("norm_topk_prob"),
}
_QWEN_EXPERTS = _EXPERTS | {
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_layer_freq": SparseLayers("decoder_sparse_step", "mlp_only_layers"),
}

# Export takes the first that fits. Llama and Mixtral come before Qwen's families, because
# AutoTokenizer applies Qwen's splitting rules to any Qwen2 model.
MODEL_FAMILIES = {
    "gpt2": _GPT2,
    "llama": _like_llama(
        "LlamaForCausalLM",
        keys=_ALL_BIASES,
        defaults={"max_position_embeddings": 2048},
        heads_divide_hidden_size=True,
    ),
    "mistral": _like_llama("MistralForCausalLM", defaults=_MISTRAL, window=_WINDOW),
    "qwen2": _like_llama(
        "Qwen2ForCausalLM", fixed={"qkv_bias": True}, defaults=_QWEN, window=_QWEN_WINDOW
    ),
    "qwen3": _like_llama(
        "Qwen3ForCausalLM",
        keys=_ATTENTION_BIAS,
        fixed={"qk_layernorm": True},
        defaults=_QWEN | {"head_dim": 128},
        window=_QWEN_WINDOW,
    ),
    "arcee": _like_llama(
        "ArceeForCausalLM", keys=_ALL_BIASES | _PLAIN_MLP, heads_divide_hidden_size=True
    ),
    "nemotron": _like_llama(
        "NemotronForCausalLM",
        keys=_ALL_BIASES | _PLAIN_MLP | _PARTIAL_ROTARY | {"norm_epsilon": "norm_eps"},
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
    "mixtral": _like_llama(
        "MixtralForCausalLM",
        keys=_EXPERTS
        | {"num_experts": Aliased("num_local_experts", "num_experts")}
        | {"moe_router_pre_softmax": None},
        modules={
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.{e}.gate": "block_sparse_moe.experts.{e}.w1",
            "mlp.experts.{e}.up": "block_sparse_moe.experts.{e}.w3",
            "mlp.experts.{e}.down": "block_sparse_moe.experts.{e}.w2",
        },
        defaults=_MISTRAL
        | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        window=_WINDOW,
    ),
    "qwen2_moe": _like_llama(
        "Qwen2MoeForCausalLM",
        keys=_QWEN_EXPERTS
        | {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"}
        | {"qkv_bias": "qkv_bias", "kv_channels": None},
        fixed={"moe_shared_expert_gate": True},
        defaults=_QWEN
        | {"num_key_value_heads": 16, "qkv_bias": True}
        | {"num_experts": 60, "num_experts_per_tok": 4},
        window=_QWEN_WINDOW,
    ),
    "qwen3_moe": _like_llama(
        "Qwen3MoeForCausalLM",
        keys=_QWEN_EXPERTS | _ATTENTION_BIAS,
        fixed={"qk_layernorm": True},
        defaults=_QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
        window=_QWEN_WINDOW,
    ),
    "olmoe": _like_llama(
        "OlmoeForCausalLM",
        keys=_EXPERTS | _ATTENTION_BIAS | {"kv_channels": None},
        fixed={"qk_layernorm": True, "qk_layernorm_across_heads": True},
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"num_experts": 64, "num_experts_per_tok": 8},
        required={"clip_qkv": None},
        window=_WINDOW,
    ),
}
