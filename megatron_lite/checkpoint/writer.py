"""Writing a checkpoint: every rank writes its shards, then rank 0 publishes the whole.

Both stages run on a worker thread. All agreement between ranks stays on the training thread, so a
save adds no collective that could cross one of training's.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint import save_folder
from megatron_lite.checkpoint.durable_io import sync_folder, write_file
from megatron_lite.checkpoint.settings import stored_shapes
from megatron_lite.checkpoint.shard_files import INDEX, RankFile, encode_index, write_rank_file
from megatron_lite.config import Config
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.folders import iteration_folder
from megatron_lite.formats.manifest import (
    MANIFEST,
    TOKENIZER_FOLDER,
    Manifest,
    encode_manifest,
    read_manifest,
)
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.sharded_tensor import ShardedTensor


@dataclass(frozen=True)
class Saved:
    iteration: int
    path: str


class Writer:
    """At most one save is in flight. Every method is called by all ranks, or by none."""

    def __init__(
        self, root: Path, config: Config, parallel: ParallelContext, say: Callable[[str], None]
    ) -> None:
        self._root, self._config, self._parallel, self._say = root, config, parallel, say
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._stages: Iterator[Future[Any] | Saved] = iter(())
        self._running: Future[Any] | None = None
        self._snapshot: list[Tensor] = []

    def snapshot(self, shards: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        """Copy the shards to host memory, which is reused: fresh pages cost more than the copy."""
        device = self._parallel.device
        if not self._snapshot:
            # One allocation, since torch rounds each pinned one up to a power of two.
            sizes = [-(-shard.tensor.nbytes // 8) * 8 for shard in shards]
            memory = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
            self._snapshot = [
                part[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.tensor.shape)
                for shard, part in zip(shards, memory.split(sizes) if sizes else (), strict=True)
            ]
        copies = [
            replace(shard, tensor=copy.copy_(shard.tensor.detach(), non_blocking=True))
            for shard, copy in zip(shards, self._snapshot, strict=True)
        ]
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return copies

    def start(
        self,
        shards: Sequence[ShardedTensor],
        manifest: Manifest,
        tokenizer_files: Mapping[str, bytes],
        previous: int,
    ) -> None:
        """Begin to write. The shards must not change until `advance` has returned the save."""
        self._stages = self._save(shards, manifest, tokenizer_files, previous)
        self._next_stage()

    def advance(self, wait: bool) -> list[Saved]:
        """Take the save in flight as far as all ranks are. A failure anywhere is raised on all."""
        while self._running and (wait or self._done_everywhere(self._running)):
            if saved := self._next_stage():
                return [saved]
        return []

    def _next_stage(self) -> Saved | None:
        self._running = None
        stage = next(self._stages)
        if isinstance(stage, Saved):
            return stage
        self._running = stage
        return None

    def _done_everywhere(self, stage: Future[Any]) -> bool:
        unfinished = torch.tensor([int(not stage.done())], device=self._parallel.device)
        return not self._parallel.world.all_reduce_(unfinished).item()

    def _save(
        self,
        shards: Sequence[ShardedTensor],
        manifest: Manifest,
        tokenizer_files: Mapping[str, bytes],
        previous: int,
    ) -> Iterator[Future[Any] | Saved]:
        parallel, iteration = self._parallel, manifest.progress.iteration
        folder = iteration_folder(self._root, iteration)
        partial = save_folder.staging_path(folder)
        try:
            yield (writing := self._worker.submit(write_rank_file, partial, parallel.rank, shards))
            with parallel.barrier.sync_errors():
                written = writing.result()
            files = parallel.world_gloo.gather_object(written)  # None except on rank 0
            arguments = (partial, files, manifest, tokenizer_files, previous)
            yield (publishing := self._worker.submit(self._publish, *arguments))
            with parallel.barrier.sync_errors():
                notes = publishing.result()
        except CheckpointError:
            if parallel.rank == 0:  # the disk may be full, and this is of no use to anybody
                shutil.rmtree(partial, ignore_errors=True)
            raise
        layout = self._config.layout
        self._say(
            f"  successfully saved checkpoint from iteration {iteration:7d} to {self._root} "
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
        tokenizer_files: Mapping[str, bytes],
        previous: int,
    ) -> list[str]:
        """Publish on rank 0. Returns notes to print, which only the training thread may do."""
        if written is None:
            return []
        index = encode_index(partial, stored_shapes(manifest), written)
        write_file(partial / INDEX, [index])
        paths = [partial / TOKENIZER_FOLDER / name for name in tokenizer_files]
        for path, content in zip(paths, tokenizer_files.values(), strict=True):
            write_file(path, [content])
        for folder in {path.parent for path in paths}:
            sync_folder(folder)
        manifest = replace(
            manifest,
            index_sha256=_sha256(index),
            tokenizer_sha256={name: _sha256(content) for name, content in tokenizer_files.items()},
        )
        write_file(partial / MANIFEST, [encode_manifest(manifest)])
        read_manifest(partial)  # no older checkpoint may go for one that would not open
        notes: list[str] = []
        save_folder.publish(self._root, manifest.progress.iteration, previous, notes.append)
        save_folder.prune(self._root, manifest, self._config.checkpoint, notes.append)
        return notes


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
