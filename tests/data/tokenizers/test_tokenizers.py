"""Each tokenizer type encodes as its library does, and survives being saved and converted."""

import pickle
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer, processors

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError, UserError

TEXTS = [*topics["assignment"].split("\n\n"), "Zo\u00eb  12345\n\t\U0001f600 "]
FILES = ("vocab_file", "merge_file", "tokenizer_model", "chat_template")
KINDS = ["bpe", "unigram", "gpt2", "hf"]


def inside(folder, config):
    return replace(
        config, **{f: str(folder / getattr(config, f)) for f in FILES if getattr(config, f)}
    )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each kind, its config and the ids that its own library gives."""
    folder, kinds = tmp_path_factory.mktemp("tokenizers"), {}
    for kind in ("bpe", "unigram"):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:-1]),
            model_prefix=folder / kind,
            model_type=kind,
            vocab_size=400,
            pad_id=3,
            byte_fallback=True,
            minloglevel=2,
        )
        model = str(folder / f"{kind}.model")
        config = TokenizerConfig("GPTSentencePieceTokenizer", tokenizer_model=model)
        kinds[kind] = config, sentencepiece.SentencePieceProcessor(model_file=model).encode(TEXTS)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS, 400, special_tokens=["<|endoftext|>", "<s>", "<pad>"])
    ids = [bpe.encode(text).ids for text in TEXTS]
    kinds["gpt2"] = TokenizerConfig("GPT2BPETokenizer", *bpe.save_model(str(folder))), ids
    (folder / "hf").mkdir()
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bpe.enable_truncation(5)
    bpe.save(str(folder / "hf" / "tokenizer.json"))
    (folder / "hf" / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", '
        '"eos_token": "<|endoftext|>", "pad_token": "<pad>"}'
    )
    config = TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(folder / "hf"))
    return kinds | {"hf": (config, [[1, *text] for text in ids])}


@pytest.mark.parametrize(
    ("kind", "eod", "pad"), [("bpe", 2, 3), ("unigram", 2, 3), ("gpt2", 0, None), ("hf", 0, 2)]
)
def test_ids_are_those_of_the_library_also_in_a_worker_and_in_transformers(kind, eod, pad, made):
    config, expected = made[kind]
    tokenizer = load_tokenizer(config)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == (400, eod, pad)
    assert pickle.loads(pickle.dumps(tokenizer)).encode_batch(TEXTS) == expected
    converted = tokenizer.huggingface()
    assert converted(TEXTS)["input_ids"] == expected
    assert (converted.eos_token_id, converted.pad_token_id) == (eod, pad)
    ids = tokenizer.encode_batch(["Zo\u00eb is"])[0]
    assert tokenizer.decode([*ids, eod]).endswith("Zo\u00eb is" + converted.eos_token)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tokenizer_is_the_same_and_outlives_its_files(kind, made, tmp_path):
    plain = load_tokenizer(made[kind][0])
    grown = load_tokenizer(replace(made[kind][0], add_special_tokens=("<|end|>",)))
    saved = grown.with_chat_template("{{ messages }}").save(tmp_path / "first")
    loaded = load_tokenizer(inside(tmp_path / "first", saved))
    shutil.rmtree(tmp_path / "first")
    again = load_tokenizer(inside(tmp_path / "second", loaded.save(tmp_path / "second")))
    assert again.fingerprint == grown.fingerprint != plain.fingerprint
    assert again.vocab_size == len(again.huggingface()) == 401
    assert again.encode_batch(["a<|end|>"])[0][-1] == 400
    assert again.huggingface().chat_template == "{{ messages }}"
    assert grown.huggingface().chat_template is None


def test_the_null_tokenizer_reads_ids(tmp_path):
    config = TokenizerConfig("NullTokenizer", vocab_size=10)
    tokenizer = load_tokenizer(config)
    assert (tokenizer.encode_batch(["3 0 9", ""]), tokenizer.eod) == ([[3, 0, 9], []], 9)
    assert tokenizer.save(tmp_path) == config
    assert (
        load_tokenizer(replace(config, null_tokenizer_eod_id=0)).fingerprint
        != tokenizer.fingerprint
    )
    with pytest.raises(ConfigError, match="NullTokenizer has no text"):
        tokenizer.huggingface()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TokenizerConfig("Llama2Tokenizer", tokenizer_model="absent"), "absent cannot be read"),
        (TokenizerConfig("Llama2Tokenizer", tokenizer_model="junk"), "not a SentencePiece model"),
        (TokenizerConfig("Llama2Tokenizer", tokenizer_model="empty"), "not a SentencePiece model"),
        (TokenizerConfig("GPT2BPETokenizer", "junk", "junk"), "not a vocab.json"),
        (TokenizerConfig("GPT2BPETokenizer", "junk"), "needs --merge-file"),
        (TokenizerConfig("HuggingFaceTokenizer", tokenizer_model="."), "--tokenizer-model "),
    ],
)
def test_a_wrong_file_is_named(config, message, tmp_path):
    for name, content in ("junk", "junk"), ("empty", ""):
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(inside(tmp_path, config))


@pytest.mark.slow
def test_gpt2s_own_files_give_its_known_ids_and_a_fingerprint_that_never_changes():
    from huggingface_hub import hf_hub_download

    name = "openai-community/gpt2"
    files = [hf_hub_download(name, file) for file in ("vocab.json", "merges.txt")]
    ours = load_tokenizer(TokenizerConfig("GPT2BPETokenizer", *files))
    theirs = load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=name))
    assert (ours.vocab_size, ours.eod, theirs.pad) == (50257, 50256, None)
    assert ours.encode_batch(["Hello world"]) == [[15496, 995]]
    assert ours.encode_batch(TEXTS) == theirs.encode_batch(TEXTS)
    assert ours.fingerprint == theirs.fingerprint
    assert ours.short_fingerprint.startswith("27726a")


def test_a_model_folder_without_tokenizer_files_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match="--tokenizer-model"):
        load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(tmp_path)))
