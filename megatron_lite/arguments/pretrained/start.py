"""Where a run starts: the rules of --save, --load, --finetune and --pretrained-checkpoint."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from megatron_lite.arguments.pretrained.folders import Found, find_checkpoints
from megatron_lite.arguments.pretrained.manifest import read_manifest
from megatron_lite.config import CheckpointConfig
from megatron_lite.errors import CheckpointError, ConfigError

T = TypeVar("T")

_OWNERS = {"megatron": "a checkpoint of Megatron's", "huggingface": "a Hugging Face model"}


@dataclass(frozen=True)
class Start:
    found: Found
    resume: bool  # False: take the weights, and start at iteration 0
    unasked: bool = False  # a resume from --save, which only the same command may make


def choose_start(flags: CheckpointConfig) -> Start | None:
    """None: there is nothing to load, and no flag says that there has to be."""
    in_place = same_folder(flags.load, flags.save)
    if flags.save and (flags.finetune or not in_place):
        saved = find_checkpoints(flags.save)
        if saved and not _loads_one_of_its_own(flags):
            _check_same_command(saved, flags)
            return Start(saved, resume=True, unasked=True)
        if saved and (flags.finetune or saved.kind != "megatron_lite"):
            raise _occupied(saved)
    if flags.load and (found := find_checkpoints(flags.load, flags.ckpt_step)):
        if found.kind != "megatron_lite" and not flags.finetune:
            raise ConfigError(
                f"--load {flags.load} holds {_OWNERS[found.kind]}, of which only the weights can "
                "be read. Add --finetune, or name it with --pretrained-checkpoint, and give "
                "--save a folder of its own. Nothing was changed."
            )
        return Start(found, resume=not flags.finetune)
    if flags.pretrained_checkpoint:
        return Start(_find_pretrained(flags.pretrained_checkpoint, flags.ckpt_step), resume=False)
    for flag, insists in (
        ("--exit-on-missing-checkpoint", flags.exit_on_missing_checkpoint),
        ("--ckpt-step", flags.ckpt_step is not None),
        ("--finetune", flags.finetune and not in_place),
    ):
        if flags.load and insists:
            raise ConfigError(f"--load {flags.load} holds no checkpoint, and {flag} needs one.")
    return None


def first_whole(
    found: Found, attempt: Callable[[Path], T], say: Callable[[str], None] = lambda _: None
) -> T:
    """`attempt` on the newest checkpoint that it does not find damaged."""
    for note in found.notes:
        say(note)
    causes = []
    for folder, older in zip(found.candidates, (*found.candidates[1:], None), strict=True):
        try:
            return attempt(folder)
        except CheckpointError as error:
            causes.append(str(error))
            if older:
                say(f"WARNING: {error}; falling back to {older}")
    raise CheckpointError(f"{found.location} has no whole checkpoint: {'; '.join(causes)}")


def same_folder(first: str | None, second: str | None) -> bool:
    return bool(first and second and os.path.realpath(first) == os.path.realpath(second))


def _find_pretrained(location: str, step: int | None) -> Found:
    if found := find_checkpoints(location, step):
        return found
    if Path(location).is_dir() and not (Path(location) / "config.json").exists():
        raise ConfigError(
            f"--pretrained-checkpoint {location} holds no checkpoint: it has no iter_* folder, "
            "checkpoint.json, .metadata or config.json."
        )
    return Found("huggingface", location)


def _loads_one_of_its_own(flags: CheckpointConfig) -> bool:
    load = Path(flags.load or "")
    return load.name.startswith("iter_") and same_folder(str(load.parent), flags.save)


def _check_same_command(saved: Found, flags: CheckpointConfig) -> None:
    if saved.kind != "megatron_lite":
        raise _occupied(saved)
    if saved.candidates == (Path(saved.location),):
        raise ConfigError(f"--save {saved.location} is itself a checkpoint; give a new folder.")
    if _origin(first_whole(saved, read_manifest).config.checkpoint) != _origin(flags):
        raise _occupied(saved)


def _origin(flags: CheckpointConfig) -> tuple[object, ...]:
    """Where the command would start if --save were empty."""
    load, save, pretrained = (
        path and os.path.normpath(path)
        for path in (flags.load, flags.save, flags.pretrained_checkpoint)
    )
    return None if load == save else load, pretrained, flags.finetune, flags.ckpt_step


def _occupied(saved: Found) -> ConfigError:
    if saved.kind != "megatron_lite":
        return ConfigError(
            f"--save {saved.location} holds {_OWNERS[saved.kind]}; give --save a folder of its "
            "own. Nothing was changed."
        )
    return ConfigError(
        f"--save {saved.location} holds the checkpoints of a run that started elsewhere. Give "
        f"--save a new folder, or go on with that run by --load {saved.location} without "
        "--finetune. Nothing was changed."
    )
