"""The layouts in which a job fits a given memory, the likeliest to be fast first.

Layouts are ranked by a plain model of a step on a cluster of today's usual proportions. It serves
to order them, and is no forecast of speed.
"""

import math
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from operator import attrgetter, itemgetter
from typing import Literal

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.activations import BYTES
from megatron_lite.planner.memory import memory_per_stage, microbatches_per_step, pipeline_bubble
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.flops import layer_flops, output_flops
from megatron_lite.spec.layout_checks import check_layout, divisors, tensor_parallel_sizes
from megatron_lite.spec.model import ModelSpec, spec_of
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.state import TokenCounts

USABLE_SHARE = 0.9  # of a GPU; the rest is for the CUDA context, NCCL and the allocator's slack

GPUS_PER_NODE = 8
FLOPS = 5e14  # a second, sustained by one GPU in large matrix products
NODE_BANDWIDTH = 3e11  # bytes a second for each GPU, within a node
NETWORK_BANDWIDTH = 4e10  # between nodes
LAYER_OVERHEAD = 5e-4  # seconds to launch one layer's kernels, forward and backward

MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
VIRTUAL_STAGES = (1, 2, 4)

Recompute = Literal["full", "selective"] | None


@dataclass(frozen=True)
class Candidate:
    config: Config
    seconds: float  # by the model above
    peak_bytes: int


def best_layouts(config: Config, gpu_bytes: float, count: int = 5) -> list[Candidate]:
    """The best way to run each split of the same ranks and batch, for the best few splits."""
    limit = USABLE_SHARE * gpu_bytes
    # No variant of a split is faster than its fastest without recomputation. Trying the splits in
    # that order, the search can stop long before it has sized the memory of them all.
    bounds = [(_timed_variants(split, [None])[0][0], split) for split in _splits(config)]
    found: list[Candidate] = []
    for bound, split in sorted(bounds, key=itemgetter(0)):
        if len(found) >= count and found[count - 1].seconds <= bound:
            break
        if candidate := _best_variant(split, limit):
            insort(found, candidate, key=attrgetter("seconds"))
    return found[:count]


def layout_flags(config: Config) -> str:
    """The flags that turn a command without layout flags into this candidate."""
    layout, training, chunks = config.layout, config.training, config.layout.virtual_stages
    flags = {
        f"--tensor-model-parallel-size {layout.tp}": True,
        f"--pipeline-model-parallel-size {layout.pp}": True,
        f"--context-parallel-size {layout.cp}": True,
        f"--micro-batch-size {training.micro_batch_size}": True,
        f"--global-batch-size {training.global_batch_size}": True,
        "--sequence-parallel": layout.sequence_parallel,
        "--balance-pipeline-stages": layout.balance_pipeline_stages,
        f"--num-virtual-stages-per-pipeline-rank {chunks}": chunks > 1,
        "--use-distributed-optimizer": layout.use_distributed_optimizer,
        "--overlap-grad-reduce": layout.overlap_grad_reduce,
        "--overlap-param-gather": layout.overlap_param_gather,
        f"--recompute-granularity {layout.recompute_granularity}": layout.recompute_granularity,
    }
    return " ".join(flag for flag, wanted in flags.items() if wanted)


def _splits(config: Config) -> Iterator[Config]:
    """Each valid TP, CP and PP, at its most frugal: one sample at a time, all recomputed."""
    model, world = config.model, config.layout.world_size
    training = replace(config.training, micro_batch_size=1)
    sizes = divisors(world)
    for tp, cp, pp in product(
        [n for n in tensor_parallel_sizes(model) if world % n == 0],
        [n for n in sizes if model.num_attention_heads % n == 0],
        [n for n in sizes if n <= model.num_layers],
    ):
        dp, left_over = divmod(world, tp * cp * pp)
        if left_over or dp > training.global_batch_size:
            continue
        replicated = dp * cp > 1 and not config.training.skip_train
        layout = ParallelConfig(
            tp,
            cp,
            dp,
            pp,
            use_tp_pp_dp_mapping=config.layout.use_tp_pp_dp_mapping,
            balance_pipeline_stages=pp > 1,
            use_distributed_optimizer=replicated,
            overlap_grad_reduce=replicated,
            overlap_param_gather=replicated,
            recompute_granularity="full",
        )
        for sequence_parallel in (tp > 1, False):
            layout = replace(layout, sequence_parallel=sequence_parallel)
            split = replace(config, layout=layout, training=training)
            try:
                split = split.with_vocabulary(model.vocab_size)
                check_layout(split, all_batch_sizes(split.training))
            except ConfigError:
                continue
            yield split
            break


def _best_variant(frugal: Config, limit: float) -> Candidate | None:
    if _peak_within(frugal, limit) is None:
        return None
    for seconds, config in _timed_variants(frugal, [None, "selective", "full"]):
        if (peak := _peak_within(config, limit)) is not None:
            return Candidate(config, seconds, peak)
    return None


def _peak_within(config: Config, limit: float) -> int | None:
    peak = 0
    for memory in memory_per_stage(config):
        if (peak := max(peak, memory.total)) > limit:
            return None
    return peak


def _timed_variants(frugal: Config, recomputes: Sequence[Recompute]) -> list[tuple[float, Config]]:
    """The ways to run one split, fastest first."""
    layout, counts = frugal.layout, layers_per_stage(frugal)
    most_chunks = frugal.model.num_layers // layout.pp if layout.pp > 1 else 1
    layouts = [
        replace(layout, virtual_stages=chunks, recompute_granularity=recompute)
        for chunks, recompute in product(VIRTUAL_STAGES, recomputes)
        if chunks <= most_chunks
    ]
    trainings = [replace(frugal.training, micro_batch_size=n) for n in _micro_batch_sizes(frugal)]
    variants = [replace(frugal, layout=a, training=b) for a, b in product(layouts, trainings)]
    timed = [(_step_seconds(variant, max(counts), counts[-1]), variant) for variant in variants]
    return sorted(timed, key=itemgetter(0))


def _micro_batch_sizes(config: Config) -> list[int]:
    if config.training.skip_train:  # --eval-micro-batch-size would overrule another
        return [config.micro_batch_size]
    if config.layout.cp > 1:  # ranks that could each take a sample are better used as replicas
        return [1]
    per_replica = math.gcd(*all_batch_sizes(config.training)) // config.layout.dp or 1
    packed = config.recipe.packs_samples
    return [n for n in MICRO_BATCH_SIZES if (n <= per_replica if packed else not per_replica % n)]


def _step_seconds(config: Config, most_layers: int, last_layers: int) -> float:
    model, layout, training = config.model, config.layout, config.training
    size, tp_cp_size = BYTES[config.kernels.dtype], layout.tp * layout.cp
    spec = spec_of(config)
    length, samples = training.seq_length, training.micro_batch_size
    work = TokenCounts(samples, samples * length, samples * length, samples * length**2)
    # Recomputation repeats a forward pass, which is a third of the work: all of it, or attention's.
    repeated = {None: TokenCounts(), "selective": replace(work, tokens=0), "full": work}
    recomputed = _mean_layer_flops(spec, repeated[layout.recompute_granularity]) / 3
    flops = _mean_layer_flops(spec, work) + recomputed
    passes = 3 if layout.recompute_granularity == "full" else 2

    hidden = work.tokens / layout.cp * model.hidden_size * size
    heads = work.tokens / tp_cp_size * model.kv_channels * size
    heads *= 2 * (model.num_attention_heads + max(model.num_query_groups, tp_cp_size))
    layer = flops / tp_cp_size / FLOPS + LAYER_OVERHEAD * passes / 2
    layer += passes * 4 * _transfer_seconds(hidden, layout.tp, layout.tp)  # two all-reduces a pass
    layer += passes * _transfer_seconds(heads, layout.cp, tp_cp_size)
    output = output_flops(spec, work) / tp_cp_size / FLOPS
    microbatch = max(most_layers * layer, last_layers * layer + output)
    if layout.pp > 1:
        message = hidden / (layout.tp if layout.sequence_parallel else 1)
        microbatch += 2 * layout.virtual_stages * message / _bandwidth(layout.world_size)

    microbatches, replicas = microbatches_per_step(config), layout.dp * layout.cp
    parameters = most_layers * _mean_trained_elements(spec) / layout.tp
    sync = _transfer_seconds(parameters * (4 + size), replicas, replicas * layout.tp)
    # The replicas' traffic hides behind one microbatch.
    exposed = max(0.0, sync - microbatch)
    return microbatches * microbatch / (1 - pipeline_bubble(layout, microbatches)) + exposed


@lru_cache(maxsize=256)
def _mean_layer_flops(spec: ModelSpec, counts: TokenCounts) -> float:
    return sum(layer_flops(layer, counts) for layer in spec.layers) / len(spec.layers)


@lru_cache(maxsize=32)
def _mean_trained_elements(spec: ModelSpec) -> float:
    trained = (p for layer in spec.layers for p in layer.parameters if p.trains)
    return sum(math.prod(p.shape) for p in trained) / len(spec.layers)


def _transfer_seconds(size: float, ranks: int, span: int) -> float:
    """A gather or scatter among `ranks` that lie within `span` consecutive ones."""
    return size * (ranks - 1) / ranks / _bandwidth(span)


def _bandwidth(span: int) -> float:
    return NODE_BANDWIDTH if span <= GPUS_PER_NODE else NETWORK_BANDWIDTH
