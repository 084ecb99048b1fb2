"""The layouts in which a job fits a given memory, the likeliest to be fast first."""

import math
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product
from operator import attrgetter, itemgetter
from typing import Any, Literal

from megatron_lite.config import Config, ModelConfig, OptimizerConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.bubble import deferred_flops
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.planner.savings import ZERO_2, ZERO_3, narrower_state, zero_stages
from megatron_lite.planner.step_time import GPUS_PER_NODE, stage_loads, step_seconds
from megatron_lite.planner.steps import largest_batch
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.layout_checks import check_layout, divisors, tensor_parallel_sizes

USABLE_SHARE = 0.9  # of a GPU; the rest is for the CUDA context, NCCL and the allocator's slack

MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
VIRTUAL_STAGES = (1, 2, 4)
HSDP_SPANS = (GPUS_PER_NODE, 8 * GPUS_PER_NODE)  # ranks within which ZeRO-2 and 3 may be kept
WORTH_ROUNDING = 1.02  # the least gain in speed for which bf16 gradients or moments are offered

# --recompute-granularity, and --moe-layer-recompute
Recompute = tuple[Literal["full", "selective"] | None, bool]
DENSE_RECOMPUTES: tuple[Recompute, ...] = ((None, False), ("selective", False), ("full", False))
SPARSE_RECOMPUTES: tuple[Recompute, ...] = (*DENSE_RECOMPUTES, (None, True), ("selective", True))


@dataclass(frozen=True)
class Candidate:
    config: Config
    seconds: float  # by the model in `step_time`
    peak_bytes: int
    rounding_flags: str = ""  # those that store more in bf16 than the job asked for


def best_layouts(config: Config, gpu_bytes: float, count: int = 5) -> list[Candidate]:
    """The best way to run each split of the same ranks and batch, for the best few splits."""
    return _search(config, config.optimizer, gpu_bytes, count)


def narrower_layouts(config: Config, gpu_bytes: float, to_beat: float) -> Iterator[Candidate]:
    """The best layout with bf16 gradients, then with bf16 moments too, if the room gains time."""
    narrowed = config
    flags: list[str] = []
    while step := next(narrower_state(narrowed), None):
        narrowed, flags = replace(narrowed, optimizer=step[1]), [*flags, step[0]]
        for best in _search(config, narrowed.optimizer, gpu_bytes, 1, to_beat / WORTH_ROUNDING):
            to_beat = best.seconds
            yield replace(best, rounding_flags=" ".join(flags))


def layout_flags(config: Config) -> str:
    """The flags that turn a command without layout flags into this candidate."""
    layout, training, chunks = config.layout, config.training, config.layout.virtual_stages
    instances = layout.num_distributed_optimizer_instances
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
        "--pipeline-schedule zero-bubble": layout.pipeline_schedule == "zero-bubble",
        "--use-distributed-optimizer": layout.use_distributed_optimizer,
        ZERO_3 if layout.shards_params else ZERO_2: layout.shards_grads,
        f"--num-distributed-optimizer-instances {instances}": instances > 1,
        "--overlap-grad-reduce": layout.overlap_grad_reduce,
        "--overlap-param-gather": layout.overlap_param_gather,
        f"--recompute-granularity {layout.recompute_granularity}": layout.recompute_granularity,
        "--moe-layer-recompute": layout.moe_layer_recompute,
    }
    return " ".join(flag for flag, wanted in flags.items() if wanted)


def _search(
    config: Config,
    optimizer: OptimizerConfig,
    gpu_bytes: float,
    count: int,
    to_beat: float = math.inf,
) -> list[Candidate]:
    # Trying the splits by their bounds, it can stop long before it has sized the memory of all.
    found: list[Candidate] = []
    for bound, split in _bounded_splits(config):
        if bound >= to_beat:
            break
        if candidate := _best_variant(split, optimizer, USABLE_SHARE * gpu_bytes, to_beat):
            insort(found, candidate, key=attrgetter("seconds"))
            to_beat = found[count - 1].seconds if len(found) >= count else to_beat
    return found[:count]


@lru_cache(maxsize=1)
def _bounded_splits(config: Config) -> list[tuple[float, Config]]:
    """The splits by their least time: under ZeRO-1, and with no recomputation."""
    bounds = [(_least_seconds(split, split.layout), split) for split in _splits(config)]
    return sorted(bounds, key=itemgetter(0))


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
                    fp8_param_gather=config.layout.fp8_param_gather,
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


def _best_variant(
    frugal: Config, optimizer: OptimizerConfig, limit: float, to_beat: float
) -> Candidate | None:
    def variant(layout: ParallelConfig, samples: int) -> Config:
        training = replace(frugal.training, micro_batch_size=samples)
        return replace(frugal, layout=layout, training=training, optimizer=optimizer)

    @cache
    def peak_of(layout: ParallelConfig, samples: int) -> int | None:
        if samples > 1 and peak_of(layout, samples // 2) is None:
            return None
        return _peak_within(variant(layout, samples), limit)

    recomputes = SPARSE_RECOMPUTES if frugal.model.num_experts else DENSE_RECOMPUTES
    best = None
    for sharding in _shardings(frugal):
        if _least_seconds(frugal, sharding) >= to_beat or not peak_of(sharding, 1):
            continue
        for seconds, layout, samples in _timed_variants(frugal, sharding, recomputes):
            if seconds >= to_beat:
                break
            if peak := peak_of(layout, samples):
                best, to_beat = Candidate(variant(layout, samples), seconds, peak), seconds
    return best


@lru_cache(maxsize=4096)  # the searches with narrower state ask again
def _least_seconds(frugal: Config, sharding: ParallelConfig) -> float:
    return _timed_variants(frugal, sharding, [(None, False)])[0][0]


def _shardings(config: Config) -> Iterator[ParallelConfig]:
    """ZeRO-1; then ZeRO-2 and 3, over all replicas or in instances that each span a few nodes."""
    layout, replicas = config.layout, config.layout.dp * config.layout.cp
    yield layout
    if max(replicas, layout.expert_dp if config.model.num_experts else 1) == 1:
        return
    ranks = {math.gcd(replicas, span // layout.tp or 1) for span in HSDP_SPANS}
    instances = sorted({1, *(replicas // n for n in ranks if n > 1)})
    for sharded, count in product(zero_stages(config).values(), instances):
        yield replace(sharded, num_distributed_optimizer_instances=count)


def _peak_within(config: Config, limit: float) -> int | None:
    peak = 0
    for memory in memory_per_stage(config):
        if (peak := max(peak, memory.total)) > limit:
            return None
    return peak


def _timed_variants(
    frugal: Config, sharding: ParallelConfig, recomputes: Sequence[Recompute]
) -> list[tuple[float, ParallelConfig, int]]:
    """The ways to run one split, fastest first: seconds, layout and micro-batch size."""
    layout, loads = frugal.layout, stage_loads(frugal)
    most_chunks = frugal.model.num_layers // layout.pp if layout.pp > 1 else 1
    layouts = [
        (replace(sharding, virtual_stages=chunks, **settings), deferred)
        for chunks, (settings, deferred) in product(VIRTUAL_STAGES, _schedules(frugal, recomputes))
        if chunks <= most_chunks
    ]
    per_replica = largest_batch(frugal) / layout.dp
    timed = [
        (step_seconds(frugal, each, loads, n, math.ceil(per_replica / n), deferred), each, n)
        for (each, deferred), n in product(layouts, _micro_batch_sizes(frugal))
    ]
    return sorted(timed, key=itemgetter(0))


def _schedules(
    frugal: Config, recomputes: Sequence[Recompute]
) -> Iterator[tuple[dict[str, Any], list[float]]]:
    """Each recomputation's settings under each schedule that differs, with the deferred FLOPs."""
    for how, moe in recomputes:
        settings: dict[str, Any] = {"recompute_granularity": how, "moe_layer_recompute": moe}
        yield settings, []
        settings = {**settings, "pipeline_schedule": "zero-bubble"}
        if deferred := deferred_flops(replace(frugal, layout=replace(frugal.layout, **settings))):
            yield settings, deferred


def _micro_batch_sizes(config: Config) -> list[int]:
    if config.training.skip_train:  # --eval-micro-batch-size would overrule another
        return [config.micro_batch_size]
    if config.layout.cp > 1:  # ranks that could each take a sample are better used as replicas
        return [1]
    per_replica = math.gcd(*all_batch_sizes(config.training)) // config.layout.dp or 1
    packed = config.recipe.packs_samples
    return [n for n in MICRO_BATCH_SIZES if (n <= per_replica if packed else not per_replica % n)]
