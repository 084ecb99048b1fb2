"""Which checkpoint a run goes back to when its weights are ruined. Only rank 0 calls this."""

from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_lite.checkpoint.durable_io import write_file
from megatron_lite.errors import CheckpointError, Error
from megatron_lite.formats import folders
from megatron_lite.formats.manifest import Manifest, read_manifest


def find_rollback(
    root: Path,
    run_id: str,
    latest: int,
    holds_ruined_weights: Callable[[Manifest], bool],
    dtype: str,
    finding: str | None,
) -> tuple[list[str], int | None]:
    """Return a note on each checkpoint passed over, and the iteration of the newest good one.

    With a `finding`, those that are at fault are marked with it, so that no rerun resumes them.
    """
    notes: list[str] = []
    for folder, manifest in _checkpoints_of(root, run_id, latest):
        if manifest.sound is not False and not holds_ruined_weights(manifest):
            return notes, manifest.progress.iteration
        # A bad device or too narrow a type would otherwise mark one more checkpoint at each retry.
        if manifest.sound or manifest.settings.dtype != dtype:
            notes.append(
                f"But {folder} holds them, and was saved in {manifest.settings.dtype} with no "
                "such fault: first rule out a change of precision or kernels, and a bad device."
            )
        elif finding:
            try:
                write_file(folder / folders.RUINED, [f"{finding}\n".encode()])
                notes.append(f"{folder} is marked as ruined, and will not be resumed.")
            except CheckpointError as error:
                notes.append(f"{folder} is ruined, and is not marked as such: {error}.")
    return notes, None


def _checkpoints_of(root: Path, run_id: str, latest: int) -> Iterator[tuple[Path, Manifest]]:
    """A run's checkpoints that can be resumed, newest first."""
    for iteration in folders.saved_iterations(root):
        folder = folders.iteration_folder(root, iteration)
        try:
            manifest = read_manifest(folder)
        except Error:
            continue
        if iteration <= latest and manifest.run_id == run_id and not folders.why_ruined(folder):
            yield folder, manifest
