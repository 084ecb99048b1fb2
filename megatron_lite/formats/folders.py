"""Finds checkpoints in a folder, by Megatron's tracker file and `iter_*` names."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats.manifest import MANIFEST, read_manifest
from megatron_lite.formats.storage import is_file, is_folder, read_range, with_retries

TRACKER = "latest_checkpointed_iteration.txt"
# The tracker's next contents, written before a checkpoint is renamed into place. It distinguishes
# a save killed just before updating the tracker from a tracker that the user set back on purpose.
NEXT_TRACKER = f".{TRACKER}.next"
RUINED = "ruined.txt"  # in a checkpoint whose weights have given a loss that is not finite
VOCABULARY = "vocabulary.json"  # in an export to Megatron: the rows that are not padding
PEFT_CONFIG = "adapter_config.json"

CheckpointKind = Literal["megatron_lite", "megatron", "huggingface", "peft"]


@dataclass(frozen=True)
class FoundCheckpoints:
    """The checkpoints at one location, and the notes to print when loading from there."""

    kind: CheckpointKind
    location: str  # as given: a folder, or a name on the Hugging Face Hub
    candidates: tuple[Path, ...] = ()  # the checkpoint to load, then those to fall back on
    notes: tuple[str, ...] = ()
    ruined: Mapping[Path, str] = field(default_factory=dict)  # candidates to pass over, and why


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_iterations(root: Path) -> list[int]:
    """The iterations that have a folder in `root`, newest first."""
    matches = (re.fullmatch(r"iter_([0-9]{7}|[1-9][0-9]{7,})", name) for name in names_in(root))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def tracked_folder(root: Path, tracker: str) -> Path | None:
    """The folder that a tracker file names, or None if either is missing or invalid."""
    if not is_file(root / tracker):
        return None
    raw = read_range(root / tracker, 0, 64)
    text = raw.decode("utf-16" if b"\0" in raw else "utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[0-9]{1,18}|release", text):
        return None
    folder = root / text if text == "release" else iteration_folder(root, int(text))
    return folder if is_folder(folder) else None


def find_checkpoints(location: str, step: int | None = None) -> FoundCheckpoints | None:
    """Inspect a save folder, an `iter_*` folder or a model folder. None if it has no checkpoint."""
    root = Path(location)
    iterations = saved_iterations(root)
    if not iterations and (kind := _kind_of(root)):
        if step is not None and root.name != iteration_folder(root, step).name:
            raise ConfigError(f"--ckpt-step {step} needs a save folder, which {root} is not.")
        return _explicit_checkpoint(kind, location, root)
    folders = [iteration_folder(root, iteration) for iteration in iterations]
    latest = tracked_folder(root, NEXT_TRACKER) or tracked_folder(root, TRACKER)
    notes = []
    if not folders and not latest:
        if is_file(root / TRACKER):
            raise CheckpointError(
                f"{root / TRACKER} names a checkpoint that is not there, and {root} has no other; "
                "restore it, or remove that file to start a new run."
            )
        return None
    if step is not None:
        if step not in iterations:
            raise ConfigError(f"--ckpt-step {step}: {root} has iterations {sorted(iterations)}.")
        folder = iteration_folder(root, step)
        return _explicit_checkpoint(_kind_of(folder) or "megatron_lite", location, folder)
    if latest is None:
        notes.append(
            f"WARNING: {root / TRACKER} is missing, damaged or names a checkpoint that is not "
            "there; falling back to the newest whole checkpoint"
        )
    elif latest not in folders:
        folders = [latest]
    elif latest != folders[0]:
        notes.append(f"{root / TRACKER} names {latest.name}, so {folders[0].name} is passed over")
        folders = folders[folders.index(latest) :]
    kind = next(filter(None, map(_kind_of, folders)), None) or "megatron_lite"
    ruined = _newest_ruined(folders) if kind == "megatron_lite" else {}
    return FoundCheckpoints(kind, location, tuple(folders), tuple(notes), ruined)


def why_ruined(folder: Path) -> str | None:
    """The evidence that a checkpoint's weights are bad, if any. Raises if it cannot be opened."""
    if is_file(folder / RUINED):
        return read_range(folder / RUINED, 0, 500).decode(errors="replace").strip() or RUINED
    loss = read_manifest(folder).validation_loss  # version 0.1.0 saved whatever the score was
    return None if loss is None or math.isfinite(loss) else f"its validation loss is {loss}"


def _explicit_checkpoint(kind: CheckpointKind, location: str, folder: Path) -> FoundCheckpoints:
    """A checkpoint that the user has named is loaded even if it is ruined."""
    ruined = _newest_ruined([folder]) if kind == "megatron_lite" else {}
    notes = (f"WARNING: {folder} holds ruined weights ({why})" for why in ruined.values())
    return FoundCheckpoints(kind, location, (folder,), tuple(notes))


def _newest_ruined(folders: Sequence[Path]) -> dict[Path, str]:
    """The ruined checkpoints that are newer than the newest good one."""
    ruined = {}
    for folder in folders:
        try:
            if not (why := why_ruined(folder)):
                break
            ruined[folder] = why
        except StorageError:
            raise
        except (CheckpointError, ConfigError):  # loading it will say what is wrong
            continue
    return ruined


def _kind_of(folder: Path) -> CheckpointKind | None:
    names = names_in(folder)
    if any(re.fullmatch(rf"{MANIFEST}|rank_\d+\.safetensors", name) for name in names):
        return "megatron_lite"
    if any(re.fullmatch(r"\.metadata|.*\.distcp|mp_rank_[\d_]+", name) for name in names):
        return "megatron"
    weights = (".safetensors", ".bin", ".gguf")
    of_model = (name for name in names if not name.startswith(("adapter_model", "training_args")))
    if "config.json" in names and any(name.endswith(weights) for name in of_model):
        return "huggingface"
    return "peft" if PEFT_CONFIG in names else None


def names_in(folder: Path) -> list[str]:
    """The sorted names in a folder, and none if there is no such folder."""
    try:
        return with_retries(lambda: sorted(path.name for path in folder.iterdir()), folder)
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        outer = next((f" lies in {path}, which" for path in folder.parents if path.is_file()), "")
        raise ConfigError(f"{folder}{outer} is a file; give the folder of a checkpoint.") from None
