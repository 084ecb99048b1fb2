"""`megatron-lite preprocess`: tokenize text into Megatron's .bin and .idx files."""

import argparse
import glob
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from megatron_lite.arguments.parser import Parser
from megatron_lite.arguments.tokenizer import add_tokenizer_flags, tokenizer_config
from megatron_lite.data.preprocess import DatasetTotals, DocumentEncoder, preprocess
from megatron_lite.data.records import Record, read_records
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError

_SENTENCE_FLAGS = ("--split-sentences", "--keep-newlines", "--lang")


def main(argv: Sequence[str]) -> int:
    for flag in _SENTENCE_FLAGS:
        if flag in (word.partition("=")[0] for word in argv):
            raise ConfigError(
                f"{flag} is not supported: GPT training needs no sentence splitting. To have "
                "several sequences in a document, give its text as a list of strings."
            )
    flags = _parser().parse_args(argv)
    partitions = 1 if flags.keep_sequential_samples else flags.partitions
    paths = _find_inputs(flags.input, reread=partitions > 1)
    keys = list(dict.fromkeys(flags.json_keys))
    tokenizer = load_tokenizer(tokenizer_config(flags))
    size = partitions * sum(path.stat().st_size for path in paths)
    bar = tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False)
    with bar, _sigterm_interrupts():
        results = preprocess(
            _records_by_partition(paths, partitions, bar.update),
            DocumentEncoder(tokenizer, keys, flags.append_eod),
            flags.output_prefix,
            flags.workers,
            _progress_lines(flags.log_interval) if bar.disable else int,
        )
    for totals in results:
        print(_describe_output(totals))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="megatron-lite preprocess", description="Tokenize text for pretraining.")
    add = parser.add_argument_group("Input and output").add_argument
    add(
        "--input",
        required=True,
        nargs="+",
        metavar="FILE",
        help="files or patterns: JSON lines, a JSON array, .csv, .txt (each also gzipped), Parquet",
    )
    add("--output-prefix", required=True, metavar="P", help="write P_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="fields (default: text)")
    add("--append-eod", action="store_true", help="end each document with the EOD token")
    add(
        "--workers",
        type=_positive_int,
        default=_available_cpus(),
        metavar="N",
        help="tokenizing processes; the output is the same for any number (default: one a core)",
    )
    add(
        "--partitions",
        type=_positive_int,
        default=1,
        metavar="N",
        help="order the documents as Megatron does with N partitions",
    )
    add(
        "--keep-sequential-samples",
        action="store_true",
        help="keep input order despite --partitions",
    )
    add(
        "--log-interval",
        type=_positive_int,
        default=1000,
        metavar="N",
        help="documents between progress lines, where there is no terminal (default: 1000)",
    )
    add_tokenizer_flags(parser)
    return parser


def _positive_int(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def _available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _find_inputs(patterns: Sequence[str], reread: bool) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        # `Path.glob` takes no absolute pattern.
        names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        if not names:
            raise ConfigError(f"--input {pattern} names no file.")
        paths += map(Path, names)
    for path in paths:
        if path.is_dir():
            raise ConfigError(
                f"--input {path} is a folder; give its files, as in '{path}/*.jsonl'."
            )
        if not path.exists():
            raise ConfigError(f"--input {path} is a broken symbolic link.")
        if reread and not path.is_file():
            raise ConfigError(f"--partitions reads --input {path} several times; give a real file.")
    return paths


def _records_by_partition(
    paths: Sequence[Path], partitions: int, on_read: Callable[[int], object]
) -> Iterator[Record]:
    for partition in range(partitions):
        records = itertools.chain.from_iterable(read_records(path, on_read) for path in paths)
        yield from itertools.islice(records, partition, None, partitions)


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


def _describe_output(totals: DatasetTotals) -> str:
    empty = f" ({totals.empty:,} empty)" if totals.empty else ""
    return (
        f"wrote {totals.documents:,} documents{empty} and {totals.tokens:,} tokens; "
        f"train with --data-path {totals.prefix}"
    )
