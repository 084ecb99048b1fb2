"""Megatron's GPTDataset: shuffled samples of fixed length, cut from shuffled documents.

The document index and the shuffle index are Megatron's. Its sample index needs a compiled loop over
all tokens, so we keep a running sum of lengths instead, and search it when a sample is read.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.data.batch import Ids
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.indexed import IntArray
from megatron_lite.data.pretrain.splits import DatasetSplit
from megatron_lite.errors import DataError, TrainingError

_CACHE_FILES = ("sequences.npy", "ends.npy", "shuffle.npy")  # one for each field of GPTIndices
MIN_CACHED_ENTRIES = 2**18  # a smaller index is built in milliseconds
_BLOCK_ENTRIES = 2**18


class GPTIndices(NamedTuple):
    document_index: IntArray  # the split's sequences, numbered from 0, shuffled over all epochs
    document_ends: IntArray  # the running sum of their lengths
    shuffle_index: IntArray  # sample i starts at token `shuffle_index[i] * seq_length`


def num_epochs_for(num_samples: int, tokens: int, seq_length: int) -> int:
    return max(1, -(-(num_samples * seq_length + 1) // tokens))


def build_gpt_indices(
    lengths: IntArray, seq_length: int, num_samples: int, seed: int | Sequence[int]
) -> GPTIndices:
    """Build the indices of enough whole epochs for `num_samples`, with Megatron's shuffles."""
    tokens = int(lengths.sum(dtype=np.int64))
    epochs = num_epochs_for(num_samples, tokens, seq_length)
    samples = (epochs * tokens - 1) // seq_length
    before_last = ((epochs - 1) * tokens - 1) // seq_length
    # A last epoch that is under 80% used is shuffled separately, so the others are seen in full.
    separate = epochs > 1 and num_samples - before_last < int(0.8 * ((tokens - 1) // seq_length))

    # A large index takes minutes, in which the heartbeat must run. So this avoids what holds the
    # GIL for the whole of an array: `np.tile`, `np.cumsum` and `RandomState.shuffle`.
    documents = np.broadcast_to(_arange(len(lengths)), (epochs, len(lengths))).copy().ravel()
    shuffle = _arange(samples)
    random = _shuffler(seed)
    for values, cut in (documents, (epochs - 1) * len(lengths)), (shuffle, before_last):
        for section in np.split(values, [cut]) if separate else [values]:
            random.shuffle(section)
    ends = np.empty(len(documents), np.int64)
    for start in range(0, len(documents), _BLOCK_ENTRIES):
        block = slice(start, start + _BLOCK_ENTRIES)
        before = ends[start - 1] if start else 0
        ends[block] = before + np.cumsum(lengths[documents[block]], dtype=np.int64)
    return GPTIndices(documents, ends, shuffle)


class GPTDataset:
    """One split's samples: Megatron's dataset for `num_samples`, then new epochs without end."""

    def __init__(self, split: DatasetSplit, seq_length: int, num_samples: int, seed: int) -> None:
        self.split, self._seq_length, self._seed = split, seq_length, seed
        self._initial = self._load_or_build(num_samples, seed)
        self.length = len(self._initial.shuffle_index)  # of Megatron's dataset
        # A split shorter than one sample is repeated until its "epoch" holds a sample.
        self._epoch_length = max(1, split.samples_per_epoch(seq_length))
        self._large = max(len(split.sequences), self._epoch_length) >= MIN_CACHED_ENTRIES
        self._latest = (0, self._initial)

    def prepare(self, start: int, stop: int) -> None:
        """Build any large indices that these samples need now, so that no step waits for them."""
        if self._large and stop > start:
            for epoch in range(self._locate(start)[0], self._locate(stop - 1)[0] + 1):
                self._indices_of(epoch)

    def read(self, sample: int, vocab_size: int) -> Ids:
        """The `seq_length` + 1 tokens of a sample."""
        epoch, number = self._locate(sample)
        index, dataset = self._indices_of(epoch), self.split.indexed
        start = int(index.shuffle_index[number]) * self._seq_length
        first, last = index.document_ends.searchsorted([start, start + self._seq_length], "right")
        documents = index.document_index[first : last + 1].tolist()
        sequences = [self.split.sequences[i] for i in documents]
        skip = start - (int(index.document_ends[first - 1]) if first else 0)
        spans, wanted = [], self._seq_length + 1
        for sequence in sequences:
            spans.append(dataset.read(sequence, skip, skip + wanted))
            skip, wanted = 0, wanted - len(spans[-1])
        tokens = np.concatenate(spans).astype(np.int64)
        if (outside := tokens.view(np.uint64) >= vocab_size).any():
            at = int(outside.argmax())
            sequence = np.repeat(sequences, [len(span) for span in spans])[at]
            raise DataError(
                f"{dataset.name}.bin: sequence {sequence} holds token id {tokens[at]}, which is "
                f"outside the vocabulary of {vocab_size}; give the --tokenizer-type and "
                "vocabulary that the data was preprocessed with."
            )
        return tokens

    def _locate(self, sample: int) -> tuple[int, int]:
        """A sample's epoch (0 is all of Megatron's dataset), and its number in that epoch."""
        if sample < self.length:
            return 0, sample
        epoch, number = divmod(sample - self.length, self._epoch_length)
        return epoch + 1, number

    def _indices_of(self, epoch: int) -> GPTIndices:
        if epoch == 0:
            return self._initial
        if self._latest[0] != epoch:
            build = self._load_or_build if self._large else self._build
            self._latest = epoch, build(1, [self._seed, epoch])
        return self._latest[1]

    def _build(self, num_samples: int, seed: int | list[int]) -> GPTIndices:
        split = self.split
        try:
            return build_gpt_indices(split.lengths, self._seq_length, num_samples, seed)
        except (MemoryError, ValueError):  # the second, for a size that NumPy cannot even count
            epochs = num_epochs_for(num_samples, split.tokens, self._seq_length)
            size = epochs * (12 * len(split.sequences) + 4 * split.tokens // self._seq_length)
            fewer = "Lower --train-iters, --train-samples or this dataset's weight, or give"
            raise TrainingError(
                f"out of memory: the index of {split.indexed.name} needs about "
                f"{size / 2**30:,.1f} GiB on the host, for {epochs:,} epoch{'s' * (epochs > 1)} of "
                f"{len(split.sequences):,} sequences. {fewer if epochs > 1 else 'Give'} the job "
                "more host memory. The model's flags do not change it."
            ) from None

    def _load_or_build(self, num_samples: int, seed: int | list[int]) -> GPTIndices:
        def build(folder: Path) -> None:
            for name, array in zip(_CACHE_FILES, self._build(num_samples, seed), strict=True):
                np.save(folder / name, array)

        # The key holds every input of the indices, so changed files never match a stale entry.
        digest = hashlib.sha256(self.split.lengths.data).hexdigest()
        key = [digest, self._seq_length, num_samples, seed]
        folder = cached_folder(self.split.cache_root, "windows-v1", key, build)
        try:
            maps = [np.load(folder / name, mmap_mode="r") for name in _CACHE_FILES]
        except (OSError, ValueError) as error:
            raise DataError(f"the cache {folder} cannot be read ({error}); delete it.") from None
        return GPTIndices(*map(np.asarray, maps))  # a plain array is indexed several times faster


def _shuffler(seed: int | Sequence[int]) -> np.random.Generator | np.random.RandomState:
    """Shuffles as Megatron's `RandomState(seed)` does, but releases the GIL."""
    bits = np.random.MT19937()
    start: Any = np.random.RandomState(seed).get_state(legacy=False)
    bits.state = start
    generator = np.random.Generator(bits)
    # NumPy promises a stable order only of RandomState.
    if (generator.permutation(64) != np.random.RandomState(seed).permutation(64)).any():
        return np.random.RandomState(seed)
    bits.state = start
    return generator


def _arange(stop: int) -> IntArray:
    return np.arange(stop, dtype=np.int32 if stop < 2**31 else np.int64)
