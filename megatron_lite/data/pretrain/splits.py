"""The train, valid and test splits: which sequences of which datasets each one holds."""

import resource
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from megatron_lite.config import Blend, DataConfig
from megatron_lite.data.blend import normalize_weights
from megatron_lite.data.file_watch import WatchedFile, unchanged
from megatron_lite.data.indexed import IndexedDataset, IntArray
from megatron_lite.data.tokenizer_record import TokenizerRecord, mismatch
from megatron_lite.data.tokenizers import Tokenizer

SplitName = Literal["train", "valid", "test"]
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "valid", "test")


class MockDataset:
    """Megatron's --mock-data: sequences of random lengths that count up from 1."""

    name = fingerprint = "mock"
    files: tuple[WatchedFile, ...] = ()

    def __init__(self, vocab_size: int, eod: int) -> None:
        self._vocab_size, self._eod = vocab_size, eod
        self.lengths: IntArray = np.random.default_rng(0).integers(1, 4096, 100_000, dtype=np.int32)

    def read(self, sequence: int, start: int = 0, stop: int | None = None) -> IntArray:
        tokens = np.arange(1, self.lengths[sequence] + 1) % self._vocab_size
        tokens[-1] = self._eod
        return tokens[start:stop]


@dataclass(frozen=True)
class DatasetSplit:
    """The range of one dataset's sequences that belongs to one split."""

    indexed: IndexedDataset | MockDataset
    sequences: range
    cache_root: Path | None

    @property
    def lengths(self) -> IntArray:
        return self.indexed.lengths[self.sequences.start : self.sequences.stop]

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def samples_per_epoch(self, seq_length: int) -> int:
        """A sample has `seq_length` + 1 tokens, and shares its last one with the next sample."""
        return max(0, self.tokens - 1) // seq_length


@dataclass(frozen=True)
class BlendedSplit:
    """One split, as a blend of its ranges in one or more datasets."""

    datasets: tuple[DatasetSplit, ...]
    weights: tuple[float, ...] | None  # as given; None blends by size
    names: tuple[str, ...] | None  # from NAME=PATH, for evaluation sets
    flag: str  # the flag that an error names when this split has too little data


def open_splits(
    data: DataConfig, tokenizer: Tokenizer, say: Callable[[str], None]
) -> Mapping[SplitName, BlendedSplit]:
    """Open the datasets, and return the splits that the flags give any data to."""
    root = Path(data.data_cache_path) if data.data_cache_path else None
    if data.mock_data:
        mock = MockDataset(tokenizer.vocab_size, tokenizer.eod)
        ranges = split_ranges((1, 1, 1), len(mock.lengths))
        return {
            s: BlendedSplit((DatasetSplit(mock, r, root),), None, None, "--mock-data")
            for s, r in ranges.items()
        }

    split_blends = data.train_data_path, data.valid_data_path, data.test_data_path
    _raise_open_file_limit(sum(len(b.paths) for b in (data.data_path, *split_blends) if b))

    @cache
    def open_once(prefix: str) -> IndexedDataset:
        dataset = IndexedDataset(prefix)
        if record := dataset.tokenizer_record(say):
            ours = TokenizerRecord.of(
                tokenizer, None if record.library == "none" else record.vocab_size
            )
            if difference := record.difference(ours):
                raise mismatch(prefix, record, f"this run ({tokenizer.flags})", difference)
        return dataset

    def open_split(
        blend: Blend, name: SplitName, fractions: tuple[float, ...], flag: str
    ) -> BlendedSplit:
        weights = blend.weights or (1.0,) * len(blend.paths)
        used = [j for j, weight in enumerate(weights) if weight > 0]
        datasets = []
        for indexed in (open_once(blend.paths[j]) for j in used):
            sequences = split_ranges(fractions, len(indexed.lengths))[name]
            datasets.append(DatasetSplit(indexed, sequences, root or Path(indexed.name) / "cache"))
        # Megatron disregards the weight of a lone prefix, except in --data-path.
        weighted = blend.weights and (len(datasets) > 1 or blend is data.data_path)
        names = blend.names and tuple(blend.names[j] for j in used)
        used_weights = tuple(weights[j] for j in used) if weighted else None
        return BlendedSplit(tuple(datasets), used_weights, names, flag)

    splits = {}
    for position, (name, split_blend) in enumerate(zip(SPLIT_NAMES, split_blends, strict=True)):
        if split_blend:
            everything = tuple(float(other == name) for other in SPLIT_NAMES)
            splits[name] = open_split(split_blend, name, everything, f"--{name}-data-path")
        elif data.data_path and (fractions := data.split or (1, 0, 0))[position] > 0:
            splits[name] = open_split(data.data_path, name, fractions, "--split")
    return splits


def reading(datasets: Iterable[DatasetSplit]) -> AbstractContextManager[None]:
    """Guard a block that reads these datasets: a changed file is named, and not used."""
    return unchanged({file: None for dataset in datasets for file in dataset.indexed.files})


def split_ranges(fractions: tuple[float, ...], sequences: int) -> dict[SplitName, range]:
    edges = [round(float(x) * sequences) for x in np.cumsum([0, *normalize_weights(fractions)])]
    return {name: range(edges[i], edges[i + 1]) for i, name in enumerate(SPLIT_NAMES)}


def _raise_open_file_limit(datasets: int) -> None:
    """Each open or mapped file holds a descriptor, so 100 datasets exceed the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 512 + 16 * datasets
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else hard, hard))
