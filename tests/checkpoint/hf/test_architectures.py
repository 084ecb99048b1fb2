"""Export writes every option that changes the model into config.json, or refuses it by name."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.checkpoint.hf.architectures import choose_target, config_json
from megatron_lite.config import ModelConfig, RopeScaling
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.huggingface import model_config_from_hf
from tests.support import GPT, LLAMA, SPARSE

EXAMPLES = {
    "gpt2": GPT,
    "llama": LLAMA,
    "mistral": replace(LLAMA, num_attention_heads=6),
    "qwen2": replace(LLAMA, num_attention_heads=6, qkv_bias=True),
    "qwen3": replace(LLAMA, qk_layernorm=True),
    "arcee": replace(LLAMA, activation="gelu"),
    "nemotron": replace(GPT, position_embedding_type="rope"),
    "phi3": replace(LLAMA, rotary_percent=0.5),
    "stablelm": replace(LLAMA, normalization="LayerNorm"),
    "mixtral": SPARSE,
    "qwen2_moe": replace(SPARSE, qkv_bias=True, moe_layer_freq=(1, 0)),
    "qwen3_moe": replace(SPARSE, qk_layernorm=True, moe_router_pre_softmax=True),
    "olmoe": replace(SPARSE, qk_layernorm=True, qk_layernorm_across_heads=True),
}


@dataclass(frozen=True)
class ModelWithNewOption(ModelConfig):
    logit_cap: float | None = None


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_an_option_that_no_table_lists_is_refused_unless_it_is_off(family):
    model = ModelWithNewOption(**asdict(EXAMPLES[family]))
    assert choose_target(model, None).model_type == family
    with pytest.raises(ConfigError, match=r"has no --logit-cap 30\.0"):
        choose_target(replace(model, logit_cap=30.0), None)


@pytest.mark.parametrize("option", ["normalization", "position_embedding_type", "activation"])
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_a_new_choice_of_a_known_option_is_refused(family, option):
    with pytest.raises(ConfigError, match="no transformers architecture"):
        choose_target(replace(EXAMPLES[family], **{option: "novel"}), None)


@given(
    st.sampled_from([name for name, family in MODEL_FAMILIES.items() if family.defaults]),
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("qkv_bias", "mlp_bias", "tied_embeddings"), st.booleans()),
            "rope_scaling": st.just(RopeScaling()),
            "rotary_seq_len_interpolation_factor": st.just(2.0),
            "norm_epsilon": st.just(1e-3),
            "attention_dropout": st.just(0.25),
            "ffn_hidden_size": st.integers(1, 99),
        },
    ),
)
def test_an_exported_config_imports_as_the_same_model(family, changes):
    if family == "gpt2":
        changes = {k: v for k, v in changes.items() if not k.startswith(("rope", "rotary"))}
    model, target = replace(EXAMPLES[family], vocab_size=11, hidden_dropout=0.0, **changes), None
    with suppress(ConfigError):
        target = choose_target(model, None)
    if target:
        imported = model_config_from_hf(config_json(target, {}), "exported")
        untracked = ("padded_vocab_size", "init_method_std", "embedding_init_method_std")
        assert replace(imported, **{k: getattr(model, k) for k in untracked}) == target.model
