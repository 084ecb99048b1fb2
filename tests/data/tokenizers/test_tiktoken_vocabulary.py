"""TikTokenizer against tiktoken itself, set up as Megatron sets it up."""

import base64
import json
import pickle
import random
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

from megatron_lite import cli
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.tokenizers import load_tokenizer, tiktoken_vocabulary
from megatron_lite.data.vocab_size import local_vocab_size
from megatron_lite.errors import UserError
from megatron_lite.formats.manifest import read_manifest
from tests.support import TINY_JOB, launch, words

PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
NAMED = ["<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"]
BYTES = [bytes([i]) for i in range(256)]
TEXTS = [
    *topics["assignment"].split("\n\n"),
    "camelCase HTTPServer 12345 a//b;\r\n/c Zoe\u0308 \u65e5\u672c\x85\xa0\x1c \U0001f600  ",
    "<s>one</s><SPECIAL_9> <SPECIAL_20><pad>",
    "",
]


def write(path, tokens):
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    path.write_text(json.dumps(entries))
    return TokenizerConfig(
        "TikTokenizer",
        tokenizer_model=str(path),
        vocab_size=len(tokens) + 20,
        tiktoken_num_special_tokens=20,
    )


def expected_ids(tokens, texts, pattern="v2", named=NAMED):
    special = [*named, *(f"<SPECIAL_{i}>" for i in range(len(named), 20))]
    encoding = tiktoken.Encoding(
        "test",
        pat_str=PATTERNS[pattern],
        mergeable_ranks={token: 20 + rank for rank, token in enumerate(tokens)},
        special_tokens={token: i for i, token in enumerate(special)},
    )
    return [encoding.encode(text, allowed_special="all") for text in texts]


@pytest.fixture(scope="module")
def tokens():
    """Those of a trained BPE, and some that only one of the two patterns lets through."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS[:-3], 600, show_progress=False)
    return [
        *BYTES,
        *(bpe.decode([i]).encode() for i in range(256, 600)),
        b"lC",
        b"\n/",
        b"\xcc\x88",
    ]


@pytest.fixture(scope="module")
def config(tokens, tmp_path_factory):
    return write(tmp_path_factory.mktemp("tiktoken") / "vocab.json", tokens)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_ids_are_tiktokens_also_in_a_worker_and_in_transformers(pattern, config, tokens):
    tokenizer = load_tokenizer(replace(config, tiktoken_pattern=pattern))
    expected = expected_ids(tokens, TEXTS, pattern)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == (len(tokens) + 20, 2, 4)
    assert pickle.loads(pickle.dumps(tokenizer)).encode_batch(TEXTS) == expected
    assert tokenizer.huggingface()(TEXTS)["input_ids"] == expected
    assert list(map(tokenizer.decode, expected)) == TEXTS
    long = "\n".join(TEXTS) * 20
    assert [tokenizer.encode_long(long).tolist()] == expected_ids(tokens, [long], pattern)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from(list(PATTERNS)))
def test_any_order_of_ranks_merges_as_in_tiktoken(tmp_path_factory, seed, pattern):
    """Over so few letters, ties and tokens that no merge leads to are common."""
    draw = random.Random(seed)

    def text(most):
        return "".join(draw.choices("aaaabbB \n/", k=draw.randint(2, most)))

    tokens = [*BYTES, *dict.fromkeys(text(5).encode() for _ in range(150))]
    config = write(tmp_path_factory.getbasetemp() / "random.json", tokens)
    texts = [text(30) for _ in range(50)]
    tokenizer = load_tokenizer(replace(config, tiktoken_pattern=pattern))
    assert tokenizer.encode_batch(texts) == expected_ids(tokens, texts, pattern)


def test_each_flag_changes_the_ids_and_the_fingerprint(config, tokens):
    named = ("<pad>", "[INST]", "<s>", "</s>")
    others = [
        load_tokenizer(replace(config, **change))
        for change in (
            {"vocab_size": 320},
            {"tiktoken_special_tokens": named},
            {"tiktoken_pattern": "v1"},
            {"tiktoken_num_special_tokens": 21},
            {"add_special_tokens": ("<|end|>",)},
            {},
        )
    ]
    assert len({each.fingerprint for each in others}) == len({each.flags for each in others}) == 6
    assert others[0].encode_batch(TEXTS) == expected_ids(tokens[:300], TEXTS)
    assert others[1].encode_batch(["a[INST]"]) == expected_ids(tokens, ["a[INST]"], named=named)
    assert (others[1].eod, others[1].pad) == (3, 0)
    assert others[4].encode_batch(["<|end|>"]) == [[config.vocab_size]]


def test_a_dry_run_knows_the_size_without_the_file():
    assert local_vocab_size(TokenizerConfig("TikTokenizer", tokenizer_model="absent")) == 131072


def entry(rank, token):
    return {"rank": rank, "token_bytes": base64.b64encode(token).decode()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("IQ== 0\nIg== 1\n", "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"model": {"vocab": {}}}', "is not a list of 256 tokens.*HuggingFaceTokenizer"),
        ([entry(257, b"ab")], r"entry 256 \(from 0\) does not have rank 256"),
        ([entry(256, b"a")], "entry 256 .* repeats entry 97"),
        ([entry(256, b"a" * 1025)], "entry 256 .* 1024 bytes"),
        ([{"rank": 256, "token_bytes": "?"}], "entry 256 .* base64"),
        (["ab"], "entry 256 .* base64"),
        ([entry(256, b"ab")], "do not fill a vocabulary of 131,072; give --vocab-size 1257"),
    ],
    ids=range(9),
)
def test_a_wrong_file_is_named_with_its_entry(content, message, tmp_path):
    if isinstance(content, list):
        content = json.dumps([*map(entry, range(256), BYTES), *content])
    (tmp_path / "vocab.json").write_text(content)
    with pytest.raises(UserError, match=f"vocab.json.*{message}"):
        load_tokenizer(TokenizerConfig("TikTokenizer", tokenizer_model=f"{tmp_path}/vocab.json"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tiktoken_num_special_tokens": 6}, "must cover the 7 named"),
        ({"vocab_size": 275}, "room for the 256 bytes in --vocab-size 275"),
        ({"tiktoken_special_tokens": ("<s>",)}, "and </s>"),
        ({"tiktoken_special_tokens": ("</s>", "<SPECIAL_5>")}, "each token once"),
        ({"tiktoken_special_tokens": ("</s>", "a")}, "a is also an ordinary token"),
    ],
)
def test_impossible_special_tokens_are_refused(config, change, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(replace(config, **change))


def test_a_huge_file_is_refused_unread(config, monkeypatch):
    monkeypatch.setattr(tiktoken_vocabulary, "MAX_FILE_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        load_tokenizer(config)


@pytest.mark.slow
def test_from_preprocessing_through_fine_tuning_to_the_export(config, tokens, tmp_path):
    from transformers import AutoTokenizer

    flags = words(
        f"""--tokenizer-type TikTokenizer --vocab-size {config.vocab_size} --tiktoken-pattern v1
        --tiktoken-num-special-tokens 20 --tokenizer-model {config.tokenizer_model}"""
    )
    (tmp_path / "text.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in TEXTS[:-1])
    )
    files = f"--input {tmp_path}/text.jsonl --output-prefix {tmp_path}/a --append-eod --workers 1"
    assert cli.main(["preprocess", *words(files), *flags]) == 0
    dataset = IndexedDataset(f"{tmp_path}/a_text_document")
    assert dataset.read(0).tolist() == [*expected_ids(tokens, TEXTS[:1], "v1")[0], 2]

    job = [TINY_JOB, *flags, f"--data-path {tmp_path}/a_text_document --train-iters 1"]
    job += ["--seq-length 64 --max-position-embeddings 64"]
    other = launch(*job, "--tiktoken-pattern v2", check=False)
    assert other.exit_codes == [2] and "--tiktoken-pattern v1" in other.output
    launch(*job, f"--save {tmp_path}/base --save-interval 1")
    assert read_manifest(tmp_path / "base" / "iter_0000001").format_version == 2

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 2)
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    launch(
        f"""--pretrained-checkpoint {tmp_path}/base --data-path {tmp_path}/chats.jsonl --lr 1e-3
        --chat-template {tmp_path}/chat.jinja --add-special-tokens <|end|> --train-iters 1
        --global-batch-size 2 --save {tmp_path}/tuned""",
        command="sft",
    )
    assert cli.main(words(f"convert --load {tmp_path}/tuned --save {tmp_path}/hf")) == 0
    exported = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert exported(TEXTS)["input_ids"] == expected_ids(tokens, TEXTS, "v1")
    assert exported.encode("<|end|>") == [config.vocab_size]
