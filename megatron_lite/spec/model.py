"""The architecture, written down once: every layer and parameter of the whole, unsharded model.

The modules are built from this spec, and initial weights, the optimizer, memory estimates, FLOPs
and checkpoints all read it. A parameter here is a *logical tensor*: the same in every layout,
[out, in] if it is a matrix, with heads in their natural order and no padding rows. Its name is its
key in checkpoints and seeds its initial values, so names never change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, TypeVar

from megatron_lite.config import Config, ModelConfig
from megatron_lite.spec.core_attention import CoreAttentionSpec, core_attention_spec
from megatron_lite.spec.latent_attention import LatentAttentionSpec, latent_attention
from megatron_lite.spec.rotary import RotarySpec, rotary_spec

Shape = tuple[int, ...]
T = TypeVar("T")

WORD_EMBEDDING = "embedding.word.weight"
POSITION_EMBEDDING = "embedding.position.weight"
OUTPUT = "output.weight"


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: Shape
    # A buffer is state that is saved with the weights, in fp32, but is no parameter.
    role: Literal["vocabulary", "matrix", "bias", "gain", "buffer"]
    trains: bool  # whether it has a gradient: not a buffer, nor under --freeze or --skip-train
    tp_axis: int | None = None  # the dimension that TP splits; None if every rank holds it all
    max_tp_shards: int | None = None  # under GQA, TP ranks beyond the KV heads hold copies
    padding: int = 0  # rows added to a vocabulary before it is split
    # The ranks of one model replica that hold copies, and whose gradients must be summed: the TP
    # group (always, or only under sequence parallelism), a KV head's copies, or a pipeline's ends.
    replica_group: Literal["tp", "sp", "kv", "embedding"] | None = None
    init_std: float | None = None  # None fills it with `init_value`
    init_value: float = 0.0
    is_expert: bool = False  # held by one EP rank, and split by ETP in place of TP
    in_qk_norm: bool = False  # for --apply-wd-to-qk-layernorm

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
    epsilon: float | None = None  # None is the model's


@dataclass(frozen=True)
class LinearSpec:
    weight: ParamSpec
    bias: ParamSpec | None
    needs_dgrad: bool  # whether anything before it trains, so that its input needs a gradient

    @property
    def what_trains(self) -> tuple[bool, bool]:
        """Matrices can run as one product only if they are alike in this."""
        return self.weight.trains, self.bias is not None and self.bias.trains


@dataclass(frozen=True)
class AttentionSpec:
    """Causal self-attention, multi-head or grouped-query (GQA)."""

    name: str
    num_heads: int
    num_query_groups: int
    head_dim: int
    core: CoreAttentionSpec
    rotary: RotarySpec | None
    q: LinearSpec
    k: LinearSpec
    v: LinearSpec
    gate: LinearSpec | None  # its sigmoid multiplies the heads' outputs
    q_norm: NormSpec | None
    k_norm: NormSpec | None
    softmax_offset: ParamSpec | None  # the sinks' logits, if they are learned
    proj: LinearSpec

    @property
    def inputs(self) -> tuple[LinearSpec, ...]:
        """The projections of the layer's input, which run as one product."""
        return (self.q, self.k, self.v, *([self.gate] if self.gate else []))

    @property
    def products(self) -> tuple[tuple[LinearSpec, ...], ...]:
        """The matrices before core attention, grouped by the product that they run in."""
        return (self.inputs,)

    @cached_property
    def core_has_backward(self) -> bool:
        """The gate's gradient does not pass through it."""
        before = (self.q, self.k, self.v, self.q_norm, self.k_norm, self.softmax_offset)
        return self.q.needs_dgrad or any(p.trains for p in _find(ParamSpec, before))


@dataclass(frozen=True)
class MlpSpec:
    gate: LinearSpec | None  # only in a gated linear unit, such as SwiGLU
    up: LinearSpec
    down: LinearSpec

    @property
    def fc1(self) -> tuple[LinearSpec, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def parameters(self) -> list[ParamSpec]:
        return list(_find(ParamSpec, self))

    @property
    def trains(self) -> bool:
        return any(any(linear.what_trains) for linear in (*self.fc1, self.down))


@dataclass(frozen=True, eq=False)
class MoeSpec:
    """A mixture of experts in place of the MLP. Each expert's tensors have names of their own.

    A model can have 15,000 experts, so they are described only once `experts` is read. What needs
    no names, such as a count of bytes or FLOPs, reads `expert_kinds`.
    """

    name: str
    topk: int
    router: LinearSpec
    expert_bias: ParamSpec | None
    updates_expert_bias: bool  # False if --freeze covers it
    # The numbers of the experts that --freeze treats alike, under the first of them.
    expert_kinds: Mapping[MlpSpec, Sequence[int]]
    describe_expert: Callable[[int], MlpSpec]
    shared_expert: MlpSpec | None
    shared_gate: LinearSpec | None

    @property
    def num_experts(self) -> int:
        return self.router.weight.shape[0]

    @cached_property
    def experts(self) -> tuple[MlpSpec, ...]:
        return tuple(map(self.describe_expert, range(self.num_experts)))


@dataclass(frozen=True, eq=False)
class LayerSpec:
    name: str
    needs_dgrad: bool
    hidden_dropout: float
    parallel_residual: bool  # the MLP reads the layer's input, not its sum with attention's output
    residual_multiplier: float  # on each branch's output
    attention_norm: NormSpec | None
    attention: AttentionSpec | LatentAttentionSpec
    attention_post_norm: NormSpec | None
    mlp_norm: NormSpec | None  # with none, a parallel MLP has the same input as attention
    mlp: MlpSpec | MoeSpec
    mlp_post_norm: NormSpec | None

    @cached_property
    def linears(self) -> list[LinearSpec]:
        """Those of attention and of every MLP or expert: all but the router and the shared gate."""
        return list(_find(LinearSpec, (self.attention, *_find(MlpSpec, self))))

    @cached_property
    def parameters(self) -> list[ParamSpec]:
        return list(_find(ParamSpec, self))

    @cached_property
    def tally(self) -> dict[ParamSpec, int]:
        """Each parameter, and how many it stands for: one expert stands for all of its kind."""
        kinds = self.mlp.expert_kinds if isinstance(self.mlp, MoeSpec) else {}
        experts = {p: len(numbers) for expert, numbers in kinds.items() for p in expert.parameters}
        return dict.fromkeys(_find(ParamSpec, self, in_experts=False), 1) | experts

    @cached_property
    def trains(self) -> bool:
        return any(parameter.trains for parameter in self.tally)


@dataclass(frozen=True, eq=False)
class MtpSpec:
    """One depth of multi-token prediction. Depths that repeat a layer have the same names."""

    name: str
    enorm: NormSpec  # of the embedding
    hnorm: NormSpec  # of the hidden states
    eh_proj: LinearSpec  # from both, side by side
    layer: LayerSpec
    final_norm: NormSpec
    output_needs_dgrad: bool

    @property
    def own_parameters(self) -> list[ParamSpec]:
        """Those outside its transformer layer."""
        return list(_find(ParamSpec, (self.enorm, self.hnorm, self.eh_proj, self.final_norm)))


@dataclass(frozen=True, eq=False)
class ModelSpec:
    word_embedding: ParamSpec
    position_embedding: ParamSpec | None
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    output: LinearSpec  # with tied embeddings, its weight is `word_embedding`
    mtp: tuple[MtpSpec, ...] = ()

    @cached_property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """The model's own, and then each MTP depth's, which are numbered on from them."""
        return (*self.layers, *(depth.layer for depth in self.mtp))

    @property
    def linears(self) -> list[LinearSpec]:
        """Those that the kernels multiply: the layers' own, and MTP's projections."""
        of_layers = [linear for layer in self.all_layers for linear in layer.linears]
        return of_layers + [depth.eh_proj for depth in self.mtp]

    @cached_property
    def parameters(self) -> dict[str, ParamSpec]:
        """By name, in the order of the forward pass."""
        return {parameter.name: parameter for parameter in _find(ParamSpec, self)}

    @cached_property
    def tally(self) -> dict[ParamSpec, int]:
        """As `LayerSpec.tally`, but without buffers."""
        tally = dict.fromkeys(_find(ParamSpec, (self.word_embedding, self.position_embedding)), 1)
        for layer in self.all_layers:
            tally |= {p: n for p, n in layer.tally.items() if p.role != "buffer"}
        tally |= {p: 1 for depth in self.mtp for p in depth.own_parameters}
        return tally | dict.fromkeys(_find(ParamSpec, (self.final_norm, self.output)), 1)

    @cached_property
    def moe_layers(self) -> dict[int, MoeSpec]:
        """By layer number."""
        mlps = enumerate(layer.mlp for layer in self.all_layers)
        return {number: mlp for number, mlp in mlps if isinstance(mlp, MoeSpec)}

    @cached_property
    def frozen(self) -> tuple[str, ...]:
        parameters = (p for p in self.parameters.values() if p.role != "buffer")
        return tuple(parameter.name for parameter in parameters if not parameter.trains)

    def trains_before(self, layer: int) -> bool:
        """Whether the embedding trains, or any layer before this one."""
        embedding = self.end_parameters(first=True, last=False)
        return any(p.trains for p in embedding) or any(each.trains for each in self.layers[:layer])

    def end_parameters(self, first: bool, last: bool) -> set[ParamSpec]:
        """What the first and the last pipeline stage hold besides their layers."""
        embedding = (self.word_embedding, self.position_embedding) if first else ()
        head = (self.final_norm, self.output) if last else ()
        mtp = [p for depth in self.mtp for p in depth.own_parameters if last]
        return {*_find(ParamSpec, (embedding, head)), *mtp}


def spec_of(config: Config) -> ModelSpec:
    training = config.training
    return model_spec(held_model(config), ("*",) if training.skip_train else training.freeze)


def held_model(config: Config) -> ModelConfig:
    """Evaluation does not run MTP, so under --skip-train its layers are not built."""
    return replace(config.model, mtp_num_layers=0) if config.training.skip_train else config.model


@lru_cache(maxsize=32)
def model_spec(model: ModelConfig, freeze: tuple[str, ...] = ()) -> ModelSpec:
    """Tensors whose names match one of the shell patterns in `freeze` do not train."""
    return SpecBuilder(model, freeze).gpt()


def logical_shapes(model: ModelConfig) -> dict[str, Shape]:
    return {name: parameter.shape for name, parameter in model_spec(model).parameters.items()}


def count_parameters(model: ModelConfig) -> int:
    return sum(n * math.prod(p.shape) for p, n in model_spec(model).tally.items())


def count_active_parameters(model: ModelConfig) -> int:
    """Those that one token uses: all but the experts that it is not routed to."""
    tally, topk = model_spec(model).tally, model.moe_router_topk
    return sum((topk if p.is_expert else 1) * math.prod(p.shape) for p in tally)


class SpecBuilder:
    """Describes the model in the order of the forward pass."""

    def __init__(self, model: ModelConfig, freeze: tuple[str, ...], dgrad: bool = False) -> None:
        self.model, self.freeze = model, freeze
        self.upstream_trains = dgrad  # whether any parameter described so far trains

    def gpt(self) -> ModelSpec:
        model, positions = self.model, None
        words = self.vocabulary(WORD_EMBEDDING, model.embedding_init_method_std)
        if model.position_embedding_type == "learned_absolute":
            shape = (model.max_position_embeddings, model.hidden_size)
            positions = self.param(
                POSITION_EMBEDDING, shape, "matrix", init_std=words.init_std, replica_group="sp"
            )
        layers = tuple(self.layer(number) for number in range(model.num_layers))
        final_norm, needs_dgrad = self.norm("final_norm", model.hidden_size), self.upstream_trains
        weight = words if model.tied_embeddings else self.vocabulary(OUTPUT, model.init_method_std)
        output = LinearSpec(weight, None, needs_dgrad)
        self.upstream_trains = needs_dgrad
        mtp = tuple(self.mtp(depth) for depth in range(model.mtp_num_layers))
        return ModelSpec(words, positions, layers, final_norm, output, mtp)

    def mtp(self, depth: int) -> MtpSpec:
        model, hidden = self.model, self.model.hidden_size
        name = f"mtp.{0 if model.mtp_use_repeated_layer else depth}"
        enorm, hnorm = self.norm(f"{name}.enorm", hidden), self.norm(f"{name}.hnorm", hidden)
        dgrad, details = self.upstream_trains, {"init_std": model.init_method_std, "tp_axis": 0}
        weight = self.param(f"{name}.eh_proj.weight", (hidden, 2 * hidden), "matrix", **details)
        layer = self.layer(model.num_layers - 1, f"{name}.layer")
        final_norm, eh_proj = (
            self.norm(f"{name}.final_norm", hidden),
            LinearSpec(weight, None, dgrad),
        )
        return MtpSpec(name, enorm, hnorm, eh_proj, layer, final_norm, self.upstream_trains)

    def layer(self, number: int, name: str | None = None) -> LayerSpec:
        """Layer `number`, or one of its kind under another name."""
        name, model = name or f"layers.{number}", self.model
        is_sparse = model.num_experts and (not model.moe_layer_freq or model.moe_layer_freq[number])
        has_pre, has_post = model.norm_placement != "post", model.norm_placement != "pre"

        def norm(part: str, exists: bool) -> NormSpec | None:
            return self.norm(f"{name}.{part}", model.hidden_size) if exists else None

        dgrad = self.upstream_trains
        attention_norm = norm("attention_norm", has_pre)
        before_mlp = self.upstream_trains if model.parallel_residual_shared_norm else dgrad
        attention = self.attention(f"{name}.attention", number)
        attention_post_norm = norm("attention_post_norm", has_post)
        after_attention = self.upstream_trains
        if model.parallel_residual:
            self.upstream_trains = before_mlp
        mlp_norm = norm("mlp_norm", has_pre and not model.parallel_residual_shared_norm)
        mlp_name = f"{name}.mlp"
        mlp = self.moe(mlp_name) if is_sparse else self.mlp(mlp_name, model.ffn_hidden_size)
        mlp_post_norm = norm("mlp_post_norm", has_post)
        self.upstream_trains |= after_attention
        return LayerSpec(
            name,
            dgrad,
            model.hidden_dropout,
            model.parallel_residual,
            model.residual_multiplier,
            attention_norm,
            attention,
            attention_post_norm,
            mlp_norm,
            mlp,
            mlp_post_norm,
        )

    def attention(self, name: str, number: int) -> AttentionSpec | LatentAttentionSpec:
        if self.model.multi_latent_attention:
            return latent_attention(self, name, number)
        model, dgrad = self.model, self.upstream_trains
        heads, groups, size = model.num_attention_heads, model.num_query_groups, model.kv_channels
        kv = {"max_tp_shards": groups, "replica_group": "kv"}
        q = self.column_linear(f"{name}.q", heads * size, model.qkv_bias, dgrad)
        k = self.column_linear(f"{name}.k", groups * size, model.qkv_bias, dgrad, **kv)
        v = self.column_linear(f"{name}.v", groups * size, model.qkv_bias, dgrad, **kv)
        gate = None
        if model.attention_output_gate:
            gate = self.column_linear(f"{name}.gate", heads * size, model.qkv_bias, dgrad)
        q_norm = self.qk_norm(f"{name}.q_norm", q.weight) if model.qk_layernorm else None
        k_norm = self.qk_norm(f"{name}.k_norm", k.weight) if model.qk_layernorm else None
        sinks = self.softmax_offset(name)
        proj = self.row_linear(f"{name}.proj", heads * size, model.projection_bias)
        core, rotary = core_attention_spec(model, number), rotary_spec(model, number)
        return AttentionSpec(
            name, heads, groups, size, core, rotary, q, k, v, gate, q_norm, k_norm, sinks, proj
        )

    def softmax_offset(self, name: str) -> ParamSpec | None:
        if self.model.softmax_type != "learnable":
            return None
        shape, std = (self.model.num_attention_heads,), self.model.init_method_std
        return self.param(f"{name}.softmax_offset", shape, "bias", init_std=std, tp_axis=0)

    def moe(self, name: str) -> MoeSpec:
        model, dgrad, bias_name = self.model, self.upstream_trains, f"{name}.router.expert_bias"
        count, shared = model.num_experts, model.moe_shared_expert_intermediate_size
        branches_train: list[bool] = []

        def branch(spec: T) -> T:
            """Each starts from the layer's input, whatever trains in the branches beside it."""
            branches_train.append(self.upstream_trains)
            self.upstream_trains = dgrad
            return spec

        expert = partial(_describe_expert, model, self.freeze, dgrad, f"{name}.experts")
        tensors = tuple(p.name.removeprefix(f"{name}.experts.0") for p in expert(0).parameters)
        alike = _frozen_alike(f"{name}.experts", count, tensors, self.freeze)
        kinds = {expert(numbers[0]): numbers for numbers in alike}
        branches_train += [kind.trains for kind in kinds]

        has_bias, has_gate = model.moe_router_enable_expert_bias, model.moe_shared_expert_gate
        spec = MoeSpec(
            name,
            model.moe_router_topk,
            branch(self.replicated_linear(f"{name}.router", count, model.mlp_bias)),
            ParamSpec(bias_name, (count,), "buffer", trains=False) if has_bias else None,
            has_bias and not _is_frozen(bias_name, self.freeze),
            kinds,
            expert,
            branch(self.mlp(f"{name}.shared_expert", shared)) if shared else None,
            branch(self.replicated_linear(f"{name}.shared_gate", 1, False)) if has_gate else None,
        )
        self.upstream_trains = any(branches_train)
        return spec

    def mlp(self, name: str, ffn: int, **kind: Any) -> MlpSpec:
        bias, dgrad = self.model.mlp_bias, self.upstream_trains
        gated = self.model.gated_linear_unit
        return MlpSpec(
            self.column_linear(f"{name}.gate", ffn, bias, dgrad, **kind) if gated else None,
            self.column_linear(f"{name}.up", ffn, bias, dgrad, **kind),
            self.row_linear(f"{name}.down", ffn, bias, **kind),
        )

    def column_linear(
        self, name: str, rows: int, bias: bool, dgrad: bool, columns: int = 0, **tp: Any
    ) -> LinearSpec:
        shape, std = (rows, columns or self.model.hidden_size), self.model.init_method_std
        return LinearSpec(
            self.param(f"{name}.weight", shape, "matrix", init_std=std, tp_axis=0, **tp),
            self.param(f"{name}.bias", (rows,), "bias", tp_axis=0, **tp) if bias else None,
            dgrad,
        )

    def row_linear(
        self, name: str, columns: int, bias: bool, is_expert: bool = False
    ) -> LinearSpec:
        """A projection into the residual stream, whose initial scale shrinks with the depth."""
        hidden, dgrad = self.model.hidden_size, self.upstream_trains
        std = self.model.init_method_std / math.sqrt(2 * self.model.num_layers)
        split = {"tp_axis": 1, "is_expert": is_expert}
        copied = {"is_expert": True} if is_expert else {"replica_group": "sp"}
        return LinearSpec(
            self.param(f"{name}.weight", (hidden, columns), "matrix", init_std=std, **split),
            self.param(f"{name}.bias", (hidden,), "bias", **copied) if bias else None,
            dgrad,
        )

    def replicated_linear(self, name: str, rows: int, bias: bool) -> LinearSpec:
        shape, dgrad = (rows, self.model.hidden_size), self.upstream_trains
        details = {"init_std": self.model.init_method_std, "replica_group": "sp"}
        return LinearSpec(
            self.param(f"{name}.weight", shape, "matrix", **details),
            self.param(f"{name}.bias", (rows,), "bias", **details) if bias else None,
            dgrad,
        )

    def qk_norm(self, name: str, projection: ParamSpec) -> NormSpec:
        if not self.model.qk_layernorm_across_heads:
            # Each TP rank normalises only its own heads, and so has only part of the gradients.
            return self.norm(name, self.model.kv_channels, "tp", in_qk_norm=True)
        split = {"tp_axis": 0, "max_tp_shards": projection.max_tp_shards, "in_qk_norm": True}
        return self.norm(name, projection.shape[0], projection.replica_group, **split)

    def norm(self, name: str, size: int, group: str | None = "sp", **split: Any) -> NormSpec:
        gain, bias = float(not self.model.apply_layernorm_1p), self.model.normalization != "RMSNorm"
        sharding = {"replica_group": group, **split}
        return NormSpec(
            self.param(f"{name}.weight", (size,), "gain", init_value=gain, **sharding),
            self.param(f"{name}.bias", (size,), "bias", **sharding) if bias else None,
        )

    def vocabulary(self, name: str, std: float) -> ParamSpec:
        model = self.model
        shape = (model.vocab_size, model.hidden_size)
        padding = max(model.padded_vocab_size - model.vocab_size, 0)
        group = "embedding" if name == WORD_EMBEDDING else None
        sharding = {"tp_axis": 0, "padding": padding, "replica_group": group}
        return self.param(name, shape, "vocabulary", init_std=std, **sharding)

    def param(self, name: str, shape: Shape, role: Any, **details: Any) -> ParamSpec:
        trains = not _is_frozen(name, self.freeze)
        self.upstream_trains |= trains
        return ParamSpec(name, shape, role, trains, **details)


def _describe_expert(
    model: ModelConfig, freeze: tuple[str, ...], dgrad: bool, prefix: str, number: int
) -> MlpSpec:
    builder = SpecBuilder(model, freeze, dgrad)
    return builder.mlp(f"{prefix}.{number}", model.moe_ffn_hidden_size, is_expert=True)


@lru_cache(maxsize=1024)  # each padding of the vocabulary has a spec of its own
def _frozen_alike(
    prefix: str, count: int, tensors: tuple[str, ...], freeze: tuple[str, ...]
) -> list[Sequence[int]]:
    """The numbers of a layer's experts, grouped by which of their tensors are frozen."""
    if not freeze:
        return [range(count)]
    groups = defaultdict(list)
    for n in range(count):
        groups[tuple(_is_frozen(f"{prefix}.{n}{tensor}", freeze) for tensor in tensors)].append(n)
    return list(groups.values())


def _is_frozen(name: str, freeze: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in freeze)


def _find(kind: type, node: Any, in_experts: bool = True) -> Iterator[Any]:
    """Every spec of one kind within a node, in the order of the forward pass."""
    if isinstance(node, kind):
        yield node
        return
    if isinstance(node, MoeSpec):
        experts = node.experts if in_experts else ()
        node = (node.router, node.expert_bias, *experts, node.shared_expert, node.shared_gate)
    elif is_dataclass(node) and not isinstance(node, ParamSpec):
        node = tuple(getattr(node, field.name) for field in fields(node))
    for child in node if isinstance(node, tuple) else ():
        yield from _find(kind, child, in_experts)
