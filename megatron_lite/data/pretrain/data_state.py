"""Where the training data stands, as a checkpoint stores it, and how a changed plan continues it.

The JSON form is part of the checkpoint format: these fields are kept for good.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.data.pretrain.cyclic import CyclicOrder
from megatron_lite.errors import CheckpointError, ConfigError, DataError

_OR_RESTART = "or add --finetune to keep only the weights"


@dataclass(frozen=True)
class SourceState:
    path: str  # as it was last typed; a dataset is known by its fingerprint, and may move
    fingerprint: str
    first_sequence: int
    num_sequences: int
    request: int  # the samples first asked of it, on which Megatron's order depends
    weight: float  # normalised; 0 for a source that has left the blend
    cursor: int = 0  # samples taken from it
    walked: int = 0  # those of them taken since the weights last changed


@dataclass(frozen=True)
class DataState:
    seq_length: int
    seed: int
    sources: tuple[SourceState, ...]  # those in the blend come first, in its order
    cyclic: CyclicOrder | None = None  # which goes by the run's sample count, not by cursors

    def to_json(self) -> dict[str, Any]:
        return {
            "recipe": "pretrain",
            "seq_length": self.seq_length,
            "seed": self.seed,
            "sources": [dict(vars(source)) for source in self.sources],
            "cyclic": self.cyclic and dict(vars(self.cyclic)),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> DataState:
        if saved.get("recipe") != "pretrain":
            raise ConfigError(
                "the checkpoint in --load is not from a pretraining run; add --finetune to "
                "pretrain from its weights."
            )
        try:
            sources = tuple(SourceState(**source) for source in saved["sources"])
            cyclic = saved["cyclic"] and CyclicOrder(**saved["cyclic"])
            return cls(saved["seq_length"], saved["seed"], sources, cyclic)
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"the checkpoint's data position is damaged: {error}") from None


def continue_state(saved: DataState, planned: DataState) -> DataState:
    """The planned blend, with each source that the checkpoint knows going on where it stopped."""
    _check_settings(saved, planned)
    olds, dropped = _match_sources(saved.sources, planned.sources)
    pairs = list(zip(olds, planned.sources, strict=True))
    same_blend = all(
        old and math.isclose(old.weight, new.weight, rel_tol=1e-12) for old, new in pairs
    )
    if saved.cyclic and not (same_blend and tuple(olds) == saved.sources):
        raise ConfigError(
            "--dataloader-type cyclic cannot go on with other datasets or weights than the "
            f"checkpoint's; restore them, {_OR_RESTART}."
        )
    sources = [
        replace(old, path=new.path, weight=new.weight) if old else new for old, new in pairs
    ] + [replace(old, weight=0.0) for old in dropped]
    if not same_blend:
        sources = [replace(source, walked=0) for source in sources]
    return replace(saved, sources=tuple(sources))


def _check_settings(saved: DataState, planned: DataState) -> None:
    def settings(state: DataState) -> list[str]:
        loader = f"--dataloader-type {'cyclic' if state.cyclic else 'single'}"
        if state.cyclic and not state.cyclic.data_sharding:
            loader += " --no-data-sharding"
        return [f"--seq-length {state.seq_length}", f"--seed {state.seed}", loader]

    for then, now in zip(settings(saved), settings(planned), strict=True):
        if then != now:
            raise ConfigError(
                f"{now} cannot continue the checkpoint's sample order, which was drawn with "
                f"{then}; restore that, {_OR_RESTART}."
            )


def _match_sources(
    saved: Sequence[SourceState], planned: Sequence[SourceState]
) -> tuple[list[SourceState | None], list[SourceState]]:
    """Each planned source's saved self, if it has one, and the saved sources that are left."""
    left = [(Path(old.path).resolve(), old) for old in saved]
    places = [Path(new.path).resolve() for new in planned]
    olds: list[SourceState | None] = [None] * len(planned)
    for may_have_moved in (False, True):  # copies of one dataset are told apart by their paths
        for j, new in enumerate(planned):
            for place, old in left if olds[j] is None else ():
                if old.fingerprint == new.fingerprint and (may_have_moved or place == places[j]):
                    _check_same_split(old, new)
                    olds[j] = old
                    left.remove((place, old))
                    break
    vacated = {place for place, _ in left}
    for new, place, found in zip(planned, places, olds, strict=True):
        if found is None and place in vacated:
            raise DataError(
                f"the contents of {new.path} have changed since the checkpoint was saved; restore "
                f"the files, give the new data a new name, {_OR_RESTART}."
            )
    return olds, [old for _, old in left]


def _check_same_split(old: SourceState, new: SourceState) -> None:
    if (old.first_sequence, old.num_sequences) != (new.first_sequence, new.num_sequences):
        raise ConfigError(
            f"--split now gives training {new.num_sequences} sequences of {new.path}, and the "
            f"checkpoint's order is over {old.num_sequences}; restore the split, {_OR_RESTART}."
        )
