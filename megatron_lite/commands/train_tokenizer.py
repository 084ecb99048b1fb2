"""`megatron-lite train-tokenizer`: train a SentencePiece model on a sample of a corpus."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.arguments.flag import Flag, Flags, add_flags
from megatron_lite.arguments.parser import Parser
from megatron_lite.arguments.values import COUNT, Integer, Text
from megatron_lite.commands.corpus_input import INPUT, open_corpus, progress_bar
from megatron_lite.data.corpus import texts_of
from megatron_lite.data.text_sample import sample_text
from megatron_lite.data.tokenizers.trained import CHAT_TOKENS, MAX_SENTENCE_CHARACTERS, train_model
from megatron_lite.errors import ConfigError, DataError

# fmt: off
_FLAGS = (
    *INPUT,
    Flag("--output-prefix", Text("P", is_path=True), "write P.model", required=True),
    Flag("--vocab-size", Integer(262, 2**20), "tokens, with the 256 bytes and the special ones",
         32_000),
    Flag("--chat-tokens", None, f"include {' and '.join(CHAT_TOKENS)}, with which fine-tuning "
         "and --chat use the ChatML template"),
    Flag("--sample-characters", Integer(MAX_SENTENCE_CHARACTERS), "train on a random sample of at "
         "most this many, which bounds the memory", 50_000_000),
    Flag("--seed", COUNT, "of that sample", 1234),
)
# fmt: on


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="megatron-lite train-tokenizer",
        description="Train a SentencePiece BPE tokenizer, which keeps line breaks and spaces.",
    )
    add_flags(parser, "Input and output", _FLAGS)
    flags = Flags(_FLAGS, vars(parser.parse_args(argv)))
    corpus = open_corpus(flags)
    output = Path(flags.output_prefix.removesuffix(".model") + ".model")
    if output.name == ".model":
        raise ConfigError(
            f"--output-prefix {flags.output_prefix} lacks the file's name; give one such as "
            f"{output.with_name('tokenizer')}."
        )
    with _writing(output):  # fail now, not after reading the corpus
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()

    with progress_bar(corpus) as bar:
        rows = (texts_of(record, corpus.keys) for record in corpus.records(bar.update))
        texts = (text for row in rows for texts in row for text in texts)
        sample = sample_text(texts, flags.sample_characters, MAX_SENTENCE_CHARACTERS, flags.seed)
    if not any(map(str.strip, sample.passages)):
        raise DataError(f"--input has no text under {' or '.join(map(repr, corpus.keys))}.")
    size, total = sum(map(len, sample.passages)), sample.corpus_characters
    share = "all" if size == total else f"a sample of {size:,} of the"
    files = f"{len(corpus.files):,} file{'s' * (len(corpus.files) > 1)}"
    print(f"training on {share} {total:,} characters of {files}", flush=True)

    model = train_model(sample.passages, flags.vocab_size, flags.chat_tokens)
    with _writing(output):
        _replace(output, model)
    print(f"wrote {flags.vocab_size:,} tokens; use them with --tokenizer-model {output}")
    return 0


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}; give another --output-prefix."
        ) from None
