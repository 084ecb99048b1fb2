"""Finds checkpoints in a folder, by Megatron's tracker file and `iter_*` names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.manifest import MANIFEST

TRACKER = "latest_checkpointed_iteration.txt"
# The tracker's next contents, written before a checkpoint is renamed into place. It distinguishes
# a save killed just before updating the tracker from a tracker that the user set back on purpose.
NEXT_TRACKER = f".{TRACKER}.next"

CheckpointKind = Literal["megatron_lite", "megatron", "huggingface"]


@dataclass(frozen=True)
class FoundCheckpoints:
    """The checkpoints at one location, and the notes to print when loading from there."""

    kind: CheckpointKind
    location: str  # as given: a folder, or a name on the Hugging Face Hub
    candidates: tuple[Path, ...] = ()  # the checkpoint to load, then those to fall back on
    notes: tuple[str, ...] = ()


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_iterations(root: Path) -> list[int]:
    """The iterations that have a folder in `root`, newest first."""
    matches = (re.fullmatch(r"iter_([0-9]{7}|[1-9][0-9]{7,})", p.name) for p in _list_folder(root))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def tracked_folder(root: Path, tracker: str) -> Path | None:
    """The folder that a tracker file names, or None if either is missing or invalid."""
    try:
        with (root / tracker).open("rb") as file:
            raw = file.read(64)
    except OSError:
        return None
    text = raw.decode("utf-16" if b"\0" in raw else "utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[0-9]{1,18}|release", text):
        return None
    folder = root / text if text == "release" else iteration_folder(root, int(text))
    return folder if folder.is_dir() else None


def find_checkpoints(location: str, step: int | None = None) -> FoundCheckpoints | None:
    """Inspect a save folder, an `iter_*` folder or a model folder. None if it has no checkpoint."""
    root = Path(location)
    iterations = saved_iterations(root)
    if not iterations and (kind := _kind_of(root)):
        if step is not None and root.name != iteration_folder(root, step).name:
            raise ConfigError(f"--ckpt-step {step} needs a save folder, which {root} is not.")
        return FoundCheckpoints(kind, location, (root,))
    folders = [iteration_folder(root, iteration) for iteration in iterations]
    latest = tracked_folder(root, NEXT_TRACKER) or tracked_folder(root, TRACKER)
    notes = []
    if not folders and not latest:
        if (root / TRACKER).exists():
            raise CheckpointError(
                f"{root / TRACKER} names a checkpoint that is not there, and {root} has no other; "
                "restore it, or remove that file to start a new run."
            )
        return None
    if step is not None:
        if step not in iterations:
            raise ConfigError(f"--ckpt-step {step}: {root} has iterations {sorted(iterations)}.")
        folders = [iteration_folder(root, step)]
    elif latest is None:
        notes.append(
            f"WARNING: {root / TRACKER} is missing, damaged or names a checkpoint that is not "
            "there; falling back to the newest whole checkpoint"
        )
    elif latest not in folders:
        folders = [latest]
    elif latest != folders[0]:
        notes.append(f"{root / TRACKER} names {latest.name}, so {folders[0].name} is passed over")
        folders = folders[folders.index(latest) :]
    kinds = (kind for folder in folders if (kind := _kind_of(folder)))
    return FoundCheckpoints(next(kinds, "megatron_lite"), location, tuple(folders), tuple(notes))


def _kind_of(folder: Path) -> CheckpointKind | None:
    names = [path.name for path in _list_folder(folder)]
    if any(re.fullmatch(rf"{MANIFEST}|rank_\d+\.safetensors", name) for name in names):
        return "megatron_lite"
    if any(re.fullmatch(r"\.metadata|.*\.distcp|mp_rank_[\d_]+", name) for name in names):
        return "megatron"
    weights = (".safetensors", ".bin", ".gguf")
    if "config.json" in names and any(name.endswith(weights) for name in names):
        return "huggingface"
    return None


def _list_folder(folder: Path) -> Iterator[Path]:
    try:
        yield from folder.iterdir()
    except FileNotFoundError:
        return
    except NotADirectoryError:
        raise ConfigError(f"{folder} is a file; give the folder of a checkpoint.") from None
    except OSError as error:
        raise CheckpointError(f"cannot list {folder}: {error.strerror}") from error
