"""The SFT dataset: conversations in a file or in shards, tokenized once into a mapped cache."""

import hashlib
import io
import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from megatron_lite.arguments.environment import available_cpus
from megatron_lite.data.batch import Sample
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.compression import SUFFIXES, decompressed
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
    """The conversations that have targets, among a range of one file's rows.

    The shards of a folder or a pattern count as one file, here and in the training order.
    """

    path: str  # as the user gave it
    digest: str  # of the whole file's text
    row_counts: RowCounts  # of the whole file
    rows: range  # its rows of the file, counting those that were dropped or skipped
    index: NDArray[np.void]  # one entry for each conversation
    tokens: TokenArray
    cache_key: object = None
    shards: Sequence[str] = ()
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
    shards: Sequence[str] = (),
) -> SFTDataset:
    """Load the file `path`, or its `shards`. `fingerprint` is the tokenizer's."""
    shards = shards or [path]
    key = {
        "version": _CACHE_VERSION,
        "file": [fact for shard in shards for fact in _file_identity(shard)],
        "tokenizer": [fingerprint, encoder.tokenizer.special_tokens_map],
        "encoder": [encoder.describe(), encoder.settings.skip_bad_rows],
    }
    build = partial(_tokenize, path, shards, encoder, workers or _default_workers(shards))
    folder = cached_folder(cache, "sft", key, build)
    summary = json.loads((folder / "summary.json").read_text())
    counts = RowCounts(**summary["tally"])
    index = mmap_array(folder / "index.bin", _INDEX_ENTRY)
    tokens = mmap_array(folder / "tokens.bin", TOKEN_DTYPE)
    rows = range(counts.rows)
    return SFTDataset(path, summary["contents"], counts, rows, index, tokens, key, shards)


def _file_identity(path: str) -> list[object]:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    # ctime is included because, unlike mtime, a copy cannot set it back.
    return [str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _default_workers(shards: Sequence[str]) -> int:
    compressed = (*SUFFIXES, ".parquet")
    size = sum(
        Path(s).stat().st_size * (4 if s.lower().endswith(compressed) else 1) for s in shards
    )
    return 1 if size < _WORKERS_FROM_BYTES else min(available_cpus(), _MAX_WORKERS)


def _tokenize(
    path: str, shards: Sequence[str], encoder: ConversationEncoder, workers: int, folder: Path
) -> None:
    counts = RowCounts()
    size = sum(Path(shard).stat().st_size for shard in shards)
    with (
        tqdm(desc=path, total=size, unit="B", unit_scale=True, delay=5, disable=None) as progress,
        (folder / "index.bin").open("wb") as index,
        (folder / "tokens.bin").open("wb") as tokens,
    ):
        records = (read_records(shard, progress.update, encoder.is_read) for shard in shards)
        tasks = batch_records(chain.from_iterable(records), _TASK_ROWS, _TASK_SIZE)
        encode = partial(_encode_records, encoder)
        for rows in parallel_map(encode, tasks, workers) if workers > 1 else map(encode, tasks):
            for row in rows:
                if row.tokens is not None:
                    entry = (counts.rows, counts.tokens, row.counts.tokens, row.counts.targets)
                    index.write(np.array(entry, _INDEX_ENTRY).tobytes())
                    tokens.write(row.tokens.tobytes())
                counts += row.counts
    summary = {"tally": asdict(counts), "contents": text_digest(*shards)}
    (folder / "summary.json").write_text(json.dumps(summary))


def text_digest(*paths: str) -> str:
    """Hash the text of files, ignoring compression, encoding, line breaks and where each ends.

    Checkpoints identify files by this hash, so it must never change. That is why it decodes the
    text itself, and not through the readers.
    """
    digest = hashlib.sha256()
    for path in paths:
        with Path(path).open("rb") as raw:
            file = decompressed(path, raw)
            encoding = json.detect_encoding(file.peek(4))
            with io.TextIOWrapper(file, encoding, "backslashreplace") as text:
                while chunk := text.read(2**20):
                    digest.update(chunk.replace("\n", "").encode())
    return digest.hexdigest()[:32]


def _encode_records(encoder: ConversationEncoder, records: list[Record]) -> list[EncodedRow]:
    return [encoder.encode(record) for record in records]
