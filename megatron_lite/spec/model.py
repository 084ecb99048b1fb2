"""The architecture, written down once: every layer and parameter of the whole, unsharded model.

The modules are built from this spec, and initial weights, the optimizer, memory estimates, FLOPs
and checkpoints all read it. A parameter here is a *logical tensor*: the same in every layout,
[out, in] if it is a matrix, with heads in their natural order and no padding rows. Its name is its
key in checkpoints and seeds its initial values, so names never change.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any, Literal

from megatron_lite.config import Config, ModelConfig

Shape = tuple[int, ...]

WORD_EMBEDDING = "embedding.word.weight"
POSITION_EMBEDDING = "embedding.position.weight"
OUTPUT = "output.weight"


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: Shape
    role: Literal["vocabulary", "matrix", "bias", "gain"]
    trains: bool  # False under --freeze or --skip-train
    tp_axis: int | None = None  # the dimension that TP splits; None if every rank holds it all
    max_tp_shards: int | None = None  # under GQA, TP ranks beyond the KV heads hold copies
    padding: int = 0  # rows added to a vocabulary before it is split
    # The ranks of one model replica that hold copies, and whose gradients must be summed: the TP
    # group (always, or only under sequence parallelism), a KV head's copies, or a pipeline's ends.
    replica_group: Literal["tp", "sp", "kv", "embedding"] | None = None
    init_std: float | None = None  # None fills it with `init_value`
    init_value: float = 0.0

    @property
    def has_weight_decay(self) -> bool:
        return self.role in ("vocabulary", "matrix")

    @property
    def has_decoupled_lr(self) -> bool:
        return self.role == "vocabulary"

    def tp_shards(self, tp: int) -> int:
        return 1 if self.tp_axis is None else min(tp, self.max_tp_shards or tp)

    def local_shape(self, tp: int) -> Shape:
        """The shape on one of `tp` ranks, padding included."""
        shape = list(self.shape)
        if self.tp_axis is not None:
            shape[self.tp_axis] = (shape[self.tp_axis] + self.padding) // self.tp_shards(tp)
        return tuple(shape)


@dataclass(frozen=True)
class NormSpec:
    weight: ParamSpec
    bias: ParamSpec | None  # LayerNorm has one, and RMSNorm has none


@dataclass(frozen=True)
class LinearSpec:
    weight: ParamSpec
    bias: ParamSpec | None
    needs_dgrad: bool  # whether anything before it trains, so that its input needs a gradient


@dataclass(frozen=True)
class AttentionSpec:
    """Causal self-attention, multi-head or grouped-query (GQA)."""

    name: str
    num_heads: int
    num_query_groups: int
    head_dim: int
    dropout: float
    q: LinearSpec
    k: LinearSpec
    v: LinearSpec
    q_norm: NormSpec | None
    k_norm: NormSpec | None
    proj: LinearSpec


@dataclass(frozen=True)
class MlpSpec:
    gate: LinearSpec | None  # only under SwiGLU
    up: LinearSpec
    down: LinearSpec

    @property
    def fc1(self) -> tuple[LinearSpec, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)


@dataclass(frozen=True, eq=False)
class LayerSpec:
    name: str
    needs_dgrad: bool
    hidden_dropout: float
    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec

    @cached_property
    def linears(self) -> list[LinearSpec]:
        return list(_find(LinearSpec, self))

    @cached_property
    def parameters(self) -> list[ParamSpec]:
        return list(_find(ParamSpec, self))

    @cached_property
    def trains(self) -> bool:
        return any(parameter.trains for parameter in self.parameters)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    word_embedding: ParamSpec
    position_embedding: ParamSpec | None
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    output: LinearSpec  # with tied embeddings, its weight is `word_embedding`

    @cached_property
    def parameters(self) -> dict[str, ParamSpec]:
        """By name, in the order of the forward pass."""
        return {parameter.name: parameter for parameter in _find(ParamSpec, self)}

    @property
    def frozen(self) -> tuple[str, ...]:
        return tuple(name for name, parameter in self.parameters.items() if not parameter.trains)

    def trains_before(self, layer: int) -> bool:
        """Whether the embedding trains, or any layer before this one."""
        embedding = self.end_parameters(first=True, last=False)
        return any(p.trains for p in embedding) or any(each.trains for each in self.layers[:layer])

    def end_parameters(self, first: bool, last: bool) -> set[ParamSpec]:
        """What the first and the last pipeline stage hold besides their layers."""
        embedding = (self.word_embedding, self.position_embedding) if first else ()
        head = (self.final_norm, self.output) if last else ()
        return set(_find(ParamSpec, (embedding, head)))


def spec_of(config: Config) -> ModelSpec:
    training = config.training
    return model_spec(config.model, ("*",) if training.skip_train else training.freeze)


@lru_cache(maxsize=32)
def model_spec(model: ModelConfig, freeze: tuple[str, ...] = ()) -> ModelSpec:
    """Tensors whose names match one of the shell patterns in `freeze` do not train."""
    return _SpecBuilder(model, freeze).gpt()


def logical_shapes(model: ModelConfig) -> dict[str, Shape]:
    return {name: parameter.shape for name, parameter in model_spec(model).parameters.items()}


def count_parameters(model: ModelConfig) -> int:
    return sum(map(math.prod, logical_shapes(model).values()))


class _SpecBuilder:
    """Describes the model in the order of the forward pass."""

    def __init__(self, model: ModelConfig, freeze: tuple[str, ...]) -> None:
        self.model, self.freeze = model, freeze
        self.upstream_trains = False  # whether any parameter described so far trains

    def gpt(self) -> ModelSpec:
        model, positions = self.model, None
        words = self.vocabulary(WORD_EMBEDDING, model.embedding_init_method_std)
        if model.position_embedding_type == "learned_absolute":
            shape = (model.max_position_embeddings, model.hidden_size)
            positions = self.param(
                POSITION_EMBEDDING, shape, "matrix", init_std=words.init_std, replica_group="sp"
            )
        layers = tuple(self.layer(f"layers.{number}") for number in range(model.num_layers))
        final_norm, needs_dgrad = self.norm("final_norm", model.hidden_size), self.upstream_trains
        weight = words if model.tied_embeddings else self.vocabulary(OUTPUT, model.init_method_std)
        output = LinearSpec(weight, None, needs_dgrad)
        return ModelSpec(words, positions, layers, final_norm, output)

    def layer(self, name: str) -> LayerSpec:
        return LayerSpec(
            name,
            self.upstream_trains,
            self.model.hidden_dropout,
            self.norm(f"{name}.attention_norm", self.model.hidden_size),
            self.attention(f"{name}.attention"),
            self.norm(f"{name}.mlp_norm", self.model.hidden_size),
            self.mlp(f"{name}.mlp"),
        )

    def attention(self, name: str) -> AttentionSpec:
        model, dgrad = self.model, self.upstream_trains
        heads, groups, size = model.num_attention_heads, model.num_query_groups, model.kv_channels
        kv = {"max_tp_shards": groups, "replica_group": "kv"}
        q = self.column_linear(f"{name}.q", heads * size, model.qkv_bias, dgrad)
        k = self.column_linear(f"{name}.k", groups * size, model.qkv_bias, dgrad, **kv)
        v = self.column_linear(f"{name}.v", groups * size, model.qkv_bias, dgrad, **kv)
        # Each TP rank normalises only its own heads, and so has only part of these gradients.
        q_norm = self.norm(f"{name}.q_norm", size, "tp") if model.qk_layernorm else None
        k_norm = self.norm(f"{name}.k_norm", size, "tp") if model.qk_layernorm else None
        proj = self.row_linear(f"{name}.proj", heads * size, model.projection_bias)
        dropout = model.attention_dropout
        return AttentionSpec(name, heads, groups, size, dropout, q, k, v, q_norm, k_norm, proj)

    def mlp(self, name: str) -> MlpSpec:
        ffn, bias, dgrad = self.model.ffn_hidden_size, self.model.mlp_bias, self.upstream_trains
        gated = self.model.activation == "swiglu"
        return MlpSpec(
            self.column_linear(f"{name}.gate", ffn, bias, dgrad) if gated else None,
            self.column_linear(f"{name}.up", ffn, bias, dgrad),
            self.row_linear(f"{name}.down", ffn, bias),
        )

    def column_linear(self, name: str, rows: int, bias: bool, dgrad: bool, **tp: Any) -> LinearSpec:
        shape, std = (rows, self.model.hidden_size), self.model.init_method_std
        return LinearSpec(
            self.param(f"{name}.weight", shape, "matrix", init_std=std, tp_axis=0, **tp),
            self.param(f"{name}.bias", (rows,), "bias", tp_axis=0, **tp) if bias else None,
            dgrad,
        )

    def row_linear(self, name: str, columns: int, bias: bool) -> LinearSpec:
        """A projection into the residual stream, whose initial scale shrinks with the depth."""
        hidden, dgrad = self.model.hidden_size, self.upstream_trains
        std = self.model.init_method_std / math.sqrt(2 * self.model.num_layers)
        return LinearSpec(
            self.param(f"{name}.weight", (hidden, columns), "matrix", init_std=std, tp_axis=1),
            self.param(f"{name}.bias", (hidden,), "bias", replica_group="sp") if bias else None,
            dgrad,
        )

    def norm(self, name: str, size: int, group: str = "sp") -> NormSpec:
        gain, bias = float(not self.model.apply_layernorm_1p), self.model.normalization != "RMSNorm"
        return NormSpec(
            self.param(f"{name}.weight", (size,), "gain", init_value=gain, replica_group=group),
            self.param(f"{name}.bias", (size,), "bias", replica_group=group) if bias else None,
        )

    def vocabulary(self, name: str, std: float) -> ParamSpec:
        model = self.model
        shape = (model.vocab_size, model.hidden_size)
        padding = max(model.padded_vocab_size - model.vocab_size, 0)
        sharding = {"tp_axis": 0, "padding": padding, "replica_group": "embedding"}
        return self.param(name, shape, "vocabulary", init_std=std, **sharding)

    def param(self, name: str, shape: Shape, role: Any, **details: Any) -> ParamSpec:
        trains = not any(fnmatchcase(name, pattern) for pattern in self.freeze)
        self.upstream_trains |= trains
        return ParamSpec(name, shape, role, trains, **details)


def _find(kind: type, node: Any) -> Iterator[Any]:
    """Every spec of one kind within a node, in the order of its fields."""
    if isinstance(node, kind):
        yield node
    elif is_dataclass(node) and not isinstance(node, ParamSpec):
        yield from _find(kind, tuple(getattr(node, field.name) for field in fields(node)))
    elif isinstance(node, tuple):
        for child in node:
            yield from _find(kind, child)
