"""Filling this rank's shards from a checkpoint of ours, of Megatron's or of Hugging Face's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import settings
from megatron_lite.checkpoint.blocks import initialize_new_blocks
from megatron_lite.checkpoint.chunks import StoredChunks, load_shards, with_mean_rows
from megatron_lite.checkpoint.fp8_scales import Fp8Scales
from megatron_lite.checkpoint.hf.load import open_huggingface
from megatron_lite.checkpoint.hf.tensors import mtp_modules
from megatron_lite.checkpoint.lora.base import open_model
from megatron_lite.checkpoint.lora.peft_load import open_peft
from megatron_lite.checkpoint.lora.weights import (
    StoredModel,
    check_trainable,
    initial_adapters,
    with_grown_vocabulary,
)
from megatron_lite.checkpoint.megatron.load import open_megatron
from megatron_lite.checkpoint.mtp import with_mtp_layers
from megatron_lite.checkpoint.reference_scores import StoredReference
from megatron_lite.checkpoint.run_tokenizer import check_tokenizer, count_known_tokens
from megatron_lite.checkpoint.upcycling import upcycle
from megatron_lite.config import Config, ModelConfig, ModelSource
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import ConfigError
from megatron_lite.formats import huggingface, peft
from megatron_lite.formats.lora_base import BaseSearch, WeightsLocation
from megatron_lite.formats.manifest import (
    HuggingFaceOrigin,
    Manifest,
    read_manifest,
    stored_tokenizer,
)
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.spec.model import held_model, model_spec, spec_of
from megatron_lite.state import Progress


@dataclass(frozen=True)
class Restored:
    config: Config  # with the checkpoint's schedule, where the flags ask for it
    source: str
    progress: Progress = field(default_factory=Progress)
    data_state: dict[str, Any] | None = None
    manifest: Manifest | None = None  # None where only the weights were taken
    huggingface: HuggingFaceOrigin | None = None
    reference: StoredReference | None = None
    base: WeightsLocation | None = None  # the weights that LoRA freezes


@dataclass(frozen=True)
class Loader:
    """Runs no collective. Raises CheckpointError for damage, and ConfigError for other settings."""

    config: Config
    tokenizer: Tokenizer
    store: ParamStore
    optimizer: Optimizer | None  # None under --skip-train
    say: Callable[[str], None]
    fp8_scales: Fp8Scales | None
    verifies_base: bool = True  # by hashing its files, which one rank does for the job

    def resume(self, folder: Path, auto_resume: bool) -> Restored:
        manifest, config = read_manifest(folder), self.config
        self._check_fit(folder, manifest, resume=True)
        settings.check_same_adapters(manifest.settings.lora, config, folder)
        progress, shards = manifest.progress, self.store.sharded_weights()
        if self.optimizer:
            settings.check_resumable(manifest, config, folder)
            for difference in settings.freeze_differences(manifest.settings, config):
                self.say(f"this run differs from {folder}: {difference}")
            if (dtype := manifest.settings.dtype) != config.kernels.dtype:
                self.say(f"{folder} was trained in {dtype}, and goes on in {config.kernels.dtype}")
            wanted = settings.takes_optimizer(manifest.settings, config, auto_resume)
            if manifest.optimizer is not None and wanted:
                config = settings.with_resumed_schedule(manifest.settings, config, folder, self.say)
                self.optimizer.load_state_dict(manifest.optimizer)
                updates = self.optimizer.updates
                clock = settings.resumed_schedule_samples(manifest, config, updates, self.say)
                progress = replace(progress, schedule_samples=clock)
                shards += self.optimizer.sharded_moments()
                if not config.checkpoint.load_optim:
                    self.say(f"--no-load-optim has acted already; {folder} keeps its optimizer")
            else:  # as in Megatron, a new optimizer warms up anew
                progress = replace(progress, schedule_samples=0)
                self.say("--no-load-optim: the optimizer's moments and the schedule start anew")
        stored = self._open(folder, manifest)
        chunks, base = stored.chunks, None
        if adapter := stored.adapter:
            chunks = {**with_grown_vocabulary(adapter.base.chunks, config.model), **adapter.chunks}
            base = adapter.base.place
        load_shards(shards, chunks)
        self._load_fp8_scales(folder, manifest, chunks)
        is_same_recipe = manifest.settings.recipe == config.recipe.name
        if is_same_recipe and manifest.reference:  # another β or loss rescales all that is logged
            for difference in settings.loss_differences(manifest.settings, config):
                self.say(f"WARNING: this run's loss differs from that of {folder}: {difference}")
        return Restored(
            config,
            str(folder),
            progress,
            manifest.data_state,
            manifest,
            manifest.huggingface,
            reference=StoredReference.read(folder, manifest) if is_same_recipe else None,
            base=base,
        )

    def from_checkpoint(self, folder: Path) -> Restored:
        manifest = read_manifest(folder)
        self._check_fit(folder, manifest, resume=False)
        stored = self._open(folder, manifest)
        known = count_known_tokens(self.config, self.tokenizer, stored_tokenizer(folder, manifest))
        base = self._fill_weights(stored, manifest.settings.model.vocab_size, known)
        return Restored(self.config, str(folder), huggingface=manifest.huggingface, base=base)

    def from_megatron(self, folder: Path) -> Restored:
        model = self._source_model
        chunks, rows = open_megatron(folder, model, self.say)
        if rows < model.vocab_size - len(self.config.tokenizer.add_special_tokens):
            raise ConfigError(
                f"{folder} has embeddings for {rows} tokens, and the tokenizer has "
                f"{model.vocab_size}; give the tokenizer flags that it was trained with."
            )
        stored = StoredModel(WeightsLocation("megatron", ModelSource(str(folder))), chunks)
        known = count_known_tokens(self.config, self.tokenizer, None)
        return Restored(self.config, str(folder), base=self._fill_weights(stored, rows, known))

    def from_huggingface(self, location: str) -> Restored:
        source = self.config.pretrained_source or ModelSource(location)
        described = huggingface.describe(huggingface.read_hf_config(source), location)
        origin = HuggingFaceOrigin(described.config, huggingface.read_generation_config(source))
        stored = self._open_huggingface(source, described)
        known = count_known_tokens(self.config, self.tokenizer, source)
        base = self._fill_weights(stored, described.model.vocab_size, known)
        return Restored(self.config, location, huggingface=origin, base=base)

    def from_peft(self, folder: Path) -> Restored:
        given = next(iter(self.config.checkpoint.lora_base), None)
        found, own = (
            peft.read_adapter(folder, self.config.pretrained_source or given),
            ModelSource(str(folder)),
        )
        adapter = open_peft(found, self._open_huggingface(found.base, found.described), self.say)
        generation = huggingface.read_generation_config(own)
        origin = HuggingFaceOrigin(
            found.described.config, generation or huggingface.read_generation_config(found.base)
        )
        stored = StoredModel(adapter.base.place, adapter.merged(), adapter)
        tokens = own if huggingface.has_tokenizer(own.location) else found.base
        known = count_known_tokens(self.config, self.tokenizer, tokens)
        known = max(known, max(found.lora.token_ids, default=0) + 1)
        base = self._fill_weights(stored, found.model.vocab_size, known)
        return Restored(self.config, str(folder), huggingface=origin, base=base)

    def _open(self, folder: Path, manifest: Manifest) -> StoredModel:
        flags = self.config.checkpoint
        hints = [flags.pretrained_checkpoint] if flags.pretrained_checkpoint else []
        return open_model(folder, manifest, BaseSearch(flags.lora_base, hints, self.verifies_base))

    def _open_huggingface(self, source: ModelSource, described: huggingface.HfModel) -> StoredModel:
        self._check_architecture(described.model, source.location, resume=False)
        for notice in huggingface.notices(described, self.config):
            self.say(notice)
        chunks = open_huggingface(source, described, mtp_modules(self.config.model), self.say)
        return StoredModel(WeightsLocation("huggingface", source), chunks)

    def _load_fp8_scales(self, folder: Path, manifest: Manifest, chunks: StoredChunks) -> None:
        if self.fp8_scales and manifest.fp8_scales:
            self.fp8_scales.load(chunks, manifest.fp8_scales)
        elif self.fp8_scales:
            self.fp8_scales.reset()  # this rank may have loaded a newer checkpoint that was damaged
            self.say(
                f"{folder} holds no FP8 scales; they start at 1, as in a new run, so the first "
                "microbatches' gradients may underflow"
            )
        elif manifest.fp8_scales and self.optimizer:
            self.say(f"{folder}'s FP8 scales are not used: this run has no --fp8-recipe delayed")

    def _check_fit(self, folder: Path, manifest: Manifest, resume: bool) -> None:
        settings.check_blocks_fit(manifest.settings, self.config, folder, resume)
        check_tokenizer(folder, manifest, self.config, self.tokenizer, resume, self.say)
        self._check_architecture(settings.saved_model(manifest, self.config), str(folder), resume)

    @property
    def _source_model(self) -> ModelConfig:
        """The architecture that the initial weights must have: the dense one when upcycling."""
        model = self.config.model
        return model.without_experts() if self.config.checkpoint.moe_use_upcycling else model

    def _check_architecture(self, saved: ModelConfig, source: str, resume: bool) -> None:
        if self.config.checkpoint.moe_use_upcycling:
            settings.check_upcycling(saved, self.config.model, source, resume)
        model = self.config.model if resume else self._source_model
        settings.check_architecture(saved, model, source, resume)

    def _fill_weights(
        self, stored: StoredModel, stored_rows: int, known_tokens: int
    ) -> WeightsLocation | None:
        """Load a new run's first weights. Under LoRA, returns where the frozen ones are."""
        model, chunks, base = self.config.model, stored.chunks, None
        spare = range(known_tokens, min(self.tokenizer.vocab_size, stored_rows))
        grown = range(stored_rows, model.vocab_size)
        if spare:
            self.say(
                f"{len(spare)} added tokens take spare embedding rows, from row {spare.start}; "
                "each starts as the mean of the old tokens' rows"
            )
        if grown:
            self.say(
                f"the vocabulary grows from {stored_rows} to {model.vocab_size} tokens; each new "
                "row starts as the mean of the old ones"
            )
        if spare or grown:
            names = [
                p.name for p in model_spec(model).parameters.values() if p.role == "vocabulary"
            ]
            if self.optimizer and (
                frozen := [n for n in names if n in spec_of(self.config).frozen]
            ):
                self.say(
                    f"WARNING: --freeze covers {frozen[0]}, so the new tokens' rows stay equal and "
                    "the model cannot tell those tokens apart; leave it out of --freeze"
                )
            old = (known_tokens if spare else stored_rows, model.hidden_size)
            filled = {name: with_mean_rows(chunks[name], old, (spare, grown)) for name in names}
            chunks = {**chunks, **filled}
        earlier = stored.adapter if self.config.checkpoint.continues_adapter else None
        if stored.adapter and not earlier:
            self.say(stored.adapter.merge_notice)
        elif self.config.checkpoint.lora_base and not stored.adapter:
            self.say("--lora-base has no effect: the run starts from no adapter")
        if self.config.lora:
            frozen_model = earlier.base if earlier else stored
            check_trainable(frozen_model, self.config, spare)
            adapters = initial_adapters(chunks, self.config, earlier)
            chunks = {**with_grown_vocabulary(frozen_model.chunks, model), **adapters}
            base = frozen_model.place
        elif self.optimizer:  # evaluation does not hold MTP
            seed = self.config.training.seed
            chunks = with_mtp_layers(chunks, self._source_model, seed, self.say)
        if self.config.checkpoint.moe_use_upcycling:
            self.say(
                f"upcycling: each MLP of width {model.ffn_hidden_size} becomes "
                f"{model.num_experts} experts of width {model.moe_ffn_hidden_size}"
            )
            chunks = upcycle(chunks, held_model(self.config), self.config.training.seed)
        shards = initialize_new_blocks(self.store.sharded_weights(), chunks, self.config, self.say)
        load_shards(shards, chunks)
        return base
