"""The architecture, written down once: every layer and parameter of the whole, unsharded model.

The modules are built from this spec, and initial weights, the optimizer, memory estimates, FLOPs
and checkpoints all read it. `tensors` describes single parameters, and each kind of attention has
a module of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from megatron_lite.config import Config, LoraConfig, ModelConfig
from megatron_lite.spec.attention import AttentionSpec, self_attention
from megatron_lite.spec.blocks import BlockSpec, block_spec
from megatron_lite.spec.latent_attention import LatentAttentionSpec, latent_attention
from megatron_lite.spec.tensors import (
    LinearSpec,
    LoraSpec,
    NormSpec,
    ParamSpec,
    Shape,
    TensorBuilder,
    is_frozen,
)

T = TypeVar("T")

WORD_EMBEDDING = "embedding.word.weight"
POSITION_EMBEDDING = "embedding.position.weight"
OUTPUT = "output.weight"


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
        return any(linear.trains for linear in (*self.fc1, self.down))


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
    # A user's block runs in place of `attention` or `mlp`. That one's tensors are then no part of
    # the model, and it only stands in for the block in estimates of activations.
    attention_block: BlockSpec | None = None
    mlp_block: BlockSpec | None = None

    @property
    def blocks(self) -> list[BlockSpec]:
        return [block for block in (self.attention_block, self.mlp_block) if block]

    @property
    def parts(self) -> tuple[object, ...]:
        """What the layer holds, in the order of the forward pass."""
        attention = self.attention_norm, self.attention_block or self.attention
        mlp = self.mlp_norm, self.mlp_block or self.mlp
        return (*attention, self.attention_post_norm, *mlp, self.mlp_post_norm)

    @cached_property
    def linears(self) -> list[LinearSpec]:
        """The linear layers of attention, MLPs and experts: not the router or the shared gate."""
        attention = self.attention_block or self.attention
        return list(_find(LinearSpec, (attention, *_find(MlpSpec, self))))

    @cached_property
    def parameters(self) -> list[ParamSpec]:
        return list(_find(ParamSpec, self))

    @cached_property
    def tally(self) -> dict[ParamSpec, int]:
        """Each parameter with its count. One expert represents all that --freeze treats alike."""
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
        """The parameters outside its transformer layer."""
        return list(_find(ParamSpec, (self.enorm, self.hnorm, self.eh_proj, self.final_norm)))


@dataclass(frozen=True, eq=False)
class ModelSpec:
    word_embedding: ParamSpec
    position_embedding: ParamSpec | None
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    output: LinearSpec  # with tied embeddings, its weight is `word_embedding`
    mtp: tuple[MtpSpec, ...] = ()
    # Under LoRA, the trained tokens' rows, which stand in for those of the frozen matrices.
    word_rows: ParamSpec | None = None
    output_rows: ParamSpec | None = None  # with tied embeddings, it is `word_rows`

    @property
    def output_trains(self) -> bool:
        """Whether any of the output layer does."""
        return self.output.weight.trains or bool(self.output_rows and self.output_rows.trains)

    @cached_property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """The decoder layers, followed by each MTP depth's layer."""
        return (*self.layers, *(depth.layer for depth in self.mtp))

    @property
    def linears(self) -> list[LinearSpec]:
        """The linear layers that the kernels run: each layer's, and MTP's projections."""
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
        ends = (self.final_norm, self.output, self.word_rows, self.output_rows)
        return tally | dict.fromkeys(_find(ParamSpec, ends), 1)

    @cached_property
    def saved(self) -> dict[str, ParamSpec]:
        """What a checkpoint holds: the adapters if there are any, or else all parameters."""
        return {name: p for name, p in self.parameters.items() if p.is_adapter} or self.parameters

    @cached_property
    def adapted(self) -> dict[str, LoraSpec]:
        """The adapters, by the name of their matrix."""
        linears = _find(LinearSpec, self.all_layers)
        return {linear.weight.name: linear.lora for linear in linears if linear.lora}

    @property
    def token_rows(self) -> dict[ParamSpec, ParamSpec]:
        """The trained tokens' rows, by the matrix that they belong to."""
        pairs = ((self.word_embedding, self.word_rows), (self.output.weight, self.output_rows))
        return {matrix: rows for matrix, rows in pairs if rows}

    @cached_property
    def moe_layers(self) -> dict[int, MoeSpec]:
        """The MoE blocks, by layer number."""
        mlps = enumerate(layer.mlp for layer in self.all_layers)
        return {number: mlp for number, mlp in mlps if isinstance(mlp, MoeSpec)}

    @cached_property
    def frozen(self) -> tuple[str, ...]:
        parameters = (p for p in self.saved.values() if p.role != "buffer")
        return tuple(parameter.name for parameter in parameters if not parameter.trains)

    def trains_before(self, layer: int) -> bool:
        """Whether the embedding trains, or any layer before this one."""
        embedding = self.end_parameters(first=True, last=False)
        return any(p.trains for p in embedding) or any(each.trains for each in self.layers[:layer])

    def end_parameters(self, first: bool, last: bool) -> set[ParamSpec]:
        """What the first and the last pipeline stage hold besides their layers."""
        embedding = (self.word_embedding, self.word_rows, self.position_embedding) if first else ()
        head = (self.final_norm, self.output, self.output_rows) if last else ()
        mtp = [p for depth in self.mtp for p in depth.own_parameters if last]
        return {*_find(ParamSpec, (embedding, head)), *mtp}


def spec_of(config: Config) -> ModelSpec:
    training = config.training
    freeze = ("*",) if training.skip_train else training.freeze
    return model_spec(held_model(config), freeze, config.lora)


def held_model(config: Config) -> ModelConfig:
    """Evaluation does not run MTP, so under --skip-train its layers are not built."""
    return replace(config.model, mtp_num_layers=0) if config.training.skip_train else config.model


@lru_cache(maxsize=32)
def model_spec(
    model: ModelConfig, freeze: tuple[str, ...] = (), lora: LoraConfig | None = None
) -> ModelSpec:
    """Tensors whose names match one of the shell patterns in `freeze` do not train.

    With `lora`, neither do any but the adapters.
    """
    return _ModelBuilder(model, freeze, lora).gpt()


def logical_shapes(model: ModelConfig, lora: LoraConfig | None = None) -> dict[str, Shape]:
    return {name: p.shape for name, p in model_spec(model, (), lora).parameters.items()}


def count_parameters(model: ModelConfig) -> int:
    return sum(n * math.prod(p.shape) for p, n in model_spec(model).tally.items())


def count_active_parameters(model: ModelConfig) -> int:
    """The parameters that one token uses: all but the experts that it is not routed to."""
    tally, topk = model_spec(model).tally, model.moe_router_topk
    return sum((topk if p.is_expert else 1) * math.prod(p.shape) for p in tally)


class _ModelBuilder(TensorBuilder):
    """Describes the model in the order of the forward pass."""

    def gpt(self) -> ModelSpec:
        model, positions = self.model, None
        words = self.vocabulary(WORD_EMBEDDING, model.embedding_init_method_std)
        word_rows = self.token_rows(words)
        if model.position_embedding_type == "learned_absolute":
            shape = (model.max_position_embeddings, model.hidden_size)
            positions = self.param(
                POSITION_EMBEDDING, shape, "matrix", init_std=words.init_std, replica_group="sp"
            )
        layers = tuple(self.layer(n, f"layers.{n}", mlp_number=n) for n in range(model.num_layers))
        final_norm, needs_dgrad = self.norm("final_norm", model.hidden_size), self.upstream_trains
        weight = words if model.tied_embeddings else self.vocabulary(OUTPUT, model.init_method_std)
        output = LinearSpec(weight, None, needs_dgrad)
        output_rows = word_rows if model.tied_embeddings else self.token_rows(weight)
        self.upstream_trains = needs_dgrad
        mtp = tuple(self.mtp(depth) for depth in range(model.mtp_num_layers))
        return ModelSpec(words, positions, layers, final_norm, output, mtp, word_rows, output_rows)

    def mtp(self, depth: int) -> MtpSpec:
        model, hidden = self.model, self.model.hidden_size
        number = 0 if model.mtp_use_repeated_layer else depth
        name = f"mtp.{number}"
        enorm, hnorm = self.norm(f"{name}.enorm", hidden), self.norm(f"{name}.hnorm", hidden)
        dgrad, details = self.upstream_trains, {"init_std": model.init_method_std, "tp_axis": 0}
        weight = self.param(f"{name}.eh_proj.weight", (hidden, 2 * hidden), "matrix", **details)
        layer = self.layer(number, f"{name}.layer", mlp_number=-1)
        final_norm, eh_proj = (
            self.norm(f"{name}.final_norm", hidden),
            LinearSpec(weight, None, dgrad),
        )
        return MtpSpec(name, enorm, hnorm, eh_proj, layer, final_norm, self.upstream_trains)

    def layer(self, number: int, name: str, mlp_number: int) -> LayerSpec:
        """A layer with the kind of attention that layer `number` has, and `mlp_number`'s MLP.

        They differ in MTP, whose layers Megatron numbers anew, and gives the last layer's MLP.
        """
        model, pattern = self.model, self.model.moe_layer_freq
        blocks = {block.place: block for block in model.blocks if block.layer == number}
        is_sparse = model.num_experts and (not pattern or pattern[mlp_number])
        is_sparse = is_sparse and f"{name}.mlp" not in blocks
        has_pre, has_post = model.norm_placement != "post", model.norm_placement != "pre"

        def norm(part: str, exists: bool) -> NormSpec | None:
            return self.norm(f"{name}.{part}", model.hidden_size) if exists else None

        def user_block(slot: str, upstream_trains: bool) -> BlockSpec | None:
            if (block := blocks.get(f"{name}.{slot}")) is None:
                return None
            self.upstream_trains = upstream_trains
            return block_spec(self, block)

        dgrad = self.upstream_trains
        attention_norm = norm("attention_norm", has_pre)
        before_mlp = self.upstream_trains if model.parallel_residual_shared_norm else dgrad
        describe = latent_attention if model.multi_latent_attention else self_attention
        before_attention = self.upstream_trains
        attention = describe(self, f"{name}.attention", number)
        attention_block = user_block("attention", before_attention)
        attention_post_norm = norm("attention_post_norm", has_post)
        after_attention = self.upstream_trains
        if model.parallel_residual:
            self.upstream_trains = before_mlp
        mlp_norm = norm("mlp_norm", has_pre and not model.parallel_residual_shared_norm)
        mlp_name, before_mlp = f"{name}.mlp", self.upstream_trains
        mlp = self.moe(mlp_name) if is_sparse else self.mlp(mlp_name, model.ffn_hidden_size)
        mlp_block = user_block("mlp", before_mlp)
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
            attention_block,
            mlp_block,
        )

    def moe(self, name: str) -> MoeSpec:
        model, dgrad, bias_name = self.model, self.upstream_trains, f"{name}.router.expert_bias"
        count, shared = model.num_experts, model.moe_shared_expert_intermediate_size
        branches_train: list[bool] = []

        def branch(spec: T) -> T:
            """Record a parallel branch, whose need for a dgrad depends only on the shared input."""
            branches_train.append(self.upstream_trains)
            self.upstream_trains = dgrad
            return spec

        expert = partial(_describe_expert, model, self.freeze, self.lora, dgrad, f"{name}.experts")
        tensors = tuple(p.name.removeprefix(f"{name}.experts.0") for p in expert(0).parameters)
        alike = _frozen_alike(f"{name}.experts", count, tensors, self.freeze)
        kinds = {expert(numbers[0]): numbers for numbers in alike}
        branches_train += [kind.trains for kind in kinds]

        has_bias, has_gate = model.moe_router_enable_expert_bias, model.moe_shared_expert_gate
        spec = MoeSpec(
            name,
            model.moe_router_topk,
            branch(self.replicated_linear(f"{name}.router", count, model.mlp_bias, is_router=True)),
            ParamSpec(bias_name, (count,), "buffer", trains=False) if has_bias else None,
            has_bias and not (self.lora or is_frozen(bias_name, self.freeze)),
            kinds,
            expert,
            branch(self.mlp(f"{name}.shared_expert", shared)) if shared else None,
            branch(self.replicated_linear(f"{name}.shared_gate", 1, False)) if has_gate else None,
        )
        self.upstream_trains = any(branches_train)
        return spec

    def mlp(self, name: str, ffn: int, **kind: Any) -> MlpSpec:
        bias, dgrad = self.model.mlp_bias, self.upstream_trains
        gated, fc1 = self.model.gated_linear_unit, {"fused_name": f"{name}.fc1", **kind}
        return MlpSpec(
            self.column_linear(f"{name}.gate", ffn, bias, dgrad, **fc1) if gated else None,
            self.column_linear(f"{name}.up", ffn, bias, dgrad, **fc1),
            self.row_linear(f"{name}.down", ffn, bias, **kind),
        )

    def vocabulary(self, name: str, std: float) -> ParamSpec:
        model = self.model
        shape = (model.vocab_size, model.hidden_size)
        padding = max(model.padded_vocab_size - model.vocab_size, 0)
        group = "embedding" if name == WORD_EMBEDDING else None
        sharding = {"tp_axis": 0, "padding": padding, "replica_group": group}
        return self.param(name, shape, "vocabulary", init_std=std, **sharding)

    def token_rows(self, matrix: ParamSpec) -> ParamSpec | None:
        if not (self.lora and self.lora.token_ids):
            return None
        name = matrix.name.replace(".weight", ".rows")
        shape = (len(self.lora.token_ids), self.model.hidden_size)
        alike = {"init_std": matrix.init_std, "replica_group": matrix.replica_group}
        return self.param(name, shape, "vocabulary", is_adapter=True, **alike)


def _describe_expert(
    model: ModelConfig,
    freeze: tuple[str, ...],
    lora: LoraConfig | None,
    dgrad: bool,
    prefix: str,
    number: int,
) -> MlpSpec:
    builder = _ModelBuilder(model, freeze, lora, dgrad)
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
        groups[tuple(is_frozen(f"{prefix}.{n}{tensor}", freeze) for tensor in tensors)].append(n)
    return list(groups.values())


def _find(kind: type, node: Any, in_experts: bool = True) -> Iterator[Any]:
    """Every spec of one kind within a node, in the order of the forward pass."""
    if isinstance(node, kind):
        yield node
        return
    if isinstance(node, MoeSpec):
        experts = node.experts if in_experts else ()
        node = (node.router, node.expert_bias, *experts, node.shared_expert, node.shared_gate)
    elif isinstance(node, LayerSpec | BlockSpec):
        node = node.parts if isinstance(node, LayerSpec) else node.tensors
    elif is_dataclass(node) and not isinstance(node, ParamSpec):
        node = tuple(getattr(node, field.name) for field in fields(node))
    for child in node if isinstance(node, tuple) else ():
        yield from _find(kind, child, in_experts)
