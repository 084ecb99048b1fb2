"""A stored model with its adapters: merging them, and the first values of a run's own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices, StoredChunk, StoredChunks, load_shards, narrow
from megatron_lite.checkpoint.upcycling import drawn
from megatron_lite.config import Config, LoraConfig, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.formats.lora_base import Place
from megatron_lite.parallel.sharded_tensor import ShardedTensor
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
        chunks = dict(with_rows(self.base.chunks, self.model))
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
    place: Place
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


def first_adapters(chunks: StoredChunks, config: Config, earlier: Adapter | None) -> StoredChunks:
    """Those of a run that starts from the model in `chunks`, or goes on with an `earlier` one."""
    spec, old = spec_of(config), earlier.chunks if earlier else {}
    factors = (factor for lora in spec.adapted.values() for factor in (lora.a, lora.b))
    first = {p.name: old.get(p.name) or drawn(p, spec, config.training.seed) for p in factors}
    places = [(id_, row) for row, id_ in enumerate(config.lora.token_ids if config.lora else ())]
    for matrix, rows in spec.token_rows.items():
        first[rows.name] = list(moved_rows(chunks[matrix.name], places))
    return first


def with_rows(chunks: StoredChunks, model: ModelConfig) -> StoredChunks:
    """A base, with rows of zeros for the tokens that it lacks. An adapter holds those rows."""
    spec, grown = model_spec(model), dict(chunks)
    for name in {spec.word_embedding.name, spec.output.weight.name}:
        rows = count_rows(chunks[name])
        if rows < model.vocab_size:
            size = (model.vocab_size - rows, model.hidden_size)
            zeros = StoredChunk((rows, 0), size, torch.zeros(()).expand(size).__getitem__)
            grown[name] = [*chunks[name], zeros]
    return grown


def count_rows(chunks: Sequence[StoredChunk]) -> int:
    return max(chunk.offset[0] + chunk.size[0] for chunk in chunks)


def moved_rows(
    chunks: Sequence[StoredChunk], moves: Iterable[tuple[int, int]]
) -> Iterator[StoredChunk]:
    """Some rows of a stored matrix as rows of another. Each move is (old row, new row)."""
    for _, run in groupby(enumerate(moves), lambda m: (m[1][0] - m[0], m[1][1] - m[0])):
        (old, new), *rest = (move for _, move in run)
        yield from narrow(chunks, 0, old, 1 + len(rest), new)


def read_box(chunks: Sequence[StoredChunk], slices: Slices) -> Tensor:
    """A block of a stored matrix, in fp64."""
    values = torch.empty([axis.stop - axis.start for axis in slices], dtype=torch.float64)
    corner = tuple(axis.start for axis in slices)
    load_shards([ShardedTensor("", (), corner, values)], {"": chunks})
    return values


def _read_merged(
    frozen: Sequence[StoredChunk], factors: StoredChunks, lora: LoraSpec, slices: Slices
) -> Tensor:
    # In fp64, so that the rounded sum does not depend on how a layout cuts the matrix.
    (rows, columns), inner = slices, slice(0, lora.rank)
    a = read_box(factors[lora.a.name], (inner, columns))
    b = read_box(factors[lora.b.name], (rows, inner))
    return read_box(frozen, slices).addmm_(b, a, alpha=lora.scale)
