"""Writing a checkpoint: every rank writes its shards, then rank 0 publishes the whole.

Both stages run on a worker thread. All agreement between ranks stays on the training thread, so a
save adds no collective that could cross one of training's.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint import retention, save_folder
from megatron_lite.checkpoint.durable_io import staging_path, sync_folder, write_file
from megatron_lite.checkpoint.save_lock import SaveLock
from megatron_lite.checkpoint.settings import stored_shapes
from megatron_lite.checkpoint.shard_files import INDEX, RankFile, encode_index, write_rank_file
from megatron_lite.checkpoint.snapshot import Snapshot
from megatron_lite.config import Config
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.folders import iteration_folder
from megatron_lite.formats.manifest import MANIFEST, Manifest, encode_manifest, read_manifest
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.sharded_tensor import ShardedTensor

_CLOSE_SECONDS = 5  # how long a failed job waits for its writer before it reports the failure


@dataclass(frozen=True)
class Saved:
    iteration: int
    path: str

    @property
    def root(self) -> Path:
        return Path(self.path).parent


class Writer:
    """At most one save is in flight. All ranks make the same calls, except for `close`."""

    def __init__(
        self, root: Path, config: Config, parallel: ParallelContext, say: Callable[[str], None]
    ) -> None:
        self.root, self._config, self._parallel, self._say = root, config, parallel, say
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._stages: Iterator[Future[Any] | Saved] = iter(())
        self._running: Future[Any] | None = None
        self._last_task: Future[Any] | None = None
        self.lock = SaveLock(root, say)  # only rank 0 acquires it
        self.snapshot = Snapshot(parallel.device)

    def start(
        self,
        shards: Sequence[ShardedTensor],
        manifest: Manifest,
        small_files: Mapping[str, bytes],
        previous: int,
    ) -> None:
        """Begin to write. The shards must not change until `advance` has returned the save.

        Rank 0 writes `small_files`, by their paths in the checkpoint. The manifest has their sums.
        """
        self._stages = self._save(shards, manifest, small_files, previous)
        self._next_stage()

    def advance(self, wait: bool) -> list[Saved]:
        """Take the save in flight as far as all ranks are. A failure anywhere is raised on all."""
        while self._running and (wait or self._done_everywhere(self._running)):
            if saved := self._next_stage():
                return [saved]
        return []

    def pending_write(self) -> Future[Any] | None:
        """The worker thread's task, while it runs. Any thread may ask."""
        task = self._last_task
        return None if task is None or task.done() else task

    def close(self) -> None:
        """Release the lock and the snapshot, but never before the worker thread is done."""

        def release() -> None:
            self.lock.release()
            self.snapshot.close()

        if self.pending_write() is None:
            release()
            return
        with suppress(TimeoutError):
            self._worker.submit(release).result(_CLOSE_SECONDS)

    def _next_stage(self) -> Saved | None:
        self._running = None
        stage = next(self._stages)
        if isinstance(stage, Saved):
            return stage
        self._running = self._last_task = stage
        return None

    def _done_everywhere(self, stage: Future[Any]) -> bool:
        unfinished = torch.tensor([int(not stage.done())], device=self._parallel.device)
        return not self._parallel.world.all_reduce_(unfinished).item()

    def _save(
        self,
        shards: Sequence[ShardedTensor],
        manifest: Manifest,
        small_files: Mapping[str, bytes],
        previous: int,
    ) -> Iterator[Future[Any] | Saved]:
        parallel, iteration = self._parallel, manifest.progress.iteration
        folder = iteration_folder(self.root, iteration)
        partial = staging_path(folder)
        try:
            yield (writing := self._worker.submit(write_rank_file, partial, parallel.rank, shards))
            with parallel.barrier.sync_errors():
                written = writing.result()
            files = parallel.host.gather_object(written)  # None except on rank 0
            arguments = (partial, files, manifest, small_files, previous)
            yield (publishing := self._worker.submit(self._publish, *arguments))
            with parallel.barrier.sync_errors():
                notes = publishing.result()
        except CheckpointError:
            if parallel.rank == 0:  # the disk may be full, and this is of no use to anybody
                shutil.rmtree(partial, ignore_errors=True)
            raise
        layout = self._config.layout
        self._say(
            f"  successfully saved checkpoint from iteration {iteration:7d} to {self.root} "
            f"[ t 1/{layout.tp}, p 1/{layout.pp} ]"
        )
        for note in notes:
            self._say(note)
        yield Saved(iteration, str(folder))

    def _publish(
        self,
        partial: Path,
        written: Sequence[RankFile] | None,
        manifest: Manifest,
        small_files: Mapping[str, bytes],
        previous: int,
    ) -> list[str]:
        """Publish on rank 0. Returns notes to print, which only the training thread may do."""
        if written is None:
            return []
        self.lock.confirm()
        index = encode_index(partial, stored_shapes(manifest), written)
        write_file(partial / INDEX, [index])
        paths = [partial / name for name in small_files]
        for path, content in zip(paths, small_files.values(), strict=True):
            write_file(path, [content])
        for folder in {path.parent for path in paths} - {partial}:
            sync_folder(folder)
        manifest = replace(manifest, index_sha256=hashlib.sha256(index).hexdigest())
        write_file(partial / MANIFEST, [encode_manifest(manifest)])
        read_manifest(partial)  # no older checkpoint may go for one that would not open
        notes: list[str] = []
        save_folder.publish(self.root, manifest.progress.iteration, previous, notes.append)
        retention.prune(self.root, manifest, self._config.checkpoint, notes.append)
        return notes
