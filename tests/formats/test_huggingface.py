"""A config.json gives the model that it describes, or an error that names the key."""

import codecs
from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.inherited import inherited_settings
from megatron_lite.config import CheckpointConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.huggingface import model_config_from_hf
from tests.checkpoint.fuzzing import mutated
from tests.checkpoint.models import FAMILIES, their_config
from tests.checkpoint.support import (
    copied,
    edited,
    hf_config_of,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder for each family, with the config.json that transformers writes."""
    root = tmp_path_factory.mktemp("configs")
    for family in FAMILIES:
        their_config(family).save_pretrained(root / family)
    return root


def inherited(folder):
    return inherited_settings(CheckpointConfig(pretrained_checkpoint=str(folder)), False)


@pytest.mark.parametrize(("family", "key"), [("llama3", "rope_type"), ("llama2", "type")])
def test_the_older_spelling_of_rotary_settings_is_the_same_model(models, tmp_path, family, key):
    rope = hf_config_of(models / family)["rope_parameters"]
    theta, rope[key] = rope.pop("rope_theta"), rope.pop("rope_type")
    old = edited(
        models / family, tmp_path, rope_parameters=None, rope_theta=theta, rope_scaling=rope
    )
    assert inherited(old).model == inherited(models / family).model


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
