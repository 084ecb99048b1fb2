"""Preprocessing: workers parse and tokenize records, and the parent writes indexed datasets."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.data.corpus import texts_of
from megatron_lite.data.indexed import IntArray, token_dtype, write_dataset
from megatron_lite.data.records import Record, batch_records, in_batches
from megatron_lite.data.tokenizer_record import TokenizerRecord
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.tokenizers.long_text import WINDOW
from megatron_lite.data.workers import parallel_map
from megatron_lite.errors import DataError

_Texts = list[str]  # the sequences of one document

TASK_CHARACTERS = 2**18
TASK_RECORDS = 2048
MAX_EMPTY_DOCUMENTS = 2**20  # and 100 more for each token


class EncodedDocuments(NamedTuple):
    tokens: IntArray
    lengths: IntArray  # of each sequence
    sequences_per_document: IntArray


@dataclass
class DatasetTotals:
    prefix: str
    documents: int = 0
    empty: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class DocumentEncoder:
    """Runs in a worker: tokenizes a list of records into documents, once for each key."""

    tokenizer: Tokenizer
    keys: Sequence[str]
    append_eod: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return token_dtype(self.tokenizer.vocab_size)

    def __call__(self, records: Sequence[Record]) -> list[EncodedDocuments]:
        rows = [texts_of(record, self.keys) for record in records]
        return [self._encode(records, column) for column in zip(*rows, strict=True)]

    def _encode(self, records: Sequence[Record], documents: Sequence[_Texts]) -> EncodedDocuments:
        try:
            return self._encode_documents(documents)
        except DataError:
            self._name_bad_record(records, documents)
            raise

    def _encode_documents(self, documents: Sequence[_Texts]) -> EncodedDocuments:
        encoded = self._sequences(itertools.chain.from_iterable(documents))
        tokens, lengths, sizes = bytearray(), array("i"), []
        eod = np.array(self.tokenizer.eod, self.dtype).tobytes()
        for texts in documents:
            before = len(lengths)
            for ids in filter(len, itertools.islice(encoded, len(texts))):
                tokens += ids.data
                lengths.append(len(ids))
            sizes.append(len(lengths) - before)
            if sizes[-1] and self.append_eod:
                tokens += eod
                lengths[-1] += 1
        return EncodedDocuments(
            np.frombuffer(tokens, self.dtype),
            np.array(lengths, np.int32),
            np.array(sizes, np.int64),
        )

    def _sequences(self, texts: Iterable[str]) -> Iterator[IntArray]:
        """Each text's ids. The tokenizer sees only about a window's worth of text at a time."""
        for batch in in_batches(texts, len, TASK_RECORDS, WINDOW):
            long = batch.pop() if len(batch[-1]) > WINDOW else None
            yield from (np.array(ids, self.dtype) for ids in self.tokenizer.encode_batch(batch))
            if long:
                yield self.tokenizer.encode_long(long).astype(self.dtype, copy=False)

    def _name_bad_record(self, records: Sequence[Record], documents: Sequence[_Texts]) -> None:
        for record, texts in zip(records, documents, strict=True):
            try:
                self._encode_documents([texts])
            except DataError as error:
                raise DataError(f"{record.where}: {error}") from None


def preprocess(
    records: Iterable[Record],
    encoder: DocumentEncoder,
    output_prefix: str,
    workers: int,
    on_progress: Callable[[int], object] = int,
) -> list[DatasetTotals]:
    """Write one dataset for each key. `on_progress` gets the number of documents written."""
    totals = [DatasetTotals(f"{output_prefix}_{key}_document") for key in encoder.keys]
    dtype, record = encoder.dtype, TokenizerRecord.of(encoder.tokenizer)
    tasks = batch_records(records, TASK_RECORDS, TASK_CHARACTERS)
    with ExitStack() as stack:
        writers = [stack.enter_context(write_dataset(total.prefix, dtype)) for total in totals]
        for writer in writers:
            writer.tokenizer = record
        results = stack.enter_context(closing(parallel_map(encoder, tasks, workers)))
        for per_key in results:
            for writer, total, documents in zip(writers, totals, per_key, strict=True):
                writer.add(*documents)
                total.documents = writer.documents
                total.empty += int((documents.sequences_per_document == 0).sum())
                total.tokens += len(documents.tokens)
            on_progress(totals[0].documents)
            if totals[0].empty > MAX_EMPTY_DOCUMENTS + 100 * sum(total.tokens for total in totals):
                raise DataError(
                    f"--input has {totals[0].empty:,} empty documents among its first "
                    f"{totals[0].documents:,}; remove them, or check --json-keys."
                )
        for key, total in zip(encoder.keys, totals, strict=True):
            if not total.tokens:
                raise DataError(f"--input has no text under {key!r}, so nothing was written.")
    return totals
