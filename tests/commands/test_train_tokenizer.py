"""A trained tokenizer gives back any text, with the same ids in SentencePiece and transformers."""

import re
import sys
from pydoc_data.topics import topics

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.data.tokenizers.trained import STAND_IN
from tests.data.files import compressed_shards
from tests.data.sft.chats import assistant, user
from tests.support import words

TEXTS = [topics[name] for name in sorted(topics)[:12]]
PIECES = [*" \t\n\r\0\u2581\u2585\u0301\ufb01\ufeff\U0001f600", "    ", "the", "in", "<0x41>", "12"]
ANY_TEXT = st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8"))).map("".join)


def train(folder, *flags):
    source = compressed_shards(folder / "corpus", [{"text": text} for text in TEXTS])
    flags = ("--input", source, "--output-prefix", folder / "new" / "t", "--vocab-size 600", *flags)
    return cli.main(words("train-tokenizer", *flags))


def load(folder):
    path = str(folder / "new" / "t.model")
    return load_tokenizer(TokenizerConfig("GPTSentencePieceTokenizer", tokenizer_model=path))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """Ours, SentencePiece's own, and the export as transformers loads it."""
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    assert train(folder, "--chat-tokens") == 0
    load(folder).save_huggingface(folder / "hf")
    plain = sentencepiece.SentencePieceProcessor(str(folder / "new" / "t.model"))
    return load(folder), plain, AutoTokenizer.from_pretrained(folder / "hf")


@pytest.mark.slow
@given(text=ANY_TEXT.filter(lambda text: STAND_IN not in text))
@example(text="\n".join(TEXTS))
@example(text="  two  spaces <|im_end|> , here . \r\n")
def test_any_text_comes_back_with_the_same_ids_everywhere(forms, text):
    ours, plain, exported = forms
    (ids,) = ours.encode_batch([text])
    assert ids == plain.encode(text) == exported.encode(text)
    assert ours.decode(ids) == plain.decode(ids) == exported.decode(ids) == text


@pytest.mark.slow
def test_every_character_comes_back(forms):
    characters = (chr(n) for n in range(sys.maxunicode + 1) if not 0xD800 <= n < 0xE000)
    text = "".join(characters).replace(STAND_IN, "")
    assert forms[0].decode(forms[0].encode_long(text).tolist()) == text


@pytest.mark.slow
def test_chat_tokens_bring_chatml_and_are_left_out_unless_asked_for(forms, tmp_path):
    ours, _, exported = forms
    text = exported.apply_chat_template([user("a"), assistant("b")], tokenize=False)
    assert text == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    assert ours.encode_batch(["<|im_start|><|im_end|>"]) == [[3, 4]]
    assert (ours.vocab_size, len(exported), ours.eod) == (600, 600, exported.eos_token_id)
    assert train(tmp_path) == 0
    assert load(tmp_path).huggingface().chat_template is None
    assert len(load(tmp_path).encode_batch(["<|im_end|>"])[0]) > 1


@pytest.mark.slow
def test_a_seed_gives_the_same_file(tmp_path, capsys):
    def model(seed):
        assert train(tmp_path, f"--sample-characters 10000 --seed {seed}") == 0
        return (tmp_path / "new" / "t.model").read_bytes()

    assert model(1) == model(1) != model(2)
    assert f"of the {sum(map(len, TEXTS)):,} characters of 4 files" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("size", [262, 100_000])
def test_a_size_that_cannot_be_met_is_answered_with_one_that_can(size, tmp_path, capsys):
    assert train(tmp_path, "--chat-tokens --vocab-size", size) == 2
    assert not list((tmp_path / "new").iterdir())
    (advised,) = re.findall(r"give at \w+ (\d+)", capsys.readouterr().err)
    assert train(tmp_path, "--chat-tokens --vocab-size", advised) == 0


def test_mistakes_in_input_and_output_are_named(tmp_path, capsys):
    (blank := tmp_path / "blank.jsonl").write_text('{"text": " "}')
    for flags, message in [
        (("--input", blank), "--input has no text under 'text'"),
        (("--json-keys body",), "part-0.jsonl.gz:1: the record has no 'body'"),
        (("--output-prefix", blank / "t"), "t.model cannot be written"),
        (("--output-prefix", f"{tmp_path}/"), "lacks the file's name"),
    ]:
        assert train(tmp_path, *flags) == 2
        assert message in capsys.readouterr().err
