"""A Hub name stands for one commit, and a Hub error never passes for a missing file."""

import json
import os
import shutil
from functools import partial

import pytest

from megatron_lite import cli
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError, Error
from megatron_lite.formats import hub as client
from megatron_lite.formats.huggingface import read_generation_config
from tests.checkpoint.hf import digits
from tests.formats.mock_hub import NAME, serve, use_hub
from tests.support import launch

GENERATION = {"eos_token_id": [2, 0]}


@pytest.fixture
def model(tmp_path):
    digits.write_tokenizer(folder := tmp_path / "model")
    (folder / "config.json").write_text("{}")
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve() as hub:
        use_hub(hub.url, tmp_path / "hub-cache", monkeypatch.setattr)
        monkeypatch.setattr(client, "LISTING_RETRY_SECONDS", (0,))
        yield hub


def read_optional_files(warn=pytest.fail):
    source = client.with_listing(client.find_model("--flag", NAME), warn)
    tokenizer = load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=NAME))
    assert tokenizer.huggingface().chat_template == {"default": "plain", "tool_use": "tools"}
    return read_generation_config(source)


def test_a_passing_error_is_retried(hub, model):
    hub.commit(model)
    hub.faults = {"api": [429], "generation_config.json": [429] * 2, "chat_template.jinja": [503]}
    assert read_optional_files() == GENERATION


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("config.json", 429),
        ("generation_config.json", 429),
        ("generation_config.json", 403),
        ("tokenizer_config.json", 500),
        ("tokenizer.json", 503),
        ("additional_chat_templates/tool_use.jinja", 429),
    ],
)
def test_a_lasting_error_names_the_file_and_is_not_the_users_mistake(hub, model, name, status):
    hub.commit(model)
    hub.faults = {name: [status] * 100}
    with pytest.raises(Error, match=f"{name} of {NAME} .HTTP {status}") as raised:
        read_optional_files()
    assert raised.value.exit_code == 1


@pytest.mark.parametrize("listing_faults", [[], [429] * 100])
def test_a_file_that_the_hub_does_not_have_is_absent(hub, model, listing_faults):
    (model / "generation_config.json").unlink()
    hub.commit(model)
    hub.faults, warnings = {"api": list(listing_faults)}, []
    assert read_optional_files(warnings.append) == {}
    assert len(warnings) == bool(listing_faults)


def test_a_model_that_was_read_once_needs_no_hub(hub, model, monkeypatch):
    hub.commit(model)
    read_optional_files()
    hub.answer = lambda path: (429, {}, b"")
    assert read_optional_files() == GENERATION
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_optional_files() == GENERATION


def test_offline_a_cache_that_another_program_filled_is_used_with_a_warning(
    hub, model, tmp_path, monkeypatch
):
    hub.commit(model)
    read_optional_files()
    shutil.rmtree(next(tmp_path.glob("hub-cache/*/.megatron_lite")))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    warnings = []
    assert read_optional_files(warnings.append) == GENERATION
    assert "only the files in its cache" in warnings[0]


@pytest.mark.parametrize("name", ["team/typo", "./team/typo"])
def test_a_tokenizers_prefix_is_answered_with_its_file(hub, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "typo.model").touch()
    with pytest.raises(ConfigError, match=f"Did you mean {name}.model"):
        client.find_model("--tokenizer-model", name)


def test_an_unknown_name_is_the_users_mistake(hub):
    with pytest.raises(ConfigError, match="--flag team/typo: there is no such folder"):
        client.find_model("--flag", "team/typo")


def _on_a_node_of_its_own(url, argv):
    use_hub(url, f"hub-cache-{os.environ['RANK']}")
    return cli.main(argv)


@pytest.mark.slow
def test_all_ranks_read_one_commit_while_the_branch_moves(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits.write_chats()
    for name in ("first", "second"):
        digits.write_model(name)
        hub.commit(tmp_path / name)
    main = partial(_on_a_node_of_its_own, hub.url)
    flags = (digits.PLAN, "--train-iters 1 --pretrained-checkpoint", NAME)
    job = launch(*flags, command="sft", ranks=2, main=main)
    assert [name for revision, name in hub.requests if revision == "main"].count("config.json") > 1
    (commit,) = {revision for revision, name in hub.requests if name != "config.json"}
    assert f"{NAME} is read at commit {commit}" in job.output
    assert len(list(tmp_path.glob(f"hub-cache-*/*/snapshots/{commit}/model.safetensors"))) == 2


@pytest.mark.parametrize("on_the_hub", [True, False])
def test_a_model_without_a_tokenizer_is_named_as_it_was_given(hub, tmp_path, on_the_hub):
    (folder := tmp_path / "bare").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    hub.commit(folder)
    name = NAME if on_the_hub else str(folder)
    with pytest.raises(ConfigError, match=f"^{name} has no tokenizer.json or vocabulary file"):
        load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=name))
