"""Megatron's samples of one dataset: shuffled windows onto its shuffled sequences.

Megatron finds where each window starts with a compiled loop over all tokens. Here a running sum
of the lengths is kept instead, and a window is looked up in it when it is read.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_lite.data.batch import Ids
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.indexed import Array
from megatron_lite.data.pretrain.splits import DatasetSplit
from megatron_lite.errors import DataError

_ARRAYS = ("sequences", "ends", "shuffle")
_WORTH_CACHING = 2**18  # entries; a smaller index is built in milliseconds


@dataclass(frozen=True)
class GPTIndices:
    sequences: Array  # the stream: the part's sequences, numbered from 0, epoch after epoch
    ends: Array  # the position in the stream at which each of those ends
    shuffle: Array  # the window that each sample is


def num_epochs_for(request: int, tokens: int, seq_length: int) -> int:
    return max(1, -(-(request * seq_length + 1) // tokens))


def build_gpt_indices(
    lengths: Array, seq_length: int, request: int, seed: int | Sequence[int]
) -> GPTIndices:
    """The index of as many whole epochs as hold `request` samples, drawn as Megatron draws it."""
    tokens = int(lengths.sum(dtype=np.int64))
    epochs = num_epochs_for(request, tokens, seq_length)
    samples = (epochs * tokens - 1) // seq_length
    before_last = ((epochs - 1) * tokens - 1) // seq_length
    # A last epoch of which little is needed is shuffled apart, so that the others are seen whole.
    apart = epochs > 1 and request - before_last < int(0.8 * ((tokens - 1) // seq_length))

    sequences = np.tile(_count_to(len(lengths)), epochs)
    shuffle = _count_to(samples)
    random = np.random.RandomState(seed)
    for values, cut in (sequences, (epochs - 1) * len(lengths)), (shuffle, before_last):
        for piece in np.split(values, [cut]) if apart else [values]:
            random.shuffle(piece)
    return GPTIndices(sequences, np.cumsum(lengths[sequences], dtype=np.int64), shuffle)


class GPTDataset:
    """A part's samples, without end: Megatron's for `request`, then one epoch after another."""

    def __init__(self, part: DatasetSplit, seq_length: int, request: int, seed: int) -> None:
        self.part, self.request, self._seq_length, self._seed = part, request, seq_length, seed
        self._first = self._cached(request, seed)
        self.length = len(self._first.shuffle)  # of Megatron's dataset
        # A part that is shorter than one sample takes several passes to fill its "epoch".
        self._epoch_length = max(1, part.samples_per_epoch(seq_length))
        self._large = max(len(part.sequences), self._epoch_length) >= _WORTH_CACHING
        self._latest = (0, self._first)

    def prepare(self, start: int, stop: int) -> None:
        """Build now any large index that these samples need, so that no step waits for it."""
        if self._large and stop > start:
            for epoch in range(self._locate(start)[0], self._locate(stop - 1)[0] + 1):
                self._index(epoch)

    def read(self, sample: int, vocab_size: int) -> Ids:
        """The `seq_length` + 1 tokens of a sample."""
        epoch, number = self._locate(sample)
        index, dataset = self._index(epoch), self.part.dataset
        start = int(index.shuffle[number]) * self._seq_length
        first, last = index.ends.searchsorted([start, start + self._seq_length], side="right")
        sequences = [self.part.sequences[i] for i in index.sequences[first : last + 1].tolist()]
        skip = start - (int(index.ends[first - 1]) if first else 0)
        pieces, wanted = [], self._seq_length + 1
        for sequence in sequences:
            pieces.append(dataset.read(sequence, skip, skip + wanted))
            skip, wanted = 0, wanted - len(pieces[-1])
        tokens = np.concatenate(pieces).astype(np.int64)
        if (outside := tokens.view(np.uint64) >= vocab_size).any():
            at = int(outside.argmax())
            sequence = np.repeat(sequences, [len(piece) for piece in pieces])[at]
            raise DataError(
                f"{dataset.name}.bin: sequence {sequence} holds token id {tokens[at]}, which is "
                f"outside the vocabulary of {vocab_size}; give the --tokenizer-type and "
                "vocabulary that the data was preprocessed with."
            )
        return tokens

    def _locate(self, sample: int) -> tuple[int, int]:
        """Which index holds a sample (0 is Megatron's), and its number there."""
        if sample < self.length:
            return 0, sample
        epoch, number = divmod(sample - self.length, self._epoch_length)
        return epoch + 1, number

    def _index(self, epoch: int) -> GPTIndices:
        if epoch == 0:
            return self._first
        if self._latest[0] != epoch:
            seed = [self._seed, epoch]
            if self._large:
                self._latest = epoch, self._cached(1, seed)
            else:
                self._latest = (
                    epoch,
                    build_gpt_indices(self.part.lengths, self._seq_length, 1, seed),
                )
        return self._latest[1]

    def _cached(self, request: int, seed: int | list[int]) -> GPTIndices:
        def build(folder: Path) -> None:
            index = build_gpt_indices(self.part.lengths, self._seq_length, request, seed)
            for name in _ARRAYS:
                np.save(folder / f"{name}.npy", getattr(index, name))

        # These are all the inputs of the index, so no change to the files can make it stale.
        key = [hashlib.sha256(self.part.lengths.data).hexdigest(), self._seq_length, request, seed]
        folder = cached_folder(self.part.cache_root, "windows-v1", key, build)
        try:
            maps = [np.load(folder / f"{name}.npy", mmap_mode="r") for name in _ARRAYS]
        except (OSError, ValueError) as error:
            raise DataError(f"the cache {folder} cannot be read ({error}); delete it.") from None
        return GPTIndices(*map(np.asarray, maps))  # a plain array is indexed several times faster


def _count_to(stop: int) -> Array:
    return np.arange(stop, dtype=np.int32 if stop < 2**31 else np.int64)
