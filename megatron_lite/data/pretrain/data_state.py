"""Pretraining's `data_state`: the position in the data, and how it resumes under changed flags.

The JSON form is part of the checkpoint format, so the dataclasses' fields must never be renamed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from megatron_lite.data.pretrain.cyclic import CyclicOrder
from megatron_lite.errors import CheckpointError, ConfigError, DataError

_OR_RESTART = "or add --finetune to keep only the weights"


@dataclass(frozen=True)
class DatasetState:
    """The position in one dataset of the blend."""

    path: str  # as last given; the fingerprint identifies the dataset, so it may move
    fingerprint: str
    first_sequence: int
    num_sequences: int
    request: int  # the sample count first requested of it, which Megatron's shuffle depends on
    weight: float  # normalised; 0 for a dataset that was removed from the blend
    cursor: int = 0  # samples consumed from it
    walked: int = 0  # samples consumed since the weights last changed


@dataclass(frozen=True)
class DataState:
    """The position in the whole blend, and the settings that its order depends on."""

    seq_length: int
    seed: int
    sources: tuple[DatasetState, ...]  # the blend's datasets in order, then removed ones
    cyclic: CyclicOrder | None = None  # resumes from the run's consumed samples, not from cursors

    def to_json(self) -> dict[str, Any]:
        return {
            "recipe": "pretrain",
            "seq_length": self.seq_length,
            "seed": self.seed,
            "sources": [dict(vars(dataset)) for dataset in self.sources],
            "cyclic": self.cyclic and dict(vars(self.cyclic)),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved.get("recipe") != "pretrain":
            raise ConfigError(
                "the checkpoint in --load is not from a pretraining run; add --finetune to "
                "pretrain from its weights."
            )
        try:
            sources = tuple(DatasetState(**dataset) for dataset in saved["sources"])
            cyclic = saved["cyclic"] and CyclicOrder(**saved["cyclic"])
            return cls(saved["seq_length"], saved["seed"], sources, cyclic)
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"the checkpoint's data position is damaged: {error}") from None


def resume_state(saved: DataState, planned: DataState) -> DataState:
    """Return the planned blend, with each saved dataset continuing where it stopped."""
    _check_settings(saved, planned)
    matches, dropped = _match_datasets(saved.sources, planned.sources)
    pairs = list(zip(matches, planned.sources, strict=True))
    same_blend = all(
        old and math.isclose(old.weight, new.weight, rel_tol=1e-12) for old, new in pairs
    )
    if saved.cyclic and not (same_blend and tuple(matches) == saved.sources):
        raise ConfigError(
            "--dataloader-type cyclic cannot go on with other datasets or weights than the "
            f"checkpoint's; restore them, {_OR_RESTART}."
        )
    sources = [replace(old, path=new.path, weight=new.weight) if old else new for old, new in pairs]
    sources += [replace(old, weight=0.0) for old in dropped]
    if not same_blend:
        sources = [replace(dataset, walked=0) for dataset in sources]
    return replace(saved, sources=tuple(sources))


def _check_settings(saved: DataState, planned: DataState) -> None:
    def settings(state: DataState) -> list[str]:
        loader = f"--dataloader-type {'cyclic' if state.cyclic else 'single'}"
        if state.cyclic and not state.cyclic.data_sharding:
            loader += " --no-data-sharding"
        return [f"--seq-length {state.seq_length}", f"--seed {state.seed}", loader]

    for before, now in zip(settings(saved), settings(planned), strict=True):
        if before != now:
            raise ConfigError(
                f"{now} cannot continue the checkpoint's sample order, which was drawn with "
                f"{before}; restore that, {_OR_RESTART}."
            )


def _match_datasets(
    saved: Sequence[DatasetState], planned: Sequence[DatasetState]
) -> tuple[list[DatasetState | None], list[DatasetState]]:
    """Return each planned dataset's saved state (or None), and the saved states left over."""
    unmatched = [(Path(old.path).resolve(), old) for old in saved]
    paths = [Path(new.path).resolve() for new in planned]
    matches: list[DatasetState | None] = [None] * len(planned)
    for may_have_moved in (False, True):  # match by path first, to tell identical copies apart
        for j, new in enumerate(planned):
            for path, old in unmatched if matches[j] is None else ():
                if old.fingerprint == new.fingerprint and (may_have_moved or path == paths[j]):
                    _check_same_split(old, new)
                    matches[j] = old
                    unmatched.remove((path, old))
                    break
    unmatched_paths = {path for path, _ in unmatched}
    for new, path, found in zip(planned, paths, matches, strict=True):
        if found is None and path in unmatched_paths:
            raise DataError(
                f"the contents of {new.path} have changed since the checkpoint was saved; restore "
                f"the files, give the new data a new name, {_OR_RESTART}."
            )
    return matches, [old for _, old in unmatched]


def _check_same_split(old: DatasetState, new: DatasetState) -> None:
    if (old.first_sequence, old.num_sequences) != (new.first_sequence, new.num_sequences):
        raise ConfigError(
            f"--split now gives training {new.num_sequences} sequences of {new.path}, and the "
            f"checkpoint's order is over {old.num_sequences}; restore the split, {_OR_RESTART}."
        )
