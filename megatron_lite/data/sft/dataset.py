"""The SFT dataset: a file of conversations, tokenized once into a memory-mapped cache."""

import gzip
import hashlib
import io
import json
import os
import stat
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from megatron_lite.arguments.environment import available_cpus
from megatron_lite.data.batch import Sample
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.indexed import mmap_array
from megatron_lite.data.readers import read_records
from megatron_lite.data.records import Record, batch_records
from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.encoding import (
    TOKEN_DTYPE,
    ConversationEncoder,
    EncodedRow,
    TokenArray,
    as_sample,
)
from megatron_lite.data.workers import parallel_map
from megatron_lite.errors import DataError

_CACHE_VERSION = 4  # increment when any row's tokens or targets change
_INDEX_ENTRY = np.dtype([("row", "<i8"), ("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])
_TASK_ROWS, _TASK_SIZE = 256, 2**20  # a worker's task, in rows and in characters
_WORKERS_FROM_BYTES = 2**23  # a smaller file is done before workers have imported transformers
_MAX_WORKERS = 16  # one reader cannot feed more


@dataclass(frozen=True, eq=False)
class SFTDataset:
    """The conversations that have targets, among a range of one file's rows."""

    path: str
    digest: str  # of the whole file's text
    row_counts: RowCounts  # of the whole file
    rows: range  # its rows of the file, counting those that were dropped or skipped
    index: NDArray[np.void]  # one entry for each conversation
    tokens: TokenArray
    cache_key: object = None
    # In a run of the first release: for each place in its order, a conversation's number or -1.
    places: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def epoch_length(self) -> int:
        return len(self.index if self.places is None else self.places)

    def __getitem__(self, number: int) -> Sample:
        _, start, length, _ = self.index[number].item()
        return as_sample(self.tokens[start : start + length])

    def slice_fraction(self, start: float, end: float) -> Self:
        """The rows between two fractions of the file, rounded as Megatron's --split is."""
        rows = range(round(start * self.row_counts.rows), round(end * self.row_counts.rows))
        first, last = (bisect_left(self.index["row"], row) for row in (rows.start, rows.stop))
        return replace(self, rows=rows, index=self.index[first:last])


def load_sft_dataset(
    path: str,
    encoder: ConversationEncoder,
    fingerprint: str,
    cache: str | None,
    workers: int | None = None,
) -> SFTDataset:
    """Load a whole file. `fingerprint` is the tokenizer's; `workers` defaults by file size."""
    status = stat_regular_file(path)
    key = {
        "version": _CACHE_VERSION,
        # ctime is included because, unlike mtime, a copy cannot set it back.
        "file": [str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns],
        "tokenizer": [fingerprint, encoder.tokenizer.special_tokens_map],
        "encoder": [encoder.describe(), encoder.settings.skip_bad_rows],
    }
    workers = workers or _default_workers(path, status.st_size)
    folder = cached_folder(cache, "sft", key, partial(_tokenize_file, path, encoder, workers))
    summary = json.loads((folder / "summary.json").read_text())
    counts = RowCounts(**summary["tally"])
    index = mmap_array(folder / "index.bin", _INDEX_ENTRY)
    tokens = mmap_array(folder / "tokens.bin", TOKEN_DTYPE)
    return SFTDataset(path, summary["contents"], counts, range(counts.rows), index, tokens, key)


def stat_regular_file(path: str) -> os.stat_result:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is a folder or a pipe; name each file of conversations.")
    return status


def _default_workers(path: str, size: int) -> int:
    compression = 4 if path.lower().endswith((".gz", ".parquet")) else 1
    if size * compression < _WORKERS_FROM_BYTES:
        return 1
    return min(available_cpus(), _MAX_WORKERS)


def _tokenize_file(path: str, encoder: ConversationEncoder, workers: int, folder: Path) -> None:
    counts = RowCounts()
    size = Path(path).stat().st_size
    with (
        tqdm(desc=path, total=size, unit="B", unit_scale=True, delay=5, disable=None) as progress,
        (folder / "index.bin").open("wb") as index,
        (folder / "tokens.bin").open("wb") as tokens,
    ):
        records = read_records(path, progress.update, encoder.is_read)
        tasks = batch_records(records, _TASK_ROWS, _TASK_SIZE)
        encode = partial(_encode_records, encoder)
        for rows in parallel_map(encode, tasks, workers) if workers > 1 else map(encode, tasks):
            for row in rows:
                if row.tokens is not None:
                    entry = (counts.rows, counts.tokens, row.counts.tokens, row.counts.targets)
                    index.write(np.array(entry, _INDEX_ENTRY).tobytes())
                    tokens.write(row.tokens.tobytes())
                counts += row.counts
    summary = {"tally": asdict(counts), "contents": text_digest(path)}
    (folder / "summary.json").write_text(json.dumps(summary))


def text_digest(path: str) -> str:
    """Hash a file's text, ignoring its compression, encoding and line breaks.

    Checkpoints identify files by this hash, so it must never change. That is why it shares no code
    with the readers.
    """
    digest = hashlib.sha256()
    with Path(path).open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "backslashreplace") as text:
            while chunk := text.read(2**20):
                digest.update(chunk.replace("\n", "").encode())
    return digest.hexdigest()[:32]


def _encode_records(encoder: ConversationEncoder, records: list[Record]) -> list[EncodedRow]:
    return [encoder.encode(record) for record in records]
