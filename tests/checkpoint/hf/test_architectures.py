"""Export writes every option that changes the model into config.json, or refuses it by name."""

from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.checkpoint.hf.architectures import choose_target, config_json, export_notices
from megatron_lite.config import ModelConfig, RopeScaling, YarnScaling
from megatron_lite.errors import ConfigError
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.huggingface import describe
from tests.checkpoint.hf.exports import EXAMPLES


@dataclass(frozen=True)
class ModelWithNewOption(ModelConfig):
    logit_cap: float | None = None


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_an_option_that_no_table_lists_is_refused_unless_it_is_off(family):
    model = ModelWithNewOption(**vars(EXAMPLES[family]))
    assert choose_target(model, None).model_type == family
    with pytest.raises(ConfigError, match=r"has no --logit-cap 30\.0"):
        choose_target(replace(model, logit_cap=30.0), None)


@pytest.mark.parametrize("option", ["normalization", "position_embedding_type", "activation"])
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_a_new_choice_of_a_known_option_is_refused(family, option):
    with pytest.raises(ConfigError, match="no transformers architecture"):
        choose_target(replace(EXAMPLES[family], **{option: "novel"}), None)


_GAINS = st.sampled_from([0.0, 0.7, 1.0])
OPTIONS = {
    **dict.fromkeys(("qkv_bias", "mlp_bias", "tied_embeddings"), st.booleans()),
    "rope_scaling": st.just(RopeScaling()),
    "rotary_seq_len_interpolation_factor": st.just(2.0),
    "yarn": st.builds(
        YarnScaling,
        st.just(4.0),
        mscale=_GAINS,
        mscale_all_dim=_GAINS,
        round_to_int=st.booleans(),
        attention_factor=st.sampled_from([None, 0.9]),
    ),
    "window_size": st.none() | st.integers(0, 9),
    "window_attn_skip_freq": st.sampled_from([(), (0, 1), (1, 0)]),
    "softmax_scale": st.sampled_from([None, 0.25, 0.3]),
    "norm_epsilon": st.just(1e-3),
    "attention_dropout": st.just(0.25),
    "ffn_hidden_size": st.integers(1, 99),
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(MODEL_FAMILIES)),
    st.sets(st.sampled_from(sorted(OPTIONS)), max_size=3).flatmap(
        lambda names: st.fixed_dictionaries({name: OPTIONS[name] for name in names})
    ),
)
def test_an_exported_config_imports_as_the_same_model(family, changes):
    if family == "gpt2":
        changes = {k: v for k, v in changes.items() if not k.startswith(("rope", "rotary", "yarn"))}
    model, target = replace(EXAMPLES[family], vocab_size=11, hidden_dropout=0.0, **changes), None
    with suppress(ConfigError):
        target = choose_target(model, None)
    if target:
        imported = describe(config_json(target, {}), "exported")
        untracked = ("padded_vocab_size", "init_method_std", "embedding_init_method_std")
        assert replace(imported.model, **{k: getattr(model, k) for k in untracked}) == target.model
        assert not imported.unknown_keys


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt_oss", {"activation_func_clamp_value": 5.0}, "--activation-func-clamp-value 5.0"),
        ("qwen2_moe", {"window_attn_skip_freq": (1, 0)}, "--window-attn-skip-freq"),
        ("nemotron", {"rope_scaling": RopeScaling()}, "--use-rope-scaling"),
        ("llama", {"mtp_num_layers": 1}, "multi-token prediction is left out"),
    ],
)
def test_what_an_export_loses_is_announced(family, changes, named):
    plain, changed = EXAMPLES[family], replace(EXAMPLES[family], **changes)
    assert not list(export_notices(plain, choose_target(plain, None)))
    (notice,) = export_notices(changed, choose_target(changed, None))
    assert named in notice
