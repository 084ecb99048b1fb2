"""Checkpoint retention: which of a run's old checkpoints are deleted. Only rank 0 calls this."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from megatron_lite.checkpoint.durable_io import staging_path, wrap_os_errors
from megatron_lite.config import CheckpointConfig
from megatron_lite.errors import CheckpointError, Error
from megatron_lite.formats import folders
from megatron_lite.formats.lora_base import NEEDED_BY, dependent_runs
from megatron_lite.formats.manifest import Manifest, read_manifest


def prune(
    root: Path, newest: Manifest, flags: CheckpointConfig, say: Callable[[str], None]
) -> None:
    """Delete those of this run's checkpoints that the retention flags do not keep."""
    deletes = flags.keep_last_checkpoints or flags.save_retain_interval
    if not (deletes or flags.keep_best_checkpoint):
        return
    losses, soundness = {}, {}
    for iteration in folders.saved_iterations(root):
        if iteration > newest.progress.iteration:  # of a branch that the run has gone back from
            continue
        with suppress(Error):  # an unreadable checkpoint may belong to another run
            manifest = read_manifest(folders.iteration_folder(root, iteration))
            if manifest.run_id == newest.run_id:
                same_set = manifest.progress.validation_tokens == newest.progress.validation_tokens
                losses[iteration] = manifest.validation_loss if same_set else None
                soundness[iteration] = manifest.sound
    if flags.keep_best_checkpoint and (best := best_iteration(losses)) is not None:
        say(f"  the best checkpoint is iteration {best}, with validation loss {losses[best]:.6E}")
    spared = last_good_iterations(soundness)
    for iteration in iterations_to_delete(losses, flags):
        if iteration in spared:
            say(f"  iteration {iteration} is kept too, as the weights after it are in doubt")
            continue
        folder = folders.iteration_folder(root, iteration)
        try:
            if runs := dependent_runs(folder):
                say(
                    f"  iteration {iteration} is kept too, as the base of the LoRA adapters in "
                    f"{', '.join(runs)}; to let it go, remove {folder / NEEDED_BY}"
                )
                continue
            with wrap_os_errors("delete", folder):
                shutil.rmtree(folder.rename(staging_path(folder)))
        except CheckpointError as error:  # the new checkpoint is safe, so the run can go on
            say(f"WARNING: {error}")


def iterations_to_delete(losses: Mapping[int, float | None], flags: CheckpointConfig) -> list[int]:
    """The iterations that no flag keeps. `losses` maps each saved one to its validation loss."""
    if not (flags.keep_last_checkpoints or flags.save_retain_interval):
        return []
    interval = flags.save_retain_interval
    best = best_iteration(losses) if flags.keep_best_checkpoint else None
    older = sorted(losses)[: -(flags.keep_last_checkpoints or 1)]
    return [i for i in older if i != best and not (interval and i % interval == 0)]


def last_good_iterations(soundness: Mapping[int, bool | None]) -> list[int]:
    """The newest checkpoint whose weights are sound or, with none, all those that may be."""
    sound = [iteration for iteration, verdict in soundness.items() if verdict]
    return [max(sound)] if sound else [i for i, verdict in soundness.items() if verdict is None]


def best_iteration(losses: Mapping[int, float | None]) -> int | None:
    scored = [(loss, i) for i, loss in losses.items() if loss is not None and loss < float("inf")]
    return min(scored)[1] if scored else None
