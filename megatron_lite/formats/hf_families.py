"""The transformers model families, as one table that both import and export read.

A family can express the ModelConfig fields in its `keys`. Any other field must have the value in
`fixed`, or else its default. So export refuses a new model option until it is entered here.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats import hf_layers
from megatron_lite.formats.hf_keys import (
    GROUP_FIELDS,
    Aliased,
    ExpertGroups,
    Key,
    Named,
    Negated,
    Nullable,
    Paired,
    Positive,
    Repeated,
    SharedExperts,
    SoftmaxScale,
    Width,
)
from megatron_lite.formats.hf_layers import (
    WINDOW_FIELDS,
    FirstDenseLayers,
    RopeLayers,
    SparseLayers,
    Window,
)
from megatron_lite.formats.hf_reader import ConfigReader
from megatron_lite.formats.hf_rotary import ROPE_SCALING_FIELDS, Rotary

LM_HEAD = "lm_head.weight"
_Formula = Callable[[dict[str, Any]], Any]  # of the ModelConfig fields, by name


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
    defaults: dict[str, Any]  # what transformers assumes for absent keys
    derived: dict[str, _Formula] = field(default_factory=dict)  # as `fixed`, but from other fields
    required: dict[str, Any] = field(default_factory=dict)  # config key -> the only value we follow
    implied: dict[str, _Formula] = field(default_factory=dict)  # as `required`; export writes them
    unused: tuple[str, ...] = ()  # keys of its published configs that change nothing
    mtp_keys: tuple[str, ...] = ()  # those that count its multi-token prediction modules
    fixed_in_version_4: dict[str, Any] = field(default_factory=dict)  # keys that only 5 follows
    heads_divide_hidden_size: bool = False  # whether it insists on that even with a `head_dim`
    tensors: dict[str, str] = field(default_factory=dict)
    other_spelling: dict[str, str] = field(default_factory=dict)  # of `tensors`; import reads both
    transposed: tuple[str, ...] = ()  # its modules or tensors whose matrices are [in, out]
    # Those whose fused parts take turns, a row or a head at a time.
    interleaved: dict[str, Literal["row", "head"]] = field(default_factory=dict)
    prefix: str = "model."
    layers: str = "layers"
    lm_head: str = LM_HEAD


BIAS_FIELDS = ("qkv_bias", "projection_bias", "mlp_bias")

_GELUS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_UNGATED = _GELUS | {"gelu": "gelu", "relu2": "squared_relu"}
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "quick_gelu": "quick_geglu"}
_GATED |= dict.fromkeys(reversed(_GELUS), "geglu_tanh")


def _as_keys(keys: Mapping[str, Key | str | None]) -> dict[str, Key]:
    return {name: Key(key) if isinstance(key, str) else key for name, key in keys.items() if key}


_GPT2_KEYS: dict[str, Key | str] = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "ffn_hidden_size": Width("n_inner", 4),
    "max_position_embeddings": Repeated("n_positions", "n_ctx"),  # llama.cpp needs n_ctx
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
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
    | {"activation_function": "gelu_new"},
    required={"scale_attn_weights": True}
    | dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
    unused=("n_ctx", "reorder_and_upcast_attn"),
    transposed=("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
    prefix="transformer.",
    layers="h",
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
}
_LLAMA_FIXED: dict[str, Any] = {"position_embedding_type": "rope", "normalization": "RMSNorm"}
_LLAMA_FIXED |= {"hidden_dropout": 0.0, **dict.fromkeys(BIAS_FIELDS, False)}
_LLAMA_DEFAULTS: dict[str, Any] = {"rms_norm_eps": 1e-6, "attention_dropout": 0.0}
_LLAMA_DEFAULTS |= {"hidden_act": "silu", "rope_theta": 1e4}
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
    """A family, given by how it differs from a Llama with no biases. A key of None is removed.

    `window` and `rotary` are the keys that each stand for several fields.
    """
    rotary = changes.pop("rotary", Rotary("rope_theta"))
    keys = _LLAMA_KEYS | changes.pop("keys", {})
    keys |= dict.fromkeys(WINDOW_FIELDS, changes.pop("window", None))
    family = ModelFamily(
        architecture,
        _as_keys(keys | dict.fromkeys(rotary.fields, rotary)),
        _LLAMA_FIXED | changes.pop("fixed", {}),
        _LLAMA_MODULES | changes.pop("modules", {}),
        _LLAMA_DEFAULTS | changes.pop("defaults"),
        other_spelling=_FUSED_EXPERTS,
    )
    return replace(family, **changes)


_ATTENTION_BIAS: dict[str, Any] = dict.fromkeys(("qkv_bias", "projection_bias"), "attention_bias")
_ALL_BIASES = _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}
_PLAIN_MLP = {"activation": Named("hidden_act", _UNGATED)}
_PARTIAL_ROTARY = Rotary("rope_theta", percent="partial_rotary_factor")
_NO_ROPE_SCALING = dict.fromkeys(ROPE_SCALING_FIELDS)
_ACROSS_HEADS = {"qk_layernorm": True, "qk_layernorm_across_heads": True}
_ONE_WINDOW = Window("sliding_window", has_layer_types=False)
_QWEN_WINDOW = Window("sliding_window", "use_sliding_window", hf_layers.last_layers)
_MISTRAL = {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_EXPERTS: dict[str, Any] = {
    "num_experts": Aliased("num_experts", "num_local_experts"),
    "moe_ffn_hidden_size": "intermediate_size",
    "moe_router_topk": "num_experts_per_tok",
    # To renormalise the top k of a softmax is to take the softmax over those k.
    "moe_router_pre_softmax": Negated("norm_topk_prob"),
}
_MIXTRAL_EXPERTS = _EXPERTS | {
    "num_experts": Aliased("num_local_experts", "num_experts"),
    "moe_router_pre_softmax": None,
}
_QWEN_EXPERTS = _EXPERTS | {
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_layer_freq": SparseLayers("decoder_sparse_step", "mlp_only_layers"),
}
_POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}

_GEMMA_KEYS = _ATTENTION_BIAS | {
    "activation": Named("hidden_activation", _GATED),
    "softmax_scale": SoftmaxScale("query_pre_attn_scalar", inverse_root=True),
    "final_logit_softcapping": Nullable("final_logit_softcapping"),
}
_GEMMA_FIXED = {"norm_placement": "sandwich", "apply_layernorm_1p": True}
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA: dict[str, Any] = {
    "modules": _POST_NORMS | {"mlp_norm": "pre_feedforward_layernorm"},
    "derived": {"embedding_multiplier": lambda model: math.sqrt(model["hidden_size"])},
    "unused": ("hidden_act", "sliding_window_size", "sliding_window_pattern"),
    "heads_divide_hidden_size": True,
}

_GPT_NEOX = _like_llama(
    "GPTNeoXForCausalLM",
    keys=_ATTENTION_BIAS
    | _PLAIN_MLP
    | {"num_query_groups": None, "kv_channels": None, "norm_epsilon": "layer_norm_eps"}
    | {"parallel_residual": "use_parallel_residual", "hidden_dropout": "hidden_dropout"},
    rotary=Rotary("rotary_emb_base", percent="rotary_pct"),
    fixed={"normalization": "LayerNorm", "mlp_bias": True},
    modules={
        "embedding.word": "embed_in",
        **{f"attention.{name}": "attention.query_key_value" for name in "qkv"},
        "attention.proj": "attention.dense",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
    },
    defaults={"max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "hidden_act": "gelu"}
    | {"attention_bias": True, "use_parallel_residual": True, "hidden_dropout": 0.0}
    | {"rotary_emb_base": 1e4, "rotary_pct": 0.25, "rope_theta": None},
    unused=("attention_probs_dropout_prob", "hidden_dropout_prob"),
    interleaved={"attention.query_key_value": "head"},
    prefix="gpt_neox.",
    lm_head="embed_out.weight",
)

_DEEPSEEK_V3 = _like_llama(
    "DeepseekV3ForCausalLM",
    keys=_ATTENTION_BIAS
    | {
        "num_query_groups": None,
        "kv_channels": None,
        "q_lora_rank": Nullable("q_lora_rank"),
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
        "rotary_interleaved": "rope_interleave",
        "num_experts": Aliased("n_routed_experts", "num_local_experts"),
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "moe_layer_freq": FirstDenseLayers("first_k_dense_replace"),
        "moe_router_topk": "num_experts_per_tok",
        "moe_router_topk_scaling_factor": Positive("routed_scaling_factor", neutral=1.0),
        "moe_shared_expert_intermediate_size": SharedExperts("n_shared_experts"),
    }
    | dict.fromkeys(GROUP_FIELDS, ExpertGroups("n_group", "topk_group")),
    fixed={"multi_latent_attention": True, "qk_layernorm": True}
    | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    derived={
        "kv_channels": lambda model: model["qk_head_dim"] + model["qk_pos_emb_head_dim"],
        "latent_norm_epsilon": lambda model: None if model["norm_epsilon"] == 1e-6 else 1e-6,
    },
    modules={
        "attention.q_down": "self_attn.q_a_proj",
        "attention.q_norm": "self_attn.q_a_layernorm",
        "attention.q_up": "self_attn.q_b_proj",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
        **{f"mlp.shared_expert.{name}": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
        **{f"mtp.{name}": name for name in ("enorm", "hnorm", "eh_proj")},
        "mtp.final_norm": "shared_head.norm",
    },
    tensors={"mlp.router.expert_bias": "mlp.gate.e_score_correction_bias"},
    defaults={"max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": True}
    | {"first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8, "topk_group": 4}
    | {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "num_nextn_predict_layers": 1},
    # DeepSeek's own code reads these, and transformers assumes these values.
    required={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    implied={
        "num_key_value_heads": lambda model: model["num_attention_heads"],
        "head_dim": lambda model: model["qk_pos_emb_head_dim"],
        "qk_head_dim": lambda model: model["kv_channels"],
        "norm_topk_prob": lambda model: model["moe_router_topk"] > 1,
    },
    unused=("ep_size", "seq_aux"),
    mtp_keys=("num_nextn_predict_layers", "num_mtp_layers"),
)

_GPT_OSS = _like_llama(
    "GptOssForCausalLM",
    keys=_ATTENTION_BIAS
    | _MIXTRAL_EXPERTS
    | {"activation": None, "activation_func_clamp_value": Positive("swiglu_limit")},
    window=Window("sliding_window", rule=hf_layers.even_layers),
    fixed={"activation": "quick_geglu", "glu_linear_offset": 1.0, "mlp_bias": True}
    | {"softmax_type": "learnable"},
    modules={"mlp.router": "mlp.router"},
    tensors={"attention.softmax_offset": "self_attn.sinks"}
    | {
        f"mlp.experts.{{e}}.{ours}.{kind}": f"mlp.experts.{theirs}_proj{suffix}"
        for ours, theirs in (("gate", "gate_up"), ("up", "gate_up"), ("down", "down"))
        for kind, suffix in (("weight", ""), ("bias", "_bias"))
    },
    defaults={"max_position_embeddings": 2**17, "rms_norm_eps": 1e-5, "attention_bias": True}
    | {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "swiglu_limit": 7.0}
    | {"rope_theta": 150_000.0}
    | {
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
        | {"original_max_position_embeddings": 4096}
    },
    required={"swiglu_alpha": 1.702},
    unused=("hidden_act", "initial_context_length", "experts_per_token"),
    fixed_in_version_4={"activation_func_clamp_value": 7.0},
    other_spelling={},
    transposed=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    interleaved=dict.fromkeys(("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"), "row"),
)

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
    # With `layer_types`, transformers loads a Mistral as a Ministral.
    "mistral": _like_llama(
        "MistralForCausalLM", window=Window("sliding_window"), defaults=_MISTRAL
    ),
    "qwen2": _like_llama(
        "Qwen2ForCausalLM", window=_QWEN_WINDOW, fixed={"qkv_bias": True}, defaults=_QWEN
    ),
    "qwen3": _like_llama(
        "Qwen3ForCausalLM",
        keys=_ATTENTION_BIAS,
        window=_QWEN_WINDOW,
        fixed={"qk_layernorm": True},
        defaults=_QWEN | {"head_dim": 128},
    ),
    "arcee": _like_llama(
        "ArceeForCausalLM",
        keys=_ALL_BIASES | _PLAIN_MLP,
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "hidden_act": "relu2"},
        heads_divide_hidden_size=True,
    ),
    "nemotron": _like_llama(
        "NemotronForCausalLM",
        keys=_ALL_BIASES | _PLAIN_MLP | {"norm_epsilon": "norm_eps"},
        rotary=_PARTIAL_ROTARY,
        fixed={"normalization": "LayerNorm", "apply_layernorm_1p": True},
        defaults={"max_position_embeddings": 4096, "norm_eps": 1e-5, "hidden_act": "relu2"}
        | {"partial_rotary_factor": 0.5},
        unused=("kv_channels",),
        fixed_in_version_4=_NO_ROPE_SCALING,
    ),
    "phi3": _like_llama(
        "Phi3ForCausalLM",
        window=_ONE_WINDOW,
        rotary=replace(_PARTIAL_ROTARY, has_scaling=False),
        modules={f"attention.{name}": "self_attn.qkv_proj" for name in "qkv"}
        | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj"),
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "stablelm": _like_llama(
        "StableLmForCausalLM",
        keys={"norm_epsilon": "layer_norm_eps", "qkv_bias": "use_qkv_bias", "kv_channels": None}
        | {"parallel_residual": "use_parallel_residual"},
        rotary=_PARTIAL_ROTARY,
        fixed={"normalization": "LayerNorm"},
        defaults={"max_position_embeddings": 4096, "layer_norm_eps": 1e-5}
        | {"num_key_value_heads": 32, "partial_rotary_factor": 0.25},
        derived={"parallel_residual_shared_norm": lambda model: model["parallel_residual"]},
        required={"qk_layernorm": False},  # which would have gains for each head
    ),
    "gpt_neox": _GPT_NEOX,
    "granite": _like_llama(
        "GraniteForCausalLM",
        keys=_ALL_BIASES
        | {name: Positive(name) for name in ("embedding_multiplier", "residual_multiplier")}
        | {"logits_divisor": Positive("logits_scaling")}
        | {"softmax_scale": SoftmaxScale("attention_multiplier")},
        defaults={"max_position_embeddings": 2048, "logits_scaling": 1.0}
        | {f"{name}_multiplier": 1.0 for name in ("embedding", "residual", "attention")},
    ),
    "smollm3": _like_llama(
        "SmolLM3ForCausalLM",
        keys=_ALL_BIASES | {"no_rope_freq": RopeLayers("no_rope_layers", "no_rope_layer_interval")},
        window=replace(_QWEN_WINDOW, rule=hf_layers.layers_without_rope),
        defaults={"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
        | {"tie_word_embeddings": True},
        unused=("no_rope_layer_interval",),
    ),
    "olmo2": _like_llama(
        "Olmo2ForCausalLM",
        keys=_ATTENTION_BIAS,
        fixed=_ACROSS_HEADS | {"norm_placement": "post"},
        modules=_POST_NORMS,
        defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
        fixed_in_version_4=_NO_ROPE_SCALING,
    ),
    "gemma2": _like_llama(
        "Gemma2ForCausalLM",
        keys=_GEMMA_KEYS | {"attn_logit_softcapping": Nullable("attn_logit_softcapping")},
        window=Window("sliding_window", rule=hf_layers.even_layers),
        fixed=_GEMMA_FIXED,
        defaults=_GEMMA_DEFAULTS
        | {"vocab_size": 256_000, "max_position_embeddings": 8192}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        required={"use_bidirectional_attention": False},
        **_GEMMA,
    ),
    "gemma3_text": _like_llama(
        "Gemma3ForCausalLM",
        keys=_GEMMA_KEYS,
        window=Window("sliding_window", rule=hf_layers.all_but_every_nth),
        rotary=Rotary("rope_theta", window_base="rope_local_base_freq"),
        fixed=_GEMMA_FIXED | {"qk_layernorm": True},
        defaults=_GEMMA_DEFAULTS
        | {"vocab_size": 262_208, "max_position_embeddings": 2**17}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        # transformers stores this family's cap on attention's scores, but never applies it.
        required={"use_bidirectional_attention": False, "attn_logit_softcapping": None},
        **_GEMMA,
    ),
    "mixtral": _like_llama(
        "MixtralForCausalLM",
        keys=_MIXTRAL_EXPERTS,
        window=_ONE_WINDOW,
        modules={
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.{e}.gate": "block_sparse_moe.experts.{e}.w1",
            "mlp.experts.{e}.up": "block_sparse_moe.experts.{e}.w3",
            "mlp.experts.{e}.down": "block_sparse_moe.experts.{e}.w2",
        },
        defaults=_MISTRAL
        | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2_moe": _like_llama(
        "Qwen2MoeForCausalLM",
        keys=_QWEN_EXPERTS
        | {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"}
        | {"qkv_bias": "qkv_bias", "kv_channels": None},
        window=replace(_QWEN_WINDOW, rule=hf_layers.early_even_layers),
        fixed={"moe_shared_expert_gate": True},
        defaults=_QWEN
        | {"num_key_value_heads": 16, "qkv_bias": True}
        | {"num_experts": 60, "num_experts_per_tok": 4},
        fixed_in_version_4={"window_attn_skip_freq": ()},
    ),
    "qwen3_moe": _like_llama(
        "Qwen3MoeForCausalLM",
        keys=_QWEN_EXPERTS | _ATTENTION_BIAS,
        window=replace(_ONE_WINDOW, switch="use_sliding_window"),
        fixed={"qk_layernorm": True},
        defaults=_QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    ),
    "olmoe": _like_llama(
        "OlmoeForCausalLM",
        keys=_EXPERTS | _ATTENTION_BIAS | {"kv_channels": None},
        fixed=_ACROSS_HEADS,
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"num_experts": 64, "num_experts_per_tok": 8},
        # transformers applies a window to this family only under flash attention.
        required={"clip_qkv": None, "sliding_window": None},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "gpt_oss": _GPT_OSS,
}


def with_original_window(model: ModelConfig, hf_config: dict[str, Any]) -> ModelConfig:
    """The model with the window of the config.json that it descends from, if it lacks that."""
    family = MODEL_FAMILIES.get(str(hf_config.get("model_type")))
    if model.window_size is None and family and "window_size" in family.keys:
        config, key = ConfigReader(hf_config, "", family.defaults), family.keys["window_size"]
        with suppress(ConfigError):  # transformers would find no window in it either
            return replace(model, **{f: key.read(config, f, vars(model)) for f in WINDOW_FIELDS})
    return model
