"""A run's checkpoints, as the training loop sees them. All ranks make the same calls."""

import copy
import hashlib
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import retention, rollback, save_folder
from megatron_lite.checkpoint.durable_io import wrap_os_errors
from megatron_lite.checkpoint.fp8_scales import Fp8Scales
from megatron_lite.checkpoint.loader import Loader, Restored
from megatron_lite.checkpoint.reference_scores import StoredReference
from megatron_lite.checkpoint.settings import check_same_command, settings_of
from megatron_lite.checkpoint.writer import Saved, Writer
from megatron_lite.config import CheckpointConfig, Config, ModelSource, TokenizerConfig
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats import hub, lora_base, storage
from megatron_lite.formats.folders import iteration_folder, names_in
from megatron_lite.formats.manifest import (
    REFERENCE_SCORES,
    TOKENIZER_FOLDER,
    Base,
    HuggingFaceOrigin,
    Manifest,
    read_manifest,
)
from megatron_lite.formats.resume import (
    StartPoint,
    choose_start,
    load_newest_valid,
    origin_of,
    relocate,
    same_folder,
    start_over_advice,
)
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.spec.model import spec_of
from megatron_lite.state import Evaluation, Progress


class Checkpoints:
    def __init__(
        self,
        config: Config,
        parallel: ParallelContext,
        tokenizer: Tokenizer,
        store: ParamStore,
        optimizer: Optimizer | None,
        say: Callable[[str], None],
        fp8_scales: Fp8Scales | None = None,
    ) -> None:
        self._config, self._parallel, self._say = config, parallel, say
        self._tokenizer, self._store, self._optimizer = tokenizer, store, optimizer
        self._fp8_scales = fp8_scales
        root = config.checkpoint.save
        self._writer = Writer(Path(root), config, parallel, say) if root else None
        self._run_id = uuid.uuid4().hex  # only rank 0's is written
        self._origin = origin_of(config.checkpoint)
        self._first_weights: str | None = None
        self._pins_tokenizer = parallel.rank == 0  # false also in a run that release 0.1.0 began
        self._huggingface: HuggingFaceOrigin | None = None
        self._base: Base | None = None  # only rank 0 knows it
        self._last_saved: int | None = None  # of this run's checkpoints in --save
        self.restored: Restored | None = None
        self.reference: StoredReference | None = None  # once set, every save holds it
        self.latest: Saved | None = None  # the last that this run has saved, or else resumed

    def restore(self) -> Restored | None:
        """Load the weights and the optimizer's state. Returns None if there is nothing to load."""
        flags, parallel = self._config.checkpoint, self._parallel
        skip_train = self._config.training.skip_train
        lock = self._writer.lock if self._writer and parallel.rank == 0 and not skip_train else None
        # One rank looks, since nodes may see a shared folder change at different times.
        with parallel.barrier.sync_errors():
            # First, or a job that is just ending could save again after this one has looked.
            if lock and storage.is_folder(Path(flags.save or "")):
                lock.acquire()
            start = choose_start(flags, skip_train) if parallel.rank == 0 else None
        start, first_flags = parallel.host.broadcast_object((start, flags))
        start = relocate(start, first_flags, flags) if start else None
        restored = self.restored = self._load(start) if start else None
        if start and restored:
            self._continue_from(restored, start.found.location)
        elif self._config.lora and (flags.load or flags.save):
            raise ConfigError(
                "--lora-rank freezes a trained model, and there is none to load; name it with "
                "--pretrained-checkpoint."
            )
        elif flags.load:
            self._say(
                f"WARNING: --load {flags.load} holds no checkpoint; starting from random weights"
            )
        if flags.save and not skip_train:
            with parallel.barrier.sync_errors():
                if lock:
                    lock.acquire()
                    save_folder.clear_killed_save(Path(flags.save))
                if lock and restored and restored.base:
                    known = restored.manifest.base if restored.manifest else None
                    self._base = lora_base.record_base(restored.base, flags.save, known, self._say)
        return restored

    def load_weights(self, source: ModelSource, continues_adapter: bool, seed: int) -> ModelSource:
        """Load as --pretrained-checkpoint or --lora-adapter would. Returns where they were."""
        parallel, flags = self._parallel, CheckpointConfig(pretrained_checkpoint=source.location)
        start, found = None, source
        with parallel.barrier.sync_errors():
            if parallel.rank == 0:
                start = choose_start(flags, skip_train=True)
                if start and start.found.kind == "huggingface":
                    if not source.commit:
                        found = hub.find_model("--pretrained-checkpoint", source.location)
                    found = hub.with_listing(found, self._say)
        start, first_flags, found = parallel.host.broadcast_object((start, flags, found))
        assert start is not None
        config = replace(
            self._config,
            checkpoint=replace(self._config.checkpoint, continues_adapter=continues_adapter),
            training=replace(self._config.training, seed=seed),
            pretrained_source=found if found.commit else None,
        )
        loader = replace(self._loader, config=config, say=lambda _: None)
        location = self._read(relocate(start, first_flags, flags), loader).source
        return ModelSource(location, found.commit)

    def reload_weights(self) -> None:
        """Go back to the weights of the checkpoint that `restore` resumed."""
        assert self.restored is not None
        with self._parallel.barrier.sync_errors():
            loader = replace(self._loader, optimizer=None, say=lambda _: None)
            loader.resume(Path(self.restored.source), auto_resume=False)

    def save(
        self,
        progress: Progress,
        data_state: dict[str, Any] | None,
        validation_loss: float | None,
        sound: bool | None = True,
    ) -> list[Saved]:
        """Save this iteration, unless --save has it. Returns the checkpoints newly published."""
        flags = self._config.checkpoint
        if self._writer is None or self.has_saved(progress.iteration):
            return []
        published, optimizer = self.finish(), self._optimizer if flags.save_optim else None
        self._say(
            f"saving checkpoint at iteration {progress.iteration:7d} to {flags.save} "
            "in megatron_lite format"
        )
        with self._parallel.barrier.sync_errors():
            self._writer.lock.confirm()
            tokenizer, fingerprint, tokenizer_files = self._stored_tokenizer
        manifest = Manifest(
            self._run_id,
            progress,
            settings_of(self._config),
            tokenizer,
            fingerprint,
            {name: hashlib.sha256(file).hexdigest() for name, file in tokenizer_files.items()},
            optimizer=optimizer.state_dict() if optimizer else None,
            data_state=copy.deepcopy(data_state),
            validation_loss=validation_loss,
            sound=sound,
            huggingface=self._huggingface,
            origin=self._origin,
            first_weights=self._first_weights,
            full_tokenizer_fingerprint=self._tokenizer.fingerprint
            if self._pins_tokenizer
            else None,
            fp8_scales=self._fp8_scales.recipe if self._fp8_scales else None,
            reference=self.reference.entry if self.reference else None,
            base=self._base,
        )
        files = {f"{TOKENIZER_FOLDER}/{name}": file for name, file in tokenizer_files.items()}
        if self.reference:
            files[REFERENCE_SCORES] = self.reference.content
        saved = spec_of(self._config).saved
        shards = [s for s in self._store.sharded_weights(unique=True) if s.name in saved]
        if optimizer:
            shards += optimizer.sharded_moments(unique=True)
        if self._fp8_scales:
            shards += self._fp8_scales.sharded_tensors()
        if flags.async_save:
            shards = self._writer.snapshot.take(shards)
        self._writer.start(shards, manifest, files, self._last_saved or 0)
        self._last_saved = progress.iteration
        folder = iteration_folder(self._writer.root, progress.iteration)
        self.latest = Saved(progress.iteration, str(folder))
        return published if flags.async_save else published + self.finish()

    def has_saved(self, iteration: int) -> bool:
        return iteration == self._last_saved

    def add_validation(self, progress: Progress, scores: Sequence[Evaluation]) -> None:
        """Complete the checkpoint in --save, if any, that was published before its validation."""
        if not (self.latest and self.has_saved(progress.iteration)):
            return
        folder, loss = Path(self.latest.path), scores[-1].loss if scores else None
        with self._parallel.barrier.sync_errors():
            if self._parallel.rank == 0:
                manifest = replace(read_manifest(folder), progress=progress, validation_loss=loss)
                save_folder.rewrite_manifest(folder, manifest)
                retention.prune(folder.parent, manifest, self._config.checkpoint, self._say)

    def find_rollback(
        self, progress: Progress, finding: str | None = None
    ) -> tuple[list[str], int | None]:
        """Find the newest good checkpoint in `latest`'s folder. Returns notes and its iteration.

        A `finding` says that these weights are ruined, and marks their checkpoints in --save so.
        """
        if self.latest is None:
            return [], None
        start = self.restored.progress if self.restored else Progress()

        def holds_them(manifest: Manifest) -> bool:
            # The schedule's clock moves with every update, but a new optimizer sets it back.
            saved = start if manifest.progress.iteration == start.iteration else manifest.progress
            return saved.schedule_samples == progress.schedule_samples

        found: tuple[list[str], int | None] = ([], None)
        with self._parallel.barrier.sync_errors():
            if self._parallel.rank == 0:
                found = rollback.find_rollback(
                    self.latest.root,
                    self._run_id,
                    self.latest.iteration,
                    holds_them,
                    self._config.kernels.dtype,
                    None if self._last_saved is None else finding,
                )
        return self._parallel.host.broadcast_object(found)

    def poll(self) -> list[Saved]:
        """Move a background save along without waiting for it."""
        return self._writer.advance(wait=False) if self._writer else []

    def finish(self) -> list[Saved]:
        """Wait until the save in flight, if there is one, is published."""
        return self._writer.advance(wait=True) if self._writer else []

    def pending_write(self) -> object:
        """This rank's write while it runs, and otherwise None."""
        return self._writer.pending_write() if self._writer else None

    def close(self) -> None:
        """Let another job use the --save folder, once this one has stopped writing."""
        if self._writer:
            self._writer.close()

    @property
    def _loader(self) -> Loader:
        return Loader(
            self._config,
            self._tokenizer,
            self._store,
            self._optimizer,
            self._say,
            self._fp8_scales,
            verifies_base=self._parallel.rank == 0,
        )

    def _read(self, start: StartPoint, loader: Loader) -> Restored:
        found = start.found

        def read(folder: Path) -> Restored:
            with self._parallel.barrier.sync_errors():
                if start.auto_resume and self._optimizer and self._parallel.rank == 0:
                    # It holds rank 0's paths, and the ranks have compared their files.
                    check_same_command(read_manifest(folder), self._config)
                if start.resume:
                    return loader.resume(folder, start.auto_resume)
                if found.kind == "megatron":
                    return loader.from_megatron(folder)
                if found.kind == "peft":
                    return loader.from_peft(folder)
                return loader.from_checkpoint(folder)

        def attempt(folder: Path) -> Restored:
            try:
                return read(folder)
            except StorageError:
                raise
            except CheckpointError:  # stale caches can look like damage, which must show twice
                self._await_same_files(folder)
                return read(folder)

        if found.kind == "huggingface":
            with self._parallel.barrier.sync_errors():
                return loader.from_huggingface(found.location)
        return load_newest_valid(found, attempt, self._say)

    def _load(self, start: StartPoint) -> Restored:
        restored, found, layout = self._read(start, self._loader), start.found, self._config.layout
        if not self._config.recipe.logs_training:
            return restored
        self._say(
            f"  successfully loaded checkpoint from {found.location} [ t 1/{layout.tp}, "
            f"p 1/{layout.pp} ] at iteration {restored.progress.iteration}"
        )
        if start.auto_resume and not self._config.training.skip_train:
            other = start_over_advice(self._config.checkpoint)
            self._say(f"  this command saved it, and goes on from there; otherwise give {other}")
        if not start.resume:
            self._say(f"  took only the weights of {restored.source}")
        return restored

    def _await_same_files(self, folder: Path) -> None:
        """Wait until all ranks see the same files in a checkpoint, or else raise."""
        parallel = self._parallel
        for delay in storage.RETRY_DELAYS:
            time.sleep(delay)
            with parallel.barrier.sync_errors():
                digest = zlib.crc32(repr(names_in(folder)).encode())
            digests = parallel.host.all_gather_object(digest)
            if len(set(digests)) == 1:
                return
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise StorageError(
            f"ranks 0 and {other} see different files in {folder}, so no older checkpoint is "
            "used. Check that all nodes share that folder, and run the command again."
        )

    def _continue_from(self, restored: Restored, location: str) -> None:
        self._config, self._huggingface = restored.config, restored.huggingface
        if (manifest := restored.manifest) is None:
            self._first_weights = os.path.normpath(location)
            return
        flags = self._config.checkpoint
        self._run_id, self._first_weights = manifest.run_id, manifest.first_weights
        self._pins_tokenizer &= manifest.full_tokenizer_fingerprint is not None
        self.latest = Saved(restored.progress.iteration, restored.source)
        if same_folder(str(Path(restored.source).parent), flags.save):
            self._last_saved, self._origin = restored.progress.iteration, manifest.origin
        given = flags.pretrained_checkpoint
        if given and not same_folder(given, manifest.first_weights):
            self._say(
                f"WARNING: --pretrained-checkpoint {given} is not used: {location} holds a run "
                f"that began from {manifest.first_weights or 'random weights'}, and it is resumed. "
                "To start anew, give --load and --save a new folder"
            )

    @cached_property
    def _stored_tokenizer(self) -> tuple[TokenizerConfig, str, dict[str, bytes]]:
        """Its settings, fingerprint and files, made once and only on the rank that writes them."""
        if self._parallel.rank > 0:
            return self._config.tokenizer, "", {}
        scratch = Path(tempfile.gettempdir())
        with (
            wrap_os_errors("write the tokenizer in", scratch),
            tempfile.TemporaryDirectory() as folder,
        ):
            config = self._tokenizer.save(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return config, self._tokenizer.short_fingerprint, files
