"""The --save folder: publishing a checkpoint atomically, and cleaning up after a killed save.

Only rank 0 calls these functions. A checkpoint has a hidden name while it is written or deleted.
"""

import fnmatch
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

from megatron_lite.checkpoint.durable_io import (
    replace_file,
    staging_path,
    sync_folder,
    wrap_os_errors,
    write_file,
)
from megatron_lite.formats import folders
from megatron_lite.formats.manifest import MANIFEST, Manifest, encode_manifest
from megatron_lite.formats.storage import is_folder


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
    replace_file(folder / MANIFEST, [encode_manifest(manifest)])
    sync_folder(folder)
