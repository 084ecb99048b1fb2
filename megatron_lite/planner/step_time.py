"""A plain model of a step's time, on a cluster of today's usual proportions.

It serves to order layouts, and is no forecast of speed. Tokens are taken to be routed evenly.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.activations import BYTES
from megatron_lite.planner.bubble import pipeline_bubble
from megatron_lite.planner.model_state import gradient_size, shards_of
from megatron_lite.spec.flops import (
    core_attention_flops,
    layer_flops,
    mlp_flops_per_token,
    mtp_flops,
    output_flops,
    sample_counts,
)
from megatron_lite.spec.model import LayerSpec, ModelSpec, MoeSpec, spec_of
from megatron_lite.spec.stages import layers_of_stages, mtp_stage
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.state import TokenCounts

GPUS_PER_NODE = 8
FLOPS = 5e14  # a second, sustained by one GPU in large matrix products
MEMORY_BANDWIDTH = 2.5e12  # bytes a second
NODE_BANDWIDTH = 3e11  # for each GPU, within a node
NETWORK_BANDWIDTH = 4e10  # between nodes
HOP_LATENCY = 5e-6  # seconds for each rank of a ring
OVERLAP_COST = 0.2  # the share of its own time by which overlapped traffic slows the compute
LAYER_OVERHEAD = 5e-4  # seconds to launch one layer's kernels, forward and backward
DEFERRAL_COST = 0.01  # a margin, so that a small gain is no reason to leave 1F1B


class StageLoad(NamedTuple):
    """A pipeline stage before any other axis splits it. FLOPs are those of one sample."""

    layers: int = 0
    sparse_layers: int = 0
    flops: int = 0
    attention_flops: int = 0  # the parts of `flops` that can be recomputed alone
    moe_flops: int = 0
    output_flops: int = 0  # never recomputed: the output layer, and MTP's projections
    dense: int = 0  # elements
    trained_dense: int = 0
    trained_experts: int = 0
    experts: int = 0


def stage_loads(config: Config) -> set[StageLoad]:
    spec, length, layout = spec_of(config), config.training.seq_length, config.layout
    return _stage_loads(spec, length, layout.pp, mtp_stage(layout), *layers_of_stages(config))


def step_seconds(
    config: Config,
    layout: ParallelConfig,
    loads: set[StageLoad],
    samples: int,
    microbatches: int,
    deferred_flops: Sequence[float] = (),
) -> float:
    """Estimate a step's time for `microbatches` of `samples` each, under another `layout`.

    `deferred_flops` are each pipeline rank's under the zero-bubble schedule.
    """
    model, size, tp_cp_size = config.model, BYTES[config.kernels.dtype], layout.tp * layout.cp
    samples *= config.recipe.sequences_per_sample  # `loads` are those of one sequence
    tokens, expert_ranks = samples * config.training.seq_length, layout.ep * layout.expert_tp
    full, selective = (layout.recompute_granularity == kind for kind in ("full", "selective"))
    grad_size = gradient_size(config)
    passes, moe_passes = 2 + full, 2 + (full or layout.moe_layer_recompute)

    hidden = tokens / layout.cp * model.hidden_size * size
    value_size = model.v_head_dim if model.multi_latent_attention else model.kv_channels
    heads = tokens / tp_cp_size * (model.kv_channels + value_size) * size
    heads *= model.num_attention_heads + max(model.num_query_groups, tp_cp_size)
    all_reduce = 2 * _transfer_seconds(hidden, layout.tp, layout.tp)
    # What attention and the MLP add to their FLOPs in each pass. Routed experts need no all-reduce,
    # but an all-to-all each way, and launch as many kernels again as the rest of the layer.
    attention = LAYER_OVERHEAD / 2 + all_reduce + _transfer_seconds(heads, layout.cp, tp_cp_size)
    rows = hidden / layout.tp * model.moe_router_topk * layout.expert_tp
    moe = LAYER_OVERHEAD / 2 + 2 * all_to_all_seconds(rows, expert_ranks, layout.world_size)
    moe += all_reduce if model.moe_shared_expert_intermediate_size else 0

    if deferred_flops:  # no weight gradient is left in backward to overlap the reductions there
        attention += all_reduce * (1 if layout.sequence_parallel else 2) / passes

    microbatch = sync = fsdp = 0.0
    for load in loads:
        # Recomputation repeats a forward pass, which is a third of the work.
        again = selective * load.attention_flops + layout.moe_layer_recompute * load.moe_flops
        flops = load.flops + (load.flops if full else again) / 3 + load.output_flops
        seconds = samples * flops / tp_cp_size / FLOPS + moe_passes * load.sparse_layers * moe
        seconds += passes * (
            load.layers * attention + (load.layers - load.sparse_layers) * all_reduce
        )
        # Each expert has few rows, so reading its weights and adding to its gradients counts too.
        moved = load.experts * size * moe_passes + load.trained_experts * 8
        microbatch = max(microbatch, seconds + moved / expert_ranks / MEMORY_BANDWIDTH)
        sync = max(sync, _sync_seconds(load, layout, grad_size + size))
        if layout.shards_grads:
            fsdp = max(fsdp, _fsdp_seconds(load, layout, size, grad_size))
    if layout.pp > 1:
        message = hidden / (layout.tp if layout.sequence_parallel else 1)
        microbatch += 2 * layout.virtual_stages * message / _bandwidth(layout.world_size)

    exposed = max(0.0, sync - microbatch)  # the replicas' traffic hides behind one microbatch
    microbatch = max(microbatch, fsdp) + OVERLAP_COST * fsdp
    shares = [samples * flops / tp_cp_size / FLOPS / microbatch for flops in deferred_flops]
    microbatch *= 1 + DEFERRAL_COST * bool(shares)
    return microbatches * microbatch / (1 - pipeline_bubble(layout, microbatches, shares)) + exposed


def all_to_all_seconds(size: float, ranks: int, world_size: int) -> float:
    """The time of an all-to-all among consecutive `ranks`, on the one with fewest local peers."""
    near = ranks if world_size <= GPUS_PER_NODE else math.gcd(ranks, GPUS_PER_NODE)
    return size / ranks * max((near - 1) / NODE_BANDWIDTH, (ranks - near) / NETWORK_BANDWIDTH)


@lru_cache(maxsize=256)
def _stage_loads(
    spec: ModelSpec, seq_length: int, pp: int, mtp_at: int, *stages: range
) -> set[StageLoad]:
    """The distinct loads of the pipeline ranks, most of which are alike."""
    loads = [[_layer_load(spec.layers[n], seq_length) for n in stage] for stage in stages]
    sample, of_mtp = sample_counts(spec, seq_length), [depth.layer for depth in spec.mtp]
    projections = mtp_flops(spec, sample) - sum(layer_flops(layer, sample) for layer in of_mtp)
    loads[mtp_at] += [_layer_load(layer, seq_length) for layer in of_mtp]
    loads[mtp_at].append(StageLoad(output_flops=projections))
    loads[-1].append(StageLoad(output_flops=output_flops(spec, sample)))
    return {_sum([load for stage in loads[rank::pp] for load in stage]) for rank in range(pp)}


@lru_cache(maxsize=4096)
def _layer_load(layer: LayerSpec, seq_length: int) -> StageLoad:
    def elements(tally: dict[ParamSpec, int], is_expert: bool) -> int:
        return sum(n * math.prod(p.shape) for p, n in tally.items() if p.is_expert == is_expert)

    trained = {parameter: n for parameter, n in layer.tally.items() if parameter.trains}
    is_sparse = isinstance(layer.mlp, MoeSpec)
    sample = TokenCounts.of([seq_length], layer.attention.core.window)
    return StageLoad(
        layers=1,
        sparse_layers=is_sparse,
        flops=layer_flops(layer, sample),
        attention_flops=core_attention_flops(layer, sample),
        moe_flops=is_sparse * seq_length * mlp_flops_per_token(layer.mlp),
        dense=elements(layer.tally, is_expert=False),
        trained_dense=elements(trained, is_expert=False),
        trained_experts=elements(trained, is_expert=True),
        experts=elements(layer.tally, is_expert=True),
    )


def _sum(loads: Sequence[StageLoad]) -> StageLoad:
    return StageLoad(*map(sum, zip(*loads, strict=True)))


def _sync_seconds(load: StageLoad, layout: ParallelConfig, bytes_each: int) -> float:
    """Summing the gradients over the replicas, and gathering the updated weights."""
    replicas, ranks = layout.dp * layout.cp, layout.world_size // layout.pp
    seconds = _transfer_seconds(load.trained_dense / layout.tp * bytes_each, replicas, ranks)
    if experts := load.trained_experts / (layout.ep * layout.expert_tp):
        seconds += _transfer_seconds(experts * bytes_each, layout.expert_dp, ranks)
    return seconds


def _fsdp_seconds(load: StageLoad, layout: ParallelConfig, size: int, grad_size: int) -> float:
    """A microbatch's reduce-scatters under ZeRO-2, and its two all-gathers too under ZeRO-3."""
    gathers, seconds = 2 * layout.shards_params, 0.0
    dense, experts = (shards.gradients for shards in shards_of(layout))
    for held, trained, stride, ranks in (
        (load.dense, load.trained_dense, layout.tp, dense),
        (load.experts, load.trained_experts, layout.ep * layout.expert_tp, experts),
    ):
        if held:
            moved = (gathers * held * size + trained * grad_size) / stride * (ranks - 1) / ranks
            # A ring that has several ranks on each node uses the network ports of them all.
            ports = max(1, GPUS_PER_NODE // stride)
            seconds += moved / min(NODE_BANDWIDTH, ports * _bandwidth(stride * ranks))
            seconds += (1 + gathers) * load.layers * (ranks - 1) * HOP_LATENCY
    return seconds


def _transfer_seconds(size: float, ranks: int, span: int) -> float:
    """A gather or scatter among `ranks` that lie within `span` consecutive ones."""
    return size * (ranks - 1) / ranks / _bandwidth(span)


def _bandwidth(span: int) -> float:
    return NODE_BANDWIDTH if span <= GPUS_PER_NODE else NETWORK_BANDWIDTH
