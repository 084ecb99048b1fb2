"""What `preprocess` and `train-tokenizer` share: the flags that name text, and a progress bar."""

import sys
from typing import Any

from tqdm import tqdm

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import PATH, Choice, Text
from megatron_lite.data.corpus import Corpus

# fmt: off
INPUT = (
    Flag("--input", PATH, "files, folders, quoted patterns (** matches any depth), or - for "
         "standard input: JSON lines or arrays, CSV, plain text, Parquet or Arrow; plain, or .gz, "
         ".zst, .xz or .bz2", nargs="+", required=True),
    Flag("--json-keys", Text("KEY"), "fields that hold the text (default text)", nargs="+"),
    Flag("--text-documents", Choice("line", "paragraph", "file"), "what one document of a text "
         "file is; a paragraph or a file keeps its line breaks (default line)"),
)
# fmt: on


def open_corpus(flags: Flags) -> Corpus:
    return Corpus(flags.input, flags.json_keys, flags.text_documents, _say)


def progress_bar(corpus: Corpus, passes: int = 1) -> Any:
    """A bar of the bytes read, which is shown only on a terminal."""
    size = corpus.size
    return tqdm(total=size and passes * size, unit="B", unit_scale=True, disable=None, leave=False)


def _say(notice: str) -> None:
    tqdm.write(notice, file=sys.stderr)
