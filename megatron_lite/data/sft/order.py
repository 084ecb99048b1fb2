"""The endless order of SFT's training conversations, and the `data_state` that resumes it.

Each file has its own epochs, each with a new shuffle, and Megatron's blend picks the next file. The
order is independent of the layout and the batch size. Checkpoints store the state and rely on the
shuffle, so neither may ever change.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.data.blend import BlendSampler, normalize_weights
from megatron_lite.data.sft.dataset import SFTDataset
from megatron_lite.errors import ConfigError, DataError

SampleRef = tuple[SFTDataset, int]  # a dataset, and a conversation's index in it

_STATE_VERSION = 1
_FEISTEL_ROUNDS = 8
_OR_NEW_RUN = "or start a new run from these weights with --finetune"


class TrainingOrder:
    """An endless blend of SFT files. With no weights, an epoch holds each conversation once."""

    def __init__(
        self,
        datasets: Sequence[SFTDataset],
        weights: Sequence[float] | None,
        seed: int,
        encoding: dict[str, Any],
        extra_state: dict[str, Any] | None = None,
    ) -> None:
        self._datasets, self._seed, self._extra_state = datasets, seed, extra_state or {}
        self._sizes = [dataset.epoch_length for dataset in datasets]
        self._blend = BlendSampler(normalize_weights(weights or self._sizes))
        self._settings = {**encoding, "--seed": seed}
        self._paths = [str(Path(dataset.path).resolve()) for dataset in datasets]
        self._removed: list[dict[str, Any]] = []  # saved files that are not in the blend now

    @property
    def epoch(self) -> float:
        return int(self._blend.cursors.sum()) / sum(self._sizes)

    def take(self, count: int) -> list[SampleRef]:
        """Advance by `count` places, and return references to their conversations.

        Only a run of the first release has empty places, and so may get fewer.
        """
        while True:
            files, samples = self._blend.take(count)
            for j in np.unique(files).tolist():
                selected, places = files == j, self._datasets[j].places
                shuffled = shuffled_indices(samples[selected], self._sizes[j], self._seed)
                samples[selected] = shuffled if places is None else places[shuffled]
            pairs = zip(files, samples.tolist(), strict=True)
            if refs := [(self._datasets[j], n) for j, n in pairs if n >= 0]:
                return refs

    def state(self) -> dict[str, Any]:
        sources = [
            {
                "path": self._paths[j],
                "contents": dataset.digest,
                "rows": [dataset.rows.start, dataset.rows.stop],
                "conversations": self._sizes[j],  # the rows with targets, which are shuffled
                "weight": float(self._blend.weights[j]),
                "cursor": int(self._blend.cursors[j]),
                "walked": int(self._blend.counts[j]),
            }
            for j, dataset in enumerate(self._datasets)
        ]
        return {
            "recipe": "sft",
            "version": _STATE_VERSION,
            "settings": self._settings,
            "sources": sources + self._removed,
            **self._extra_state,
        }

    def resume(self, consumed: int, state: dict[str, Any] | None) -> str | None:
        """Continue each file where it stopped, or raise an error naming what prevents that.

        Returns a warning if a new file stands in for a saved one, as a faulty copy of it would.
        """
        if not state:
            self._blend.seek(consumed)
            return None
        self._check_settings(state)
        unmatched = list(state["sources"])
        saved = [self._pop_saved_entry(j, unmatched) for j in range(len(self._datasets))]
        self._blend.cursors[:] = [entry["cursor"] if entry else 0 for entry in saved]
        if [entry and entry["weight"] for entry in saved] == self._blend.weights.tolist():
            self._blend.counts[:] = [entry["walked"] for entry in saved if entry]
        self._removed = [entry | {"weight": 0.0, "walked": 0} for entry in unmatched]
        new = [file.path for file, entry in zip(self._datasets, saved, strict=True) if not entry]
        if new and (gone := [entry["path"] for entry in unmatched if entry["weight"]]):
            return (
                f"WARNING: the checkpoint trained on {gone[0]}, which this run does not read. "
                f"{new[0]} has other contents, so it starts as a new file. If it is meant to be a "
                "copy, stop the run, and check that no shard or row is missing"
            )
        return None

    def _check_settings(self, state: dict[str, Any]) -> None:
        if state.get("recipe") != "sft":
            raise ConfigError(
                "--load holds a pretraining run, which fine-tuning cannot resume; give it as "
                "--pretrained-checkpoint, or add --finetune."
            )
        if state["version"] > _STATE_VERSION:
            raise ConfigError("--load was written by a newer megatron_lite; upgrade to resume it.")
        for flag, before in state["settings"].items():
            if (now := self._settings[flag]) != before:
                raise ConfigError(
                    f"{flag} was {before} in the checkpoint and is now {now}, so the data cannot "
                    f"go on where it stopped; set it back, {_OR_NEW_RUN}."
                )

    def _pop_saved_entry(self, j: int, unmatched: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Remove and return file j's saved entry. It is matched by content, so it may move."""
        dataset, path = self._datasets[j], self._paths[j]
        same = [entry for entry in unmatched if entry["contents"] == dataset.digest]
        if not same:
            if any(entry["path"] == path for entry in unmatched):
                raise DataError(
                    f"the contents of {dataset.path} have changed since the checkpoint; restore "
                    f"the file, give new rows in a file of their own, {_OR_NEW_RUN}."
                )
            return None
        entry = next((entry for entry in same if entry["path"] == path), same[0])
        if range(*entry["rows"]) != dataset.rows:
            raise ConfigError(
                f"the checkpoint trained on the first {entry['rows'][1]} rows of {dataset.path}, "
                f"and this run on the first {dataset.rows.stop}; restore --split and the "
                f"evaluation flags, which decide what is held out, {_OR_NEW_RUN}."
            )
        if entry["conversations"] != dataset.epoch_length:
            raise DataError(
                f"{entry['conversations']} rows of {dataset.path} had targets in the checkpoint "
                f"and {len(dataset)} have now, which would change their order; resume with the "
                f"versions of megatron_lite and transformers that wrote it, {_OR_NEW_RUN}."
            )
        unmatched.remove(entry)
        return entry


def shuffled_indices(samples: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Map sample numbers to indices in `range(size)`, with a new permutation in each epoch.

    The permutation is a Feistel network over the next power of four, repeated on any result that is
    out of range (cycle walking). It needs no table, and no generator whose stream numpy may change.
    """
    epochs, indices = (part.astype(np.uint64) for part in np.divmod(samples, size))
    keys = _splitmix64(_splitmix64(np.full_like(epochs, seed % 2**64)) + epochs)
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask, pending = (1 << bits) - 1, np.arange(len(indices))
    while len(pending):
        left, right, key = indices[pending] >> bits, indices[pending] & mask, keys[pending]
        for _ in range(_FEISTEL_ROUNDS):
            key = _splitmix64(key)
            left, right = right, left ^ (_splitmix64(key ^ right) & mask)
        indices[pending] = left << bits | right
        pending = pending[indices[pending] >= size]
    return indices.astype(np.int64)


def _splitmix64(values: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's hash, of unsigned 64-bit integers."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31
