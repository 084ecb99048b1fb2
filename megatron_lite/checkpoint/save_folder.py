"""The --save folder: publishing a checkpoint atomically, and deleting old ones.

Only rank 0 calls these functions. A checkpoint has a hidden name while it is written or deleted.
"""

import fnmatch
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from megatron_lite.checkpoint.durable_io import sync_folder, wrap_os_errors, write_file
from megatron_lite.config import CheckpointConfig
from megatron_lite.data.cache import fsync_path
from megatron_lite.errors import CheckpointError, Error
from megatron_lite.formats import folders
from megatron_lite.formats.lora_base import NEEDED_BY, claimants
from megatron_lite.formats.manifest import MANIFEST, Manifest, encode_manifest, read_manifest
from megatron_lite.formats.storage import is_folder


def staging_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden folder for an export, which becomes `output` once the block has filled it."""
    staging = staging_path(output)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        with wrap_os_errors("publish", output):
            for path in (*staging.rglob("*"), staging):
                fsync_path(path)
            staging.replace(output)
        sync_folder(output.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def clear_killed_save(root: Path) -> None:
    with wrap_os_errors("write to", root):
        for leftover in fnmatch.filter(folders.names_in(root), ".iter_*.partial"):
            shutil.rmtree(root / leftover)
        if folders.tracked_folder(root, folders.NEXT_TRACKER):
            (root / folders.NEXT_TRACKER).replace(root / folders.TRACKER)
        (root / folders.NEXT_TRACKER).unlink(missing_ok=True)


def publish(root: Path, iteration: int, previous: int, say: Callable[[str], None]) -> None:
    """Rename a fully synced checkpoint to its final name, and point the tracker file at it.

    `previous` is the iteration that this run last saved or resumed from. Later checkpoints belong
    to an abandoned branch of the run, and are renamed so that retention and fallback ignore them.
    """
    folder = folders.iteration_folder(root, iteration)
    sync_folder(staging_path(folder))
    with wrap_os_errors("publish", folder):
        for later in sorted(i for i in folders.saved_iterations(root) if i > previous):
            old = folders.iteration_folder(root, later)
            names = (old.with_name(f"{old.name}.replaced.{number}") for number in count(1))
            renamed = old.rename(next(name for name in names if not is_folder(name)))
            say(f"the run went back to iteration {previous}, so {old} is kept as {renamed.name}")
        write_file(root / folders.NEXT_TRACKER, [str(iteration).encode()])
        staging_path(folder).rename(folder)
        sync_folder(root)
    with wrap_os_errors("write", root / folders.TRACKER):
        (root / folders.NEXT_TRACKER).replace(root / folders.TRACKER)
    sync_folder(root)


def rewrite_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace a published checkpoint's manifest atomically."""
    staged = staging_path(folder / MANIFEST)
    write_file(staged, [encode_manifest(manifest)])
    with wrap_os_errors("write", folder / MANIFEST):
        staged.replace(folder / MANIFEST)
    sync_folder(folder)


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
            if runs := claimants(folder):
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
