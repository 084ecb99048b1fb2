"""A folder's tokenizer.json is used as it is, and written again with only our tokens added."""

import json
from dataclasses import replace

import pytest

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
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
