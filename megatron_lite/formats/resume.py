"""Decides where a run starts, from --save, --load, --finetune and --pretrained-checkpoint."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from megatron_lite.config import CheckpointConfig
from megatron_lite.errors import CheckpointError, ConfigError, Error, StorageError
from megatron_lite.formats.folders import FoundCheckpoints, find_checkpoints, iteration_folder
from megatron_lite.formats.manifest import Origin, read_manifest
from megatron_lite.formats.storage import is_file, is_folder, real_path

T = TypeVar("T")

_KIND_NAMES = {
    "megatron": "a checkpoint of Megatron's",
    "huggingface": "a Hugging Face model",
    "peft": "a PEFT adapter",
}


@dataclass(frozen=True)
class StartPoint:
    """What a run loads at its start, and how much of it."""

    found: FoundCheckpoints
    resume: bool  # False: load only the weights, and start at iteration 0
    auto_resume: bool = False  # resumed from --save, which requires the same command


def choose_start(flags: CheckpointConfig, skip_train: bool, rank: int = 0) -> StartPoint | None:
    """Choose the checkpoint to start from. None means random weights, which no flag forbids.

    A checkpoint records rank 0's paths, so no other `rank` compares its own with them.
    """
    in_place = same_folder(flags.load, flags.save)
    if flags.save and (flags.finetune or not in_place):
        saved = find_checkpoints(flags.save)
        if saved and not _loads_iteration_of_save(flags):
            saved = _check_same_origin(saved, flags, skip_train, rank)
            return StartPoint(saved, resume=True, auto_resume=True)
        if saved and (flags.finetune or saved.kind != "megatron_lite"):
            raise _save_folder_taken(saved)
    elif in_place and not skip_train and (saved := _saved_after_ckpt_step(flags)):
        return StartPoint(saved, resume=True, auto_resume=True)
    if flags.load and (found := find_checkpoints(flags.load, flags.ckpt_step)):
        if found.kind != "megatron_lite" and not flags.finetune:
            raise ConfigError(
                f"--load {flags.load} holds {_KIND_NAMES[found.kind]}, of which only the weights "
                "can be read. Add --finetune, or name it with --pretrained-checkpoint, and give "
                "--save a folder of its own. Nothing was changed."
            )
        if _loads_iteration_of_save(flags) and not skip_train:
            note = (
                f"WARNING: every start of this command goes back to {flags.load}; a job that may "
                f"be requeued needs --load {flags.save}, with --ckpt-step to go back once"
            )
            found = replace(found, notes=(*found.notes, note))
        return StartPoint(found, resume=not flags.finetune)
    if pretrained := flags.pretrained_checkpoint:
        return StartPoint(_find_pretrained(pretrained, flags.ckpt_step), resume=False)
    for flag, given in (
        ("--exit-on-missing-checkpoint", flags.exit_on_missing_checkpoint),
        ("--ckpt-step", flags.ckpt_step is not None),
        ("--moe-use-upcycling", flags.moe_use_upcycling),
        ("--finetune", flags.finetune and not in_place),
    ):
        if flags.load and given:
            raise ConfigError(f"--load {flags.load} holds no checkpoint, and {flag} needs one.")
    return None


def relocate(start: StartPoint, theirs: CheckpointConfig, ours: CheckpointConfig) -> StartPoint:
    """Another rank's choice under this rank's paths, which may name a copy on its own node."""
    found, old = start.found, start.found.location
    names = ("save", "load", "pretrained_checkpoint")
    new = next(getattr(ours, name) for name in names if getattr(theirs, name) == old)
    moved = {folder: Path(new, folder.relative_to(old)) for folder in found.candidates}
    ruined = {moved[folder]: why for folder, why in found.ruined.items()}
    found = replace(found, location=new, candidates=tuple(moved.values()), ruined=ruined)
    return replace(start, found=found)


def load_newest_valid(
    found: FoundCheckpoints,
    attempt: Callable[[Path], T],
    say: Callable[[str], None] = lambda _: None,
) -> T:
    """Call `attempt` on each candidate, newest first, until one is neither damaged nor ruined."""
    for note in found.notes:
        say(note)
    causes = []
    for folder, older in zip(found.candidates, (*found.candidates[1:], None), strict=True):
        try:
            if why := found.ruined.get(folder):
                raise CheckpointError(
                    f"{folder} holds ruined weights ({why}), which only --ckpt-step loads"
                )
            return attempt(folder)
        except StorageError:
            raise
        except CheckpointError as error:
            causes.append(str(error))
            if older:
                say(f"WARNING: {error}; falling back to {older}")
    raise CheckpointError(f"{found.location} has no whole checkpoint: {'; '.join(causes)}")


def same_folder(first: str | None, second: str | None) -> bool:
    return bool(first and second and real_path(first) == real_path(second))


def origin_of(flags: CheckpointConfig) -> Origin:
    load, save, pretrained = (
        path and os.path.normpath(path)
        for path in (flags.load, flags.save, flags.pretrained_checkpoint)
    )
    return Origin(None if load == save else load, pretrained, flags.finetune, flags.ckpt_step)


def start_over_advice(flags: CheckpointConfig) -> str:
    """The flags that restart a command which found its own checkpoints in --save."""
    if flags.load and flags.ckpt_step is not None and same_folder(flags.load, flags.save):
        return f"--load {iteration_folder(Path(flags.load), flags.ckpt_step)} to go back again"
    return "--save a new folder"


def _find_pretrained(location: str, step: int | None) -> FoundCheckpoints:
    if found := find_checkpoints(location, step):
        return found
    if is_folder(Path(location)) and not is_file(Path(location) / "config.json"):
        raise ConfigError(
            f"--pretrained-checkpoint {location} holds no checkpoint: it has no iter_* folder, "
            "checkpoint.json, .metadata or config.json."
        )
    return FoundCheckpoints("huggingface", location)


def _loads_iteration_of_save(flags: CheckpointConfig) -> bool:
    load = Path(flags.load or "")
    return load.name.startswith("iter_") and same_folder(str(load.parent), flags.save)


def _check_same_origin(
    saved: FoundCheckpoints, flags: CheckpointConfig, skip_train: bool, rank: int
) -> FoundCheckpoints:
    """Return --save's checkpoints if their run was started by these flags, or else refuse."""
    if saved.kind != "megatron_lite":
        raise _save_folder_taken(saved)
    if saved.candidates == (Path(saved.location),):
        raise ConfigError(f"--save {saved.location} is itself a checkpoint; give a new folder.")
    theirs, ours = load_newest_valid(saved, read_manifest).origin, origin_of(flags)
    if rank:
        ours = replace(theirs, ckpt_step=ours.ckpt_step)
    if theirs == ours:
        return saved
    if skip_train and theirs == replace(ours, ckpt_step=theirs.ckpt_step):
        return find_checkpoints(saved.location, flags.ckpt_step) or saved
    raise _save_folder_taken(saved)


def _saved_after_ckpt_step(flags: CheckpointConfig) -> FoundCheckpoints | None:
    """Checkpoints saved under this --ckpt-step. A requeued job resumes them, to make progress."""
    if flags.save and (step := flags.ckpt_step) is not None:
        try:
            saved = find_checkpoints(flags.save)
            if saved and load_newest_valid(saved, read_manifest).settings.ckpt_step == step:
                return saved
        except StorageError:
            raise
        except Error:  # the requested step may be valid even if the newest is not
            return None
    return None


def _save_folder_taken(saved: FoundCheckpoints) -> ConfigError:
    if saved.kind != "megatron_lite":
        return ConfigError(
            f"--save {saved.location} holds {_KIND_NAMES[saved.kind]}; give --save a folder of "
            "its own. Nothing was changed."
        )
    return ConfigError(
        f"--save {saved.location} holds the checkpoints of a run that started elsewhere. Give "
        f"--save a new folder, or go on with that run by --load {saved.location} without "
        "--finetune. Nothing was changed."
    )
