"""The spec of multi-latent attention (MLA), as in DeepSeek-V2 and V3."""

from dataclasses import dataclass, replace

from megatron_lite.spec.attention import softmax_offset
from megatron_lite.spec.core_attention import CoreAttentionSpec, core_attention_spec
from megatron_lite.spec.rotary import RotarySpec, rotary_spec
from megatron_lite.spec.tensors import LinearSpec, NormSpec, ParamSpec, TensorBuilder


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Keys and values are expanded from one narrow latent, and queries may be from another.

    Every TP rank holds the down projections whole, and its own heads' rows of the rest.
    """

    name: str
    num_heads: int
    core: CoreAttentionSpec
    rotary: RotarySpec | None
    q: LinearSpec | None  # only without a latent for the queries; its rows are as `q_up`'s
    q_down: LinearSpec | None
    kv_down: LinearSpec  # rows: the latent, then one rotary key that serves all heads
    q_norm: NormSpec | None
    kv_norm: NormSpec | None
    q_up: LinearSpec | None  # rows of a head: the plain channels, then the rotary ones
    kv_up: LinearSpec  # rows of a head: the key's plain channels, then the value
    softmax_offset: ParamSpec | None
    proj: LinearSpec

    @property
    def down(self) -> tuple[LinearSpec, ...]:
        """The projections to the latents, which run as one product."""
        return (self.q_down, self.kv_down) if self.q_down else (self.kv_down,)

    @property
    def up(self) -> tuple[LinearSpec, ...]:
        return (self.q_up, self.kv_up) if self.q_up else (self.kv_up,)

    @property
    def inputs(self) -> tuple[LinearSpec, ...]:
        """The projections of the layer's input."""
        return (self.q, *self.down) if self.q else self.down

    @property
    def products(self) -> tuple[tuple[LinearSpec, ...], ...]:
        """The matrices before core attention, grouped by the product that they run in."""
        return (self.down, *((linear,) for linear in (self.q, self.q_up, self.kv_up) if linear))

    @property
    def core_has_backward(self) -> bool:
        return self.proj.needs_dgrad


def latent_attention(builder: TensorBuilder, name: str, number: int) -> LatentAttentionSpec:
    model, dgrad = builder.model, builder.upstream_trains
    heads, q_rows = model.num_attention_heads, model.num_attention_heads * model.kv_channels

    def through_latent(
        part: str, rank: int, extra: int, rows: int
    ) -> tuple[LinearSpec, NormSpec | None, LinearSpec]:
        builder.upstream_trains = dgrad
        down = builder.replicated_linear(f"{name}.{part}_down", rank + extra, False)
        if model.qkv_bias:
            bias = (f"{name}.{part}_down.bias", (rank + extra,), "bias")
            down = replace(down, bias=builder.param(*bias, replica_group="sp"))
        norm = None
        if model.qk_layernorm:
            norm = builder.norm(f"{name}.{part}_norm", rank, in_qk_norm=part == "q")
            norm = replace(norm, epsilon=model.latent_norm_epsilon)
        up_name, up_dgrad = f"{name}.{part}_up", builder.upstream_trains
        return down, norm, builder.column_linear(up_name, rows, False, up_dgrad, columns=rank)

    q = q_down = q_norm = q_up = None
    if model.q_lora_rank:
        q_down, q_norm, q_up = through_latent("q", model.q_lora_rank, 0, q_rows)
    else:
        q = builder.column_linear(f"{name}.q", q_rows, False, dgrad)
    queries_train = builder.upstream_trains
    kv_rows = heads * (model.qk_head_dim + model.v_head_dim)
    kv_down, kv_norm, kv_up = through_latent(
        "kv", model.kv_lora_rank, model.qk_pos_emb_head_dim, kv_rows
    )
    builder.upstream_trains |= queries_train
    core = core_attention_spec(model, number)
    return LatentAttentionSpec(
        name,
        heads,
        core,
        rotary_spec(model, number),
        q,
        q_down,
        kv_down,
        q_norm,
        kv_norm,
        q_up,
        kv_up,
        softmax_offset(builder, name),
        builder.row_linear(f"{name}.proj", heads * model.v_head_dim, model.projection_bias),
    )
