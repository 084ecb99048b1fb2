"""The endless order of the training conversations, and the `data_state` that resumes it.

Each file is read in epochs of its own, each under a new shuffle, and a blend walk says which file
is next. Nothing here knows the layout or the batch size. Checkpoints hold the state and count on
the shuffle, so neither can ever change.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.data import blend
from megatron_lite.data.sft.dataset import SFTDataset
from megatron_lite.errors import ConfigError, DataError

SampleRef = tuple[SFTDataset, int]

_STATE_VERSION = 1
_ROUNDS = 8
_START_ANEW = "or start a new run from these weights with --finetune"


class TrainingOrder:
    def __init__(
        self,
        sources: Sequence[SFTDataset],
        weights: Sequence[float] | None,
        seed: int,
        encoding: dict[str, Any],
    ) -> None:
        """Without weights, an epoch holds every conversation of every file exactly once."""
        self._sources, self._seed = sources, seed
        self._weights = blend.normalize_weights(weights or [len(source) for source in sources])
        self._settings = {**encoding, "--seed": seed}
        self._paths = [str(Path(source.path).resolve()) for source in sources]
        self._cursors = np.zeros(len(sources), dtype=np.int64)  # conversations given, ever
        self._walked = self._cursors.copy()  # and since the weights were last changed
        self._resting: list[dict[str, Any]] = []  # files that have left the blend, and may return

    @property
    def epoch(self) -> float:
        return int(self._cursors.sum()) / sum(map(len, self._sources))

    def take(self, count: int) -> list[SampleRef]:
        chosen = blend.build_dataset_index(self._weights, self._walked, count)
        numbers = blend.build_dataset_sample_index(chosen, self._cursors)
        taken = np.bincount(chosen, minlength=len(self._sources))
        self._cursors += taken
        self._walked += taken
        for which in np.flatnonzero(taken).tolist():
            here = chosen == which
            numbers[here] = shuffled(numbers[here], len(self._sources[which]), self._seed)
        return [(self._sources[w], n) for w, n in zip(chosen, numbers.tolist(), strict=True)]

    def state(self) -> dict[str, Any]:
        sources = [
            {
                "path": self._paths[which],
                "contents": source.digest,
                "rows": [source.rows.start, source.rows.stop],
                "conversations": len(source),  # those of the rows that the shuffle permutes
                "weight": float(self._weights[which]),
                "cursor": int(self._cursors[which]),
                "walked": int(self._walked[which]),
            }
            for which, source in enumerate(self._sources)
        ]
        return {
            "recipe": "sft",
            "version": _STATE_VERSION,
            "settings": self._settings,
            "sources": sources + self._resting,
        }

    def resume(self, consumed: int, state: dict[str, Any] | None) -> None:
        """Go on with each file where it stopped, or refuse by name what makes that impossible."""
        if not state:
            self._cursors = blend.samples_per_dataset(self._weights, consumed)
            self._walked = self._cursors.copy()
            return
        self._check_settings(state)
        unclaimed = list(state["sources"])
        saved = [self._claim(which, unclaimed) for which in range(len(self._sources))]
        self._cursors[:] = [entry["cursor"] if entry else 0 for entry in saved]
        if [entry and entry["weight"] for entry in saved] == self._weights.tolist():
            self._walked[:] = [entry["walked"] for entry in saved if entry]
        self._resting = [entry | {"weight": 0.0, "walked": 0} for entry in unclaimed]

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
                    f"go on where it stopped; set it back, {_START_ANEW}."
                )

    def _claim(self, which: int, unclaimed: list[dict[str, Any]]) -> dict[str, Any] | None:
        """A file's saved entry. A file is known by its text, so it may have been moved."""
        source, path = self._sources[which], self._paths[which]
        same = [entry for entry in unclaimed if entry["contents"] == source.digest]
        if not same:
            if any(entry["path"] == path for entry in unclaimed):
                raise DataError(
                    f"the contents of {source.path} have changed since the checkpoint; restore "
                    f"the file, give new rows in a file of their own, {_START_ANEW}."
                )
            return None
        entry = next((entry for entry in same if entry["path"] == path), same[0])
        if range(*entry["rows"]) != source.rows:
            raise ConfigError(
                f"the checkpoint trained on the first {entry['rows'][1]} rows of {source.path}, "
                f"and this run would on {source.rows.stop}; set --split and the evaluation flags, "
                f"which decide what is held out, as they were, {_START_ANEW}."
            )
        if entry["conversations"] != len(source):
            raise DataError(
                f"{entry['conversations']} rows of {source.path} had targets in the checkpoint and "
                f"{len(source)} have now, which would change their order; resume with the versions "
                f"of megatron_lite and transformers that wrote it, {_START_ANEW}."
            )
        unclaimed.remove(entry)
        return entry


def shuffled(numbers: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """What stands at these places of an endless row of permutations of `range(size)`.

    A Feistel network permutes the next larger power of four, and is applied again to whatever it
    sends out of range. It needs no table, and no generator whose stream numpy may change.
    """
    epochs, places = (part.astype(np.uint64) for part in np.divmod(numbers, size))
    keys = _mix(_mix(np.full_like(epochs, seed % 2**64)) + epochs)
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask, unsettled = (1 << bits) - 1, np.arange(len(places))
    while len(unsettled):
        left, right, key = places[unsettled] >> bits, places[unsettled] & mask, keys[unsettled]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(key ^ right) & mask)
        places[unsettled] = left << bits | right
        unsettled = unsettled[places[unsettled] >= size]
    return places.astype(np.int64)


def _mix(values: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's hash, of unsigned 64-bit integers."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31
