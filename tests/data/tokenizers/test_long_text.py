"""A text that is tokenized in windows gets the ids of the whole, whatever the tokenizer."""

import random
from pydoc_data.topics import topics

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.preprocess import DocumentEncoder
from megatron_lite.data.records import Record
from megatron_lite.data.tokenizers import load_tokenizer, long_text
from megatron_lite.data.tokenizers.long_text import WINDOW

PROSE = topics["assignment"] + topics["specialnames"][:20_000]
RUNS = ["a", " ", "\n", "ab", "1234567", "\u65e5\u672c", "\U0001f600", "<s>", "e\u0301", " x"]
LINES = [*filter(None, PROSE.splitlines()), *(run * 40 for run in RUNS[:5] * 20)]
KINDS = ["byte-level", "threes", "unsplit", "unigram", "wordpiece", "sp-bpe", "sp-unigram"]


def fast_tokenizer(kind, folder):
    options = {"vocab_size": 500, "special_tokens": ["<s>", "</s>", "<u>"], "show_progress": False}
    backend, trainer = Tokenizer(models.BPE(unk_token="<u>")), trainers.BpeTrainer(**options)
    if kind == "unigram":
        backend = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="<u>", **options)
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<u>"))
        trainer = trainers.WordPieceTrainer(**options)
    backend.normalizer = normalizers.Prepend("_") if kind == "unsplit" else normalizers.NFC()
    backend.pre_tokenizer = {
        "byte-level": pre_tokenizers.ByteLevel(),
        "threes": pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated"),
        "unigram": pre_tokenizers.Metaspace(),
        "wordpiece": pre_tokenizers.Whitespace(),
    }.get(kind)
    backend.train_from_iterator(LINES, trainer)
    marks = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    backend.save(str(folder / "tokenizer.json"))
    settings = '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}'
    (folder / "tokenizer_config.json").write_text(settings)
    return load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(folder)))


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if not request.param.startswith("sp-"):
        return fast_tokenizer(request.param, folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=folder / "pieces",
        model_type=request.param[3:],
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
    )
    model = str(folder / "pieces.model")
    return load_tokenizer(TokenizerConfig("SentencePieceTokenizer", tokenizer_model=model))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 500)
    monkeypatch.setattr(long_text, "OVERLAP", 128)


def test_prose_is_read_a_window_at_a_time(tokenizer, small_windows, monkeypatch):
    encode, lengths = tokenizer.encode_batch, [0]

    def counting(texts):
        lengths.extend(map(len, texts))
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode_batch", counting)
    assert [tokenizer.encode_long(PROSE).tolist()] == encode([PROSE])
    assert max(lengths) < len(PROSE) / 5


PARTS = st.builds(str.__mul__, st.sampled_from(RUNS), st.integers(1, 700)) | st.builds(
    lambda start, length: PROSE[start : start + length], st.integers(0, 9999), st.integers(1, 700)
)


@settings(max_examples=25)
@given(parts=st.lists(PARTS, min_size=2, max_size=6))
def test_runs_without_a_place_to_cut_get_the_ids_of_the_whole(tokenizer, small_windows, parts):
    text = "".join(parts)
    assert [tokenizer.encode_long(text).tolist()] == tokenizer.encode_batch([text])


def test_a_long_document_among_short_ones_keeps_its_place_and_its_end():
    tokenizer = load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=1000))
    ids = random.Random(0).choices(range(999), k=WINDOW)
    rows = ["1 2", ["3", " ".join(map(str, ids)), "", "4"], "5"]
    records = [Record("file", 1, {"text": text}) for text in rows]
    (encoded,) = DocumentEncoder(tokenizer, ["text"], append_eod=True)(records)
    assert encoded.tokens.tolist() == [1, 2, 999, 3, *ids, 4, 999, 5, 999]
    assert encoded.lengths.tolist() == [3, 1, WINDOW, 2, 2]
    assert encoded.sequences_per_document.tolist() == [1, 3, 1]
