"""A folder's tokenizer.json is used as it is, and written again with only our tokens added."""

import json
from dataclasses import replace

import pytest
from tokenizers import processors

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.data.vocab_size import local_vocab_size
from megatron_lite.errors import ConfigError
from tests.checkpoint.hf import digits


def config_of(folder):
    return TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(folder))


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def test_the_ids_are_those_of_the_file_and_the_special_tokens_those_of_the_class(tmp_path):
    from transformers import AutoTokenizer

    expected = digits.write_tokenizer(tmp_path).encode(digits.TEXT).ids
    assert AutoTokenizer.from_pretrained(tmp_path).encode(digits.TEXT) != expected
    tokenizer = load_tokenizer(config_of(tmp_path))
    assert tokenizer.encode_batch([digits.TEXT]) == [expected]
    tokenizer.save_huggingface(tmp_path / "out")
    again = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again.encode(digits.TEXT) == expected
    assert (again.bos_token, again.eos_token) == ("<|endoftext|>", "<|im_end|>")
    assert (tmp_path / "out/tokenizer.json").read_text() == (
        tmp_path / "tokenizer.json"
    ).read_text()


def test_added_tokens_are_the_only_edit(tmp_path):
    size = digits.write_tokenizer(tmp_path).get_vocab_size()
    config = replace(config_of(tmp_path), add_special_tokens=("<|im_end|>", "<|tool|>"))
    tokenizer = load_tokenizer(config)
    tokenizer.save_huggingface(tmp_path / "out")
    before, after = (json.loads((tmp_path / f / "tokenizer.json").read_text()) for f in ("", "out"))
    new = after["added_tokens"].pop()
    assert (new["id"], new["content"], new["special"]) == (size, "<|tool|>", True)
    assert after == before
    assert load_tokenizer(config_of(tmp_path / "out")).fingerprint == tokenizer.fingerprint


def test_named_templates_travel(tmp_path):
    digits.write_tokenizer(tmp_path)
    named = [{"name": name, "template": f"the {name} one"} for name in ("default", "tool_use")]
    edit(tmp_path / "tokenizer_config.json", lambda settings: settings.update(chat_template=named))
    load_tokenizer(config_of(tmp_path)).save_huggingface(tmp_path / "out")
    templates = load_tokenizer(config_of(tmp_path / "out")).huggingface().chat_template
    assert templates == {"default": "the default one", "tool_use": "the tool_use one"}


@pytest.mark.parametrize(
    "change",
    [
        lambda rules: rules["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False),
        lambda rules: rules["model"]["merges"].pop(0),
        lambda rules: rules["added_tokens"][1].update(lstrip=True),
        lambda rules: rules.update(
            normalizer={"type": "Replace", "pattern": {"String": "q"}, "content": "k"}
        ),
    ],
)
def test_the_fingerprint_covers_rules_that_no_probe_text_shows(change, tmp_path):
    digits.write_tokenizer(tmp_path)
    before = load_tokenizer(config_of(tmp_path))
    edit(tmp_path / "tokenizer.json", change)
    after = load_tokenizer(config_of(tmp_path))
    assert after.short_fingerprint == before.short_fingerprint
    assert after.fingerprint != before.fingerprint


def bare_file(folder, encoding="utf-8"):
    """A tokenizer.json under another name, which puts a BOS before each text."""
    backend = digits.write_tokenizer(folder)
    bos = ("<|endoftext|>", backend.token_to_id("<|endoftext|>"))
    backend.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    (folder / "mine.json").write_text(backend.to_str(), encoding)
    return backend, config_of(folder / "mine.json")


@pytest.mark.parametrize(("eos", "encoding"), [("<|im_end|>", "utf-8-sig"), ("Z", "utf-16")])
def test_a_bare_file_takes_its_eos_from_the_flag_and_keeps_it_when_saved(eos, encoding, tmp_path):
    backend, config = bare_file(tmp_path, encoding)
    tokenizer = load_tokenizer(config := replace(config, eos_token=eos))
    assert tokenizer.eod == backend.token_to_id(eos)
    assert tokenizer.encode_batch([digits.TEXT]) == [backend.encode(digits.TEXT).ids]
    assert local_vocab_size(config) == tokenizer.vocab_size == backend.get_vocab_size()
    assert tokenizer.save(tmp_path / "out").eos_token is None
    again = load_tokenizer(config_of(tmp_path / "out"))
    assert again.fingerprint == tokenizer.fingerprint
    assert again.huggingface().bos_token == "<|endoftext|>"


def test_the_flag_overrides_a_folders_eos(tmp_path):
    backend = digits.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(replace(config_of(tmp_path), eos_token="<|endoftext|>"))
    tokenizer.save(tmp_path / "out")
    assert load_tokenizer(config_of(tmp_path / "out")).eod == backend.token_to_id("<|endoftext|>")


@pytest.mark.parametrize(
    ("name", "eos", "message"),
    [
        ("mine.json", None, r"name it with --eos-token TOKEN, or give its folder.*<\|im_end\|>"),
        ("mine.json", "</s>", r"--eos-token '</s>' is not a token of .*<\|im_end\|>"),
        ("tokenizer_config.json", "</s>", "is not a tokenizer.json"),
        ("absent.json", "</s>", "absent.json cannot be read"),
    ],
)
def test_a_mistake_with_a_bare_file_is_named(name, eos, message, tmp_path):
    bare_file(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_tokenizer(replace(config_of(tmp_path / name), eos_token=eos))
