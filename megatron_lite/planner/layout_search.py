"""The layouts in which a job fits a given memory, the likeliest to be fast first."""

import math
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter, itemgetter
from typing import Literal

from megatron_lite.config import Config, ModelConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.planner.step_time import stage_loads, step_seconds
from megatron_lite.planner.steps import largest_batch
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.layout_checks import check_layout, divisors, tensor_parallel_sizes

USABLE_SHARE = 0.9  # of a GPU; the rest is for the CUDA context, NCCL and the allocator's slack

MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
VIRTUAL_STAGES = (1, 2, 4)

# --recompute-granularity, and --moe-layer-recompute
Recompute = tuple[Literal["full", "selective"] | None, bool]
DENSE_RECOMPUTES: tuple[Recompute, ...] = ((None, False), ("selective", False), ("full", False))
SPARSE_RECOMPUTES: tuple[Recompute, ...] = (*DENSE_RECOMPUTES, (None, True), ("selective", True))


@dataclass(frozen=True)
class Candidate:
    config: Config
    seconds: float  # by the model in `step_time`
    peak_bytes: int


def best_layouts(config: Config, gpu_bytes: float, count: int = 5) -> list[Candidate]:
    """The best way to run each split of the same ranks and batch, for the best few splits."""
    limit = USABLE_SHARE * gpu_bytes
    # No variant of a split is faster than its fastest without recomputation. Trying the splits in
    # that order, the search can stop long before it has sized the memory of them all.
    bounds = [(_timed_variants(split, [(None, False)])[0][0], split) for split in _splits(config)]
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
        f"--expert-model-parallel-size {layout.ep}": config.model.num_experts,
        f"--expert-tensor-parallel-size {layout.expert_tp}": config.model.num_experts,
        f"--micro-batch-size {training.micro_batch_size}": True,
        f"--global-batch-size {training.global_batch_size}": True,
        "--sequence-parallel": layout.sequence_parallel,
        "--balance-pipeline-stages": layout.balance_pipeline_stages,
        f"--num-virtual-stages-per-pipeline-rank {chunks}": chunks > 1,
        "--use-distributed-optimizer": layout.use_distributed_optimizer,
        "--overlap-grad-reduce": layout.overlap_grad_reduce,
        "--overlap-param-gather": layout.overlap_param_gather,
        f"--recompute-granularity {layout.recompute_granularity}": layout.recompute_granularity,
        "--moe-layer-recompute": layout.moe_layer_recompute,
    }
    return " ".join(flag for flag, wanted in flags.items() if wanted)


def _splits(config: Config) -> Iterator[Config]:
    """Each valid TP, CP, PP and EP, at its most frugal: one sample at a time, all recomputed."""
    model, world = config.model, config.layout.world_size
    training = replace(config.training, micro_batch_size=1)
    sizes, batch_sizes = divisors(world), all_batch_sizes(training)
    for tp, cp, pp in product(
        [n for n in tensor_parallel_sizes(model) if world % n == 0],
        [n for n in sizes if model.num_attention_heads % n == 0],
        [n for n in sizes if n <= model.num_layers],
    ):
        dp, left_over = divmod(world, tp * cp * pp)
        if left_over or dp > training.global_batch_size or model.num_attention_heads % (tp * cp):
            continue
        try:
            sized = replace(config, layout=ParallelConfig(tp), training=training)
            sized = sized.with_vocabulary(model.vocab_size)
        except ConfigError:
            continue
        for ep, etp in _expert_splits(model, world // pp):
            replicas = max(dp * cp, world // (pp * ep * (etp or tp)))
            replicated = replicas > 1 and not training.skip_train
            for sequence_parallel in (True, False) if tp > 1 else (False,):
                layout = ParallelConfig(
                    tp,
                    cp,
                    dp,
                    pp,
                    ep=ep,
                    etp=etp,
                    sequence_parallel=sequence_parallel,
                    use_tp_pp_dp_mapping=config.layout.use_tp_pp_dp_mapping,
                    balance_pipeline_stages=pp > 1,
                    use_distributed_optimizer=replicated,
                    overlap_grad_reduce=replicated,
                    overlap_param_gather=replicated,
                    recompute_granularity="full",
                )
                try:
                    check_layout(split := replace(sized, layout=layout), batch_sizes)
                except ConfigError:
                    continue
                yield split
                break


def _expert_splits(model: ModelConfig, ranks: int) -> list[tuple[int, int | None]]:
    """EP and ETP for each number of a stage's ranks that can share a layer's experts.

    ETP saves no more memory than EP and multiplies the traffic, so it takes only what EP cannot.
    """
    if not model.num_experts:
        return [(1, None)]
    splits = ((ep := math.gcd(n, model.num_experts), n // ep) for n in divisors(ranks))
    return [(ep, etp) for ep, etp in splits if model.moe_ffn_hidden_size % etp == 0]


def _best_variant(frugal: Config, limit: float) -> Candidate | None:
    if _peak_within(frugal, limit) is None:
        return None
    recomputes = SPARSE_RECOMPUTES if frugal.model.num_experts else DENSE_RECOMPUTES
    for seconds, layout, samples in _timed_variants(frugal, recomputes):
        training = replace(frugal.training, micro_batch_size=samples)
        config = replace(frugal, layout=layout, training=training)
        if (peak := _peak_within(config, limit)) is not None:
            return Candidate(config, seconds, peak)
    return None


def _peak_within(config: Config, limit: float) -> int | None:
    peak = 0
    for memory in memory_per_stage(config):
        if (peak := max(peak, memory.total)) > limit:
            return None
    return peak


def _timed_variants(
    frugal: Config, recomputes: Sequence[Recompute]
) -> list[tuple[float, ParallelConfig, int]]:
    """The ways to run one split, fastest first: seconds, layout and micro-batch size."""
    layout, loads = frugal.layout, stage_loads(frugal)
    most_chunks = frugal.model.num_layers // layout.pp if layout.pp > 1 else 1
    layouts = [
        replace(layout, virtual_stages=chunks, recompute_granularity=how, moe_layer_recompute=moe)
        for chunks, (how, moe) in product(VIRTUAL_STAGES, recomputes)
        if chunks <= most_chunks
    ]
    per_replica = largest_batch(frugal) / layout.dp
    timed = [
        (step_seconds(frugal, each, loads, n, math.ceil(per_replica / n)), each, n)
        for each, n in product(layouts, _micro_batch_sizes(frugal))
    ]
    return sorted(timed, key=itemgetter(0))


def _micro_batch_sizes(config: Config) -> list[int]:
    if config.training.skip_train:  # --eval-micro-batch-size would overrule another
        return [config.micro_batch_size]
    if config.layout.cp > 1:  # ranks that could each take a sample are better used as replicas
        return [1]
    per_replica = math.gcd(*all_batch_sizes(config.training)) // config.layout.dp or 1
    packed = config.recipe.packs_samples
    return [n for n in MICRO_BATCH_SIZES if (n <= per_replica if packed else not per_replica % n)]
