"""Megatron's indexed dataset format: token ids in PREFIX.bin, and their index in PREFIX.idx.

The index is a header and three little-endian arrays: each sequence's length in tokens (int32), its
offset in bytes (int64), and each document's first sequence followed by the sequence count (int64).
"""

import fcntl
import hashlib
import mmap
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megatron_lite.data.cache import fsync_path
from megatron_lite.data.file_watch import WatchedFile, unchanged
from megatron_lite.data.tokenizer_record import SUFFIX, TokenizerRecord, read_record
from megatron_lite.errors import DataError, Error

IntArray = NDArray[Any]

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = dict(enumerate(map(np.dtype, ["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"]), 1))
_BLOCK_SIZE = 2**20  # index entries, or bytes, processed at a time
_MAX_LOADED_INDEX_BYTES = 2**20  # a larger index is mapped, so that a host's ranks share it


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def mmap_array(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    if not path.stat().st_size:
        return np.empty(0, dtype)  # an empty file cannot be mapped
    return np.asarray(np.memmap(path, dtype, mode="r"))


class IndexedDataset:
    """An open .bin and .idx pair. Opening it checks that every sequence is readable.

    Use it within `unchanged(dataset.files)`, which names a file that was written to meanwhile.
    """

    def __init__(self, prefix: str | Path) -> None:
        self.name = str(prefix)
        self.files = self._index, self._tokens = _open(self.name, ".idx"), _open(self.name, ".bin")
        self._is_mapped = self._index.size > _MAX_LOADED_INDEX_BYTES
        index = _map(self._index) if self._is_mapped else self._index.read(0, self._index.size)
        if len(index) < _HEADER.size or index[: len(_MAGIC)] != _MAGIC:
            raise self._damaged("it does not start like the index of a Megatron dataset")
        _, version, code, sequences, entries = _HEADER.unpack(index[: _HEADER.size])
        if version != 1 or code not in _DTYPES:
            raise self._damaged(f"version {version} with token type {code} is not a known format")
        size = _HEADER.size + 12 * sequences + 8 * entries
        if sequences and len(index) == size + sequences:
            raise DataError(f"{self.name} is a multimodal dataset; only text is supported.")
        if len(index) != size:
            raise self._damaged(f"it has {len(index):,} bytes, and its header calls for {size:,}")
        self.dtype = _DTYPES[code]
        self.lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
        self.offsets = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self.documents = np.frombuffer(index, "<i8", entries, _HEADER.size + 12 * sequences)
        self._check_documents()
        self._check_sequences()

    def read(self, sequence: int, start: int = 0, stop: int | None = None) -> IntArray:
        """One sequence's tokens, from `start` to `stop`."""
        if self._is_mapped:  # but a truncated map would kill the process
            at = _HEADER.size + 4 * sequence
            length = int.from_bytes(self._index.read(at, 4), "little")
            at += 4 * (len(self.lengths) + sequence)
            offset = int.from_bytes(self._index.read(at, 8), "little")
        else:
            length, offset = self.lengths.item(sequence), self.offsets.item(sequence)
        width, stop = self.dtype.itemsize, length if stop is None else min(stop, length)
        data = self._tokens.read(offset + start * width, max(0, stop - start) * width)
        return np.frombuffer(data, self.dtype)

    def tokenizer_record(self, say: Callable[[str], None]) -> TokenizerRecord | None:
        return read_record(self.name, lambda: self.fingerprint, say)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all sequence lengths and of 4 MiB of tokens spread over the file.

        Checkpoints store it. Hashing every token would cost a large job hours at each start.
        """
        digest = hashlib.sha256(self.dtype.str.encode())
        digest.update(self.lengths.data)
        for block in self._tokens.sample():
            digest.update(block)
        return digest.hexdigest()[:32]

    def _check_documents(self) -> None:
        starts = self.documents
        blocks = (starts[at : at + _BLOCK_SIZE + 1] for at in range(0, len(starts), _BLOCK_SIZE))
        ordered = all((block[:-1] <= block[1:]).all() for block in blocks)
        if not (len(starts) and starts[0] == 0 and starts[-1] == len(self.lengths) and ordered):
            raise self._damaged("its documents do not cover its sequences in order")

    def _check_sequences(self) -> None:
        width, size, end = self.dtype.itemsize, self._tokens.size, 0
        for lengths, offsets in zip(_blocks(self.lengths), _blocks(self.offsets), strict=True):
            if lengths.min() < 0 or offsets.min() < 0 or (offsets & (width - 1)).any():
                raise self._damaged("a sequence has an impossible length or offset")
            ends = offsets.view("<u8") + lengths.astype("<u8") * np.uint64(width)
            end = max(end, int(ends.max()))
        if end != size:
            raise self._damaged(f"it describes {end:,} bytes, and {self.name}.bin has {size:,}")

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self.name}.idx cannot be used: {cause}; copy or preprocess it again.")


class IndexedDatasetBuilder:
    """Appends documents to a dataset. Index arrays go to temporary files, to bound memory."""

    def __init__(self, tokens: IO[bytes], columns: Sequence[IO[bytes]], dtype: DTypeLike) -> None:
        self._tokens, self._columns, self.dtype = tokens, columns, np.dtype(dtype)
        self.bytes = self.sequences = self.documents = 0
        self.tokenizer: TokenizerRecord | None = None  # written beside the index, if set

    def add(self, tokens: IntArray, lengths: IntArray, sequences_per_document: IntArray) -> None:
        """Append whole documents, whose sequences are concatenated in `tokens`."""
        sizes = lengths.astype(np.int64) * self.dtype.itemsize
        self._extend_index(lengths, np.cumsum(sizes) - sizes, np.cumsum(sequences_per_document))
        self.bytes += self._tokens.write(np.ascontiguousarray(tokens, self.dtype).data)

    def add_dataset(self, dataset: IndexedDataset) -> None:
        zeros, (_, source) = bytes(_BLOCK_SIZE), dataset.files
        with unchanged(dataset.files):
            self._extend_index(dataset.lengths, dataset.offsets, dataset.documents[1:])
            for start in range(0, source.size, _BLOCK_SIZE):
                block = source.read(start, min(_BLOCK_SIZE, source.size - start))
                if block == zeros:  # keeps a sparse file sparse
                    self._tokens.seek(_BLOCK_SIZE, os.SEEK_CUR)
                else:
                    self._tokens.write(block)
                self.bytes += len(block)
        self._tokens.truncate()

    def write_index(self, file: IO[bytes]) -> None:
        code = next(code for code, dtype in _DTYPES.items() if dtype == self.dtype)
        file.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))
        for column, first_entry in zip(self._columns, (b"", b"", bytes(8)), strict=True):
            file.write(first_entry)
            column.seek(0)
            shutil.copyfileobj(column, file)

    def _extend_index(self, lengths: IntArray, offsets: IntArray, document_ends: IntArray) -> None:
        arrays = (
            (lengths, "<i4", 0),
            (offsets, "<i8", self.bytes),
            (document_ends, "<i8", self.sequences),
        )
        for column, (values, dtype, shift) in zip(self._columns, arrays, strict=True):
            for block in _blocks(values):
                column.write((block.astype(dtype) + shift).tobytes())
        self.sequences += len(lengths)
        self.documents += len(document_ends)


@contextmanager
def write_dataset(prefix: str | Path, dtype: DTypeLike) -> Iterator[IndexedDatasetBuilder]:
    """Yield a builder. Its files get their final names only if the block ends without error."""
    paths = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    folder, record = paths[0].parent, Path(f"{prefix}{SUFFIX}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            tokens, index = staged = [stack.enter_context(_staging_file(path)) for path in paths]
            columns = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]
            writer = IndexedDatasetBuilder(tokens, columns, dtype)
            yield writer
            writer.write_index(index)
            for file in staged:
                file.flush()
                os.fsync(file.fileno())
            for old in (paths[1], record):  # never leave them beside the new .bin
                old.unlink(missing_ok=True)
            for file, target in zip(staged, paths, strict=True):
                Path(file.name).replace(target)
            if writer.tokenizer:
                file = stack.enter_context(_staging_file(record))
                dataset = IndexedDataset(prefix).fingerprint
                file.write(replace(writer.tokenizer, dataset=dataset).encode())
                file.flush()
                os.fsync(file.fileno())
                Path(file.name).replace(record)
        fsync_path(folder)
    except OSError as error:
        raise Error(f"{prefix}.bin cannot be written: {error.strerror or error}.") from None


@contextmanager
def _staging_file(target: Path) -> Iterator[IO[bytes]]:
    """Open and lock a hidden file beside `target`. The fixed name reuses a killed run's file."""
    path = target.with_name(f".{target.name}.partial")
    path.touch()
    with path.open("r+b") as file:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"another run is writing {target}; wait for it to end.") from None
        try:
            file.truncate()
            yield file
        finally:
            path.unlink(missing_ok=True)


def _map(file: WatchedFile) -> mmap.mmap:
    try:
        return mmap.mmap(file.descriptor, file.size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise DataError(f"{file.path} cannot be mapped into memory: {error}.") from None


def _open(prefix: str, suffix: str) -> WatchedFile:
    try:
        return WatchedFile(prefix + suffix)
    except OSError as error:
        advice = _prefix_advice(Path(prefix))
        raise DataError(f"{prefix}{suffix} cannot be read: {error.strerror}. {advice}") from None


def _prefix_advice(prefix: Path) -> str:
    stem = prefix.stem if prefix.suffix in (".bin", ".idx") else prefix.name
    with suppress(OSError):
        for index in sorted(prefix.parent.glob("*.idx")):
            if index.name.startswith(stem) and index.stem != prefix.name:
                return f"Did you mean the prefix {index.with_suffix('')}?"
    return "A data path is the prefix of the .bin and .idx that `megatron-lite preprocess` writes."


def _blocks(values: IntArray) -> Iterator[IntArray]:
    return (values[start : start + _BLOCK_SIZE] for start in range(0, len(values), _BLOCK_SIZE))
