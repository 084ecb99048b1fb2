"""`megatron-lite preprocess`: tokenize text into Megatron's .bin and .idx files."""

import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from megatron_lite.arguments.environment import available_cpus
from megatron_lite.arguments.flag import Flag, Flags, add_flags
from megatron_lite.arguments.parser import Parser
from megatron_lite.arguments.table import FLAGS, TOKENIZER
from megatron_lite.arguments.tokenizer import choose_tokenizer, missing_tokenizer_flags
from megatron_lite.arguments.values import POSITIVE, Text
from megatron_lite.commands.corpus_input import INPUT, open_corpus, progress_bar
from megatron_lite.data.corpus import Corpus
from megatron_lite.data.preprocess import DocumentEncoder, preprocess
from megatron_lite.data.records import Record
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError

_SENTENCE_FLAGS = ("--split-sentences", "--keep-newlines", "--lang")
# fmt: off
_INPUT_AND_OUTPUT = (
    *INPUT,
    Flag("--output-prefix", Text("P"), "write P_KEY_document.bin and .idx", required=True),
    Flag("--append-eod", None, "end each document with the EOD token"),
    Flag("--workers", POSITIVE, "processes; any number gives the same output (default one a core)"),
    Flag("--partitions", POSITIVE, "order the documents as Megatron does with N partitions", 1),
    Flag("--keep-sequential-samples", None, "keep input order despite --partitions"),
    Flag("--log-interval", POSITIVE, "documents between progress lines, with no terminal", 1000),
)
# fmt: on


def main(argv: Sequence[str]) -> int:
    for flag in _SENTENCE_FLAGS:
        if flag in (word.partition("=")[0] for word in argv):
            raise ConfigError(
                f"{flag} is not supported: GPT training needs no sentence splitting. To have "
                "several sequences in a document, give its text as a list of strings."
            )
    flags = _read_flags(argv)
    partitions = 1 if flags.keep_sequential_samples else flags.partitions
    corpus = open_corpus(flags)
    if partitions > 1 and corpus.pipes:
        raise ConfigError(
            f"--partitions reads --input {corpus.pipes[0]} several times; give a real file."
        )
    config = choose_tokenizer(flags, None)
    if missing := missing_tokenizer_flags(config):
        raise ConfigError(f"these flags are required: {missing}.")
    sys.stderr.writelines(f"{note}\n" for note in flags.notes)
    tokenizer = load_tokenizer(config)
    with progress_bar(corpus, partitions) as bar, _sigterm_interrupts():
        results = preprocess(
            _records_by_partition(corpus, partitions, bar.update),
            DocumentEncoder(tokenizer, corpus.keys, flags.append_eod),
            flags.output_prefix,
            flags.workers or available_cpus(),
            _progress_lines(flags.log_interval) if bar.disable else int,
        )
    print(f"read {len(corpus.files):,} file{'s' * (len(corpus.files) > 1)}")
    for totals in results:
        empty = f" ({totals.empty:,} empty)" if totals.empty else ""
        print(
            f"wrote {totals.documents:,} documents{empty} and {totals.tokens:,} tokens; "
            f"train with --data-path {totals.prefix}"
        )
    return 0


def _read_flags(argv: Sequence[str]) -> Flags:
    parser = Parser(prog="megatron-lite preprocess", description="Tokenize text for pretraining.")
    add_flags(parser, "Input and output", _INPUT_AND_OUTPUT)
    add_flags(parser, "Tokenizer", TOKENIZER)
    return Flags(FLAGS + _INPUT_AND_OUTPUT, vars(parser.parse_args(argv)))


def _records_by_partition(
    corpus: Corpus, partitions: int, on_read: Callable[[int], object]
) -> Iterator[Record]:
    for partition in range(partitions):
        yield from itertools.islice(corpus.records(on_read), partition, None, partitions)


def _progress_lines(interval: int) -> Callable[[int], None]:
    started, reported = time.monotonic(), 0

    def report(documents: int) -> None:
        nonlocal reported
        if documents // interval > reported // interval:
            rate = documents / max(time.monotonic() - started, 1e-3)
            print(f"processed {documents:,} documents ({rate:,.0f} a second)", file=sys.stderr)
        reported = documents

    return report


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that unfinished files are removed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
