"""A config.json gives the model that it describes, or an error that names the key."""

import codecs
from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.arguments.inherited import inherited_settings
from megatron_lite.config import CheckpointConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.huggingface import describe, model_config_from_hf, notices
from tests.checkpoint.fuzzing import mutated
from tests.checkpoint.models import FAMILIES, their_config
from tests.checkpoint.support import (
    copied,
    edited,
    hf_config_of,
)
from tests.support import tiny_config


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder for each family, with the config.json that transformers writes."""
    root = tmp_path_factory.mktemp("configs")
    for family in FAMILIES:
        their_config(family).save_pretrained(root / family)
    return root


def inherited(folder):
    return inherited_settings(CheckpointConfig(pretrained_checkpoint=str(folder)), False)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_the_older_spelling_is_the_same_model(models, family, type_key):
    new = hf_config_of(models / family)
    old = {key: value for key, value in deepcopy(new).items() if key != "rope_parameters"}
    rope, names = dict(new["rope_parameters"]), ("rope_theta", "partial_rotary_factor")
    if family == "gemma3":
        old["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        old["sliding_window_pattern"], rope = 2, dict(rope["full_attention"])
    spelled = ("rotary_emb_base", "rotary_pct") if family == "gpt_neox" else names
    old |= {key: rope.pop(name) for key, name in zip(spelled, names, strict=True) if name in rope}
    rope.pop("type", None)
    rope[type_key] = rope.pop("rope_type")
    old["rope_scaling"] = None if rope[type_key] == "default" else rope
    if "layer_types" not in FAMILIES[family][1]:
        old.pop("layer_types", None)
    assert describe(old, family).model == describe(new, family).model
    assert not describe(old, family).unknown_keys


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_transformers_class_is_followed_refused_or_known_to_be_harmless(family):
    complete = their_config(family).to_dict()
    for key in complete.keys() - {"model_type"}:
        with suppress(ConfigError):
            assert not describe(complete | {key: 7}, family).unknown_keys


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@pytest.mark.parametrize(
    ("family", "leftovers"),
    [
        ("gpt2", {"n_ctx": 1024, "task_specific_params": {"text-generation": {"max_length": 50}}}),
        ("llama3", {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 1}),
        ("llama3", {"transformers.js_config": {"dtype": "q4"}, "unsloth_fixed": True}),
        ("qwen2", {"use_mrope": False, "sliding_window": 32768, "max_window_layers": 1}),
        ("phi3", OWN_CODE | {"attention_bias": False, "original_max_position_embeddings": 64}),
        ("gpt_neox", {"attention_probs_dropout_prob": 0.1, "hidden_dropout_prob": 0.1}),
        ("gemma2", {"hidden_act": "gelu", "sliding_window_size": 5, "cache_implementation": "a"}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096}),
        ("deepseek_v3", OWN_CODE | {"ep_size": 1, "seq_aux": True, "aux_loss_alpha": 0.001}),
        (
            "deepseek_v3",
            {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        ),
    ],
)
def test_the_leftovers_of_published_configs_change_nothing(models, family, leftovers):
    written = hf_config_of(models / family)
    described = describe(written | leftovers, family)
    assert (described.model, described.unknown_keys) == (describe(written, family).model, {})


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama3", {"is_causal": False}, "is_causal = False"),
        ("llama3", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ("llama3", OWN_CODE | {"scale_emb": 12}, "scale_emb = 12 .* auto_map"),
        ("llama3", {"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type = 'dynamic'"),
        ("llama3", {"rope_parameters": {"full_attention": {}}}, "all layers must share"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "type = 'longrope'"),
        ("phi3", {"rope_scaling": {"type": "yarn"}}, "type = 'yarn'"),  # its old name for LongRoPE
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "must list 2 layers"),
        ("qwen3_long", {"use_sliding_window": False}, "use_sliding_window is not set"),
        ("stablelm", {"qk_layernorm": True}, "qk_layernorm = True"),
        ("gpt_neox", {"rope_theta": 5.0}, "rope_theta = 5.0"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ("granite", {"logits_scaling": 0}, "logits_scaling = 0"),
        ("olmoe", {"sliding_window": 8}, "sliding_window = 8"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("deepseek_v3", {"norm_topk_prob": None}, "norm_topk_prob = None"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads = 2"),
        ("deepseek_v3", {"n_group": 5}, "n_group = 5"),
        ("deepseek_v3", {"n_group": 6, "topk_group": 1}, "topk_group = 1"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0"),
    ],
)
def test_what_changes_the_maths_is_refused_by_name(models, family, changes, named):
    with pytest.raises(ConfigError, match=named):
        describe(hf_config_of(models / family) | changes, family)


def test_unknown_keys_and_a_dropout_that_is_not_adopted_draw_notices(models):
    written = hf_config_of(models / "phi3") | {"novel": False, "resid_pdrop": 0.1}
    written["rope_parameters"]["attn_factor"] = 0.9
    described = describe(written, "phi3")
    unknown, dropout = notices(described, tiny_config(described.model))
    assert "Phi3ForCausalLM: rope_parameters.attn_factor = 0.9, novel = False" in unknown
    assert "resid_pdrop = 0.1 is not adopted; --hidden-dropout" in dropout


def test_a_dry_run_gives_those_notices_too(models, tmp_path, capsys):
    folder = edited(models / "phi3", tmp_path, novel=2, resid_pdrop=0.1)
    flags = "--dry-run --seq-length 8 --micro-batch-size 1 --pretrained-checkpoint"
    assert cli.main(["pretrain", *flags.split(), str(folder)]) == 0
    output = capsys.readouterr().out
    assert "Phi3ForCausalLM: novel = 2" in output
    assert "resid_pdrop = 0.1 is not adopted" in output


def test_dropout_and_the_window_come_from_the_config(models, tmp_path):
    gpt2 = inherited(edited(models / "gpt2", tmp_path, attn_pdrop=0.3)).model
    assert (gpt2.hidden_dropout, gpt2.attention_dropout) == (0.1, 0.3)
    qwen2 = inherited(edited(models / "qwen2", tmp_path, sliding_window=64))
    assert (qwen2.model.hidden_dropout, qwen2.model.window_size) == (0, None)
    assert inherited(models / "mistral").model.window_size == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_key_is_refused_or_means_what_transformers_assumes(models, family):
    from transformers import AutoConfig

    written = hf_config_of(models / family)
    for key in written.keys() - {"model_type"}:
        without = {name: value for name, value in written.items() if name != key}
        with suppress(ConfigError):
            ours = model_config_from_hf(without, family)
            filled = AutoConfig.for_model(**deepcopy(without)).to_dict()
            assert ours == model_config_from_hf(filled, ""), key


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same_model(models, tmp_path, encoding):
    path = copied(models / "qwen3", tmp_path) / "config.json"
    path.write_bytes(codecs.encode(path.read_text().replace("\n", "\r\n"), encoding))
    assert inherited(path.parent).model == inherited(models / "qwen3").model


@given(st.sampled_from(list(FAMILIES)), st.data())
def test_any_config_gives_a_model_or_a_named_error(models, family, data):
    settings = mutated(hf_config_of(models / family), data)
    with suppress(ConfigError):
        if isinstance(settings, dict):
            assert model_config_from_hf(settings, family).kv_channels > 0
