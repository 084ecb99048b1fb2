"""Concatenates indexed datasets, which must have one token type and one tokenizer."""

from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_lite.data.indexed import IndexedDataset, IndexedDatasetBuilder, write_dataset
from megatron_lite.data.tokenizer_record import SUFFIX, TokenizerRecord, mismatch
from megatron_lite.errors import DataError


def merge_datasets(
    prefixes: Sequence[Path], output: str | Path, say: Callable[[str], None]
) -> IndexedDatasetBuilder:
    """Concatenate datasets in the given order. Returns the builder, which has the totals."""
    dtype, tokenizer = IndexedDataset(prefixes[0]).dtype, _common_tokenizer(prefixes, say)
    with write_dataset(output, dtype) as writer:
        writer.tokenizer = tokenizer
        for dataset in map(IndexedDataset, prefixes):
            if dataset.dtype != dtype:
                raise DataError(
                    f"{dataset.name} holds {dataset.dtype} tokens and {prefixes[0]} holds {dtype}; "
                    "preprocess both with the same tokenizer."
                )
            writer.add_dataset(dataset)
    return writer


def _common_tokenizer(
    prefixes: Sequence[Path], say: Callable[[str], None]
) -> TokenizerRecord | None:
    """The record of the datasets that have one. They must agree."""
    records = {str(p): r for p in prefixes if (r := IndexedDataset(p).tokenizer_record(say))}
    # NullTokenizer's record says the least, so the others are not compared with it alone.
    first = min(records, key=lambda name: records[name].library == "none", default=None)
    if first is None:
        return None
    for name, record in records.items():
        if difference := record.difference(records[first]):
            raise mismatch(name, record, first, difference)
    if unknown := [str(prefix) for prefix in prefixes if str(prefix) not in records]:
        say(
            f"{len(unknown)} of the datasets, such as {unknown[0]}, have no {SUFFIX} file; they "
            f"are taken to have the tokenizer of {first}"
        )
    return records[first]
