"""A stored model with its adapters: merging them, and the first values of a run's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from megatron_lite.checkpoint.chunks import (
    Slices,
    StoredChunk,
    StoredChunks,
    count_rows,
    moved_rows,
    read_box,
    select_rows,
    zero_chunk,
)
from megatron_lite.checkpoint.initial_values import initial_chunks
from megatron_lite.config import Config, LoraConfig, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.lora_base import WeightsLocation
from megatron_lite.spec.model import ModelSpec, model_spec, spec_of
from megatron_lite.spec.tensors import LoraSpec


@dataclass(frozen=True)
class Adapter:
    """Stored adapters, by the names of the spec, and the model that they are added to."""

    model: ModelConfig
    lora: LoraConfig
    chunks: StoredChunks
    base: "StoredModel"

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.model, (), self.lora)

    @property
    def merge_notice(self) -> str:
        return f"the adapters are merged into their base, {self.base.place.source.location}"

    def merged(self) -> StoredChunks:
        """The base with `scale * B @ A` added and the trained rows in place, read on demand."""
        chunks = dict(with_grown_vocabulary(self.base.chunks, self.model))
        for name, lora in self.spec.adapted.items():
            if lora.a.name in self.chunks:  # PEFT has none for MTP
                read = partial(_read_merged, chunks[name], self.chunks, lora)
                chunks[name] = [StoredChunk((0, 0), self.spec.parameters[name].shape, read)]
        for matrix, rows in self.spec.token_rows.items():
            trained = moved_rows(self.chunks[rows.name], enumerate(self.lora.token_ids))
            chunks[matrix.name] = [*chunks[matrix.name], *trained]  # the last is loaded last
        return chunks


@dataclass(frozen=True)
class StoredModel:
    place: WeightsLocation
    chunks: StoredChunks  # with any adapter merged
    adapter: Adapter | None = None


def check_trainable(base: StoredModel, config: Config, new_tokens: range) -> None:
    """Refuse new weights that no adapter would train, and no checkpoint would hold."""
    assert config.lora is not None
    if any(depth.eh_proj.weight.name not in base.chunks for depth in spec_of(config).mtp):
        raise ConfigError(
            f"--mtp-num-layers {config.model.mtp_num_layers} adds layers to "
            f"{base.place.source.location}, which LoRA would leave at random weights; leave it out."
        )
    if untrained := sorted({*new_tokens} - {*config.lora.token_ids}):
        raise ConfigError(
            f"the tokenizer has {len(untrained)} tokens, from id {untrained[0]}, that "
            f"{base.place.source.location} was not trained with; name them in "
            "--add-special-tokens, so that LoRA trains their rows."
        )


def initial_adapters(chunks: StoredChunks, config: Config, earlier: Adapter | None) -> StoredChunks:
    """A run's initial adapter tensors, over the model in `chunks`: `earlier`'s, or new ones."""
    spec, old = spec_of(config), earlier.chunks if earlier else {}
    factors = (factor for lora in spec.adapted.values() for factor in (lora.a, lora.b))
    first = {
        p.name: old.get(p.name) or initial_chunks(p, spec, config.training.seed) for p in factors
    }
    token_ids = config.lora.token_ids if config.lora else ()
    for matrix, rows in spec.token_rows.items():
        first[rows.name] = select_rows(chunks[matrix.name], token_ids)
    return first


def with_grown_vocabulary(chunks: StoredChunks, model: ModelConfig) -> StoredChunks:
    """A base model with rows of zeros for the tokens that it lacks, which an adapter holds."""
    spec, grown = model_spec(model), dict(chunks)
    for name in {spec.word_embedding.name, spec.output.weight.name}:
        rows = count_rows(chunks[name])
        if rows < model.vocab_size:
            size = (model.vocab_size - rows, model.hidden_size)
            grown[name] = [*chunks[name], zero_chunk((rows, 0), size)]
    return grown


def _read_merged(
    frozen: Sequence[StoredChunk], factors: StoredChunks, lora: LoraSpec, slices: Slices
) -> Tensor:
    # In fp64, so that the rounded sum does not depend on how a layout cuts the matrix.
    (rows, columns), inner = slices, slice(0, lora.rank)
    a = read_box(factors[lora.a.name], (inner, columns))
    b = read_box(factors[lora.b.name], (rows, inner))
    return read_box(frozen, slices).addmm_(b, a, alpha=lora.scale)
