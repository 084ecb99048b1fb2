"""Streamed pieces are whole characters, and add up to the text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from megatron_lite.generation.detokenizer import Detokenizer


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merge = ("Ġ", "æ")  # a space, and the first byte of 日
    vocabulary = {token: n for n, token in enumerate([*alphabet, "".join(merge)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [merge]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def like_llama_2():
    """It has byte fallback, and its decoder drops the space that starts a text."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize("tokenizer", [byte_level(), like_llama_2()], ids=["bytes", "llama 2"])
@settings(max_examples=60)
@given(text=st.text("a é日🙂\n", max_size=12), prompt=st.sampled_from(["", "a", "日"]))
def test_the_pieces_continue_the_prompt(tokenizer, text, prompt):
    context, ids = tokenizer.encode(prompt).ids, tokenizer.encode(prompt + text).ids
    detokenizer = Detokenizer(tokenizer.decode, context)
    assert "".join(map(detokenizer.add, ids[len(context) :])) == text
    assert detokenizer.rest() == ""


def test_a_character_that_is_cut_short_shows_at_the_end():
    tokenizer = byte_level()
    detokenizer = Detokenizer(tokenizer.decode, [])
    assert list(map(detokenizer.add, tokenizer.encode("a🙂").ids[:-1])) == ["a", "", "", ""]
    assert detokenizer.rest() == "\ufffd"
