"""The peak tensor memory of each pipeline rank, and the plan of a run in words.

The estimate is for GPUs, unless the run asks for gloo. It leaves out what is not a tensor: the CUDA
context, NCCL's buffers, kernels' workspaces and the allocator's slack. Experts are taken to receive
equal numbers of tokens.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.planner.activations import BYTES, Activations
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.schedules.pipeline import peak_in_flight, task_order
from megatron_lite.spec.flops import model_flops, sample_counts
from megatron_lite.spec.freeze import describe_frozen
from megatron_lite.spec.layout_checks import check_layout, divisors
from megatron_lite.spec.model import (
    LayerSpec,
    MoeSpec,
    count_active_parameters,
    count_parameters,
    spec_of,
)
from megatron_lite.spec.stages import (
    end_parameters_of_rank,
    layers_of_stages,
    layers_per_stage,
    mtp_rank,
    mtp_stage,
    rank_flops,
)
from megatron_lite.spec.tensors import ParamSpec

GIB = 2**30
GPT2_VOCABULARY = 50257
LLAMA2_VOCABULARY = 32000
# A pipeline rank holds a message that it has received, and two that are being sent.
MESSAGES_IN_FLIGHT = 3


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # with the temporaries of the moment at which they peak

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class Elements(NamedTuple):
    """How many elements of some parameters one rank holds, and how many of those train."""

    held: int
    trained: int


def memory_per_stage(config: Config) -> Iterator[MemoryEstimate]:
    """The fullest rank of each pipeline stage in turn. The config must have its vocabulary."""
    layout, spec, stages = config.layout, spec_of(config), layers_of_stages(config)
    activations = Activations(config, on_gpu=config.cluster.distributed_backend == "nccl")
    size = BYTES[config.kernels.dtype]
    main_size = max(4, size)
    moments = 2 if config.optimizer.optimizer == "adam" else 1
    state = (moments + (size < main_size)) * main_size  # with the master copy of 16-bit weights
    zero1 = layout.use_distributed_optimizer
    dense_shards, expert_shards = (layout.dp * layout.cp, layout.expert_dp) if zero1 else (1, 1)
    for rank in range(layout.pp):
        chunks = [spec.layers[own.start : own.stop] for own in stages[rank :: layout.pp]]
        layers = [layer for chunk in chunks for layer in chunk]
        if rank == mtp_rank(layout):  # a repeated layer counts once
            layers += {depth.name: depth.layer for depth in spec.mtp}.values()
        ends = dict.fromkeys(end_parameters_of_rank(config, rank), 1)
        counts = [_elements(ends, layout.tp), *(_dense_elements(n, layout.tp) for n in layers)]
        dense = Elements(*map(sum, zip(*counts, strict=True)))
        experts = _expert_elements(layers, layout)
        sharded = [(dense.trained, dense_shards), (experts.trained, expert_shards)]
        working = _peak_activations(config, activations, rank, chunks)
        if not activations.on_gpu:  # gloo reduce-scatters a copy of each kind's gradients in turn
            working = max([working, *(n * main_size for n, shards in sharded if shards > 1)])
        yield MemoryEstimate(
            weights=(dense.held + experts.held) * size,
            gradients=(dense.trained + experts.trained) * main_size,
            optimizer=sum(n * state // shards for n, shards in sharded if n),
            activations=working,
        )


def peak_memory(config: Config) -> int:
    return max(memory.total for memory in memory_per_stage(config))


def microbatches_per_step(config: Config) -> int:
    """At the largest batch size; in SFT, if no two conversations could be packed together."""
    return math.ceil(largest_batch(config) / (config.micro_batch_size * config.layout.dp))


def largest_batch(config: Config) -> int:
    if config.training.skip_train:
        return config.evaluation.global_batch_size
    return all_batch_sizes(config.training)[-1]


def flops_per_step(config: Config) -> int:
    spec = spec_of(config)
    sample = sample_counts(spec, config.training.seq_length)
    return largest_batch(config) * model_flops(spec, sample)


def pipeline_bubble(layout: ParallelConfig, microbatches: int) -> float:
    """The share of a step for which each rank is idle, were all stages equally fast."""
    # Each further chunk waits for the microbatches that the last group lacks. Behind a whole group
    # only backward passes wait, and they are two thirds of the work.
    lacking = -microbatches % layout.pp * (2 / 3 if microbatches > layout.pp else 1)
    idle = layout.pp - 1 + (layout.virtual_stages - 1) * lacking
    return idle / (idle + layout.virtual_stages * microbatches)


def guess_vocabulary(config: Config) -> int:
    """The best guess that needs no file."""
    tokenizer = config.tokenizer
    usual = GPT2_VOCABULARY if tokenizer.tokenizer_type == "GPT2BPETokenizer" else LLAMA2_VOCABULARY
    return config.model.vocab_size or tokenizer.vocab_size or tokenizer.padded_vocab_size or usual


def describe_plan(config: Config) -> str:
    model, layout, training = config.model, config.layout, config.training
    microbatches = microbatches_per_step(config)
    at_most = "at most " if config.recipe.packs_samples else ""
    padding = f"padded to {model.padded_vocab_size}"
    facts = {
        "parameters": f"{count_parameters(model):,} (vocabulary {model.vocab_size}, {padding})"
        + describe_frozen(config),
        "active": f"{count_active_parameters(model):,} for each token",
        "ranks": f"{layout.world_size} = TP {layout.tp} x CP {layout.cp} x DP {layout.dp} x PP "
        f"{layout.pp}",
        "expert ranks": f"{layout.world_size} = ETP {layout.expert_tp} x EP {layout.ep} x EDP "
        f"{layout.expert_dp} x PP {layout.pp}",
        "batch": f"{largest_batch(config)} x {at_most}{training.seq_length} tokens; microbatches "
        f"of {config.micro_batch_size}, {at_most}{microbatches} a step on each replica",
        "FLOPs per step": f"{at_most}{flops_per_step(config):.4g}",
        "layers per stage": ", ".join(map(str, layers_per_stage(config))),
        "pipeline bubble": f"{pipeline_bubble(layout, microbatches):.1%} of each step",
    }
    if depths := len(spec_of(config).mtp):
        facts["layers per stage"] += f"; and {depths} of MTP on stage {mtp_stage(layout)}"
    if not model.num_experts:
        del facts["active"], facts["expert ranks"]
    if (excess := _heaviest_stage(config)) >= 1.05:
        facts["pipeline bubble"] += f"; the busiest stage has {excess:.2f}x the mean work"
    lines = [f"{name + ':':<18}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", *_memory_table(config)])


def memory_advice(config: Config) -> str:
    """The changes of flags that would lower the peak, each with the peak that it gives."""
    now = peak_memory(config)
    peaks = sorted((peak_memory(changed), flags) for flags, changed in _savings(config))
    lines = [f"  {flags}: {format_bytes(peak)}" for peak, flags in peaks if peak < 0.99 * now]
    if lines:
        lines.insert(0, f"Each of these lowers the estimated peak from {format_bytes(now)}:")
    if config.cluster.distributed_backend == "nccl":
        lines.append(
            f"To list the layouts that fit, add --dry-run --world-size {config.layout.world_size} "
            "--gpu-memory-gb G to the same flags."
        )
    else:
        lines.append("The ranks of a host share its memory, so more of them there need more.")
    return "\n".join(lines)


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"


def _elements(tally: Mapping[ParamSpec, int], tp: int) -> Elements:
    sizes = [(n * math.prod(p.local_shape(tp)), p.trains) for p, n in tally.items()]
    return Elements(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


@lru_cache(maxsize=4096)  # the layout search asks again for each candidate
def _dense_elements(layer: LayerSpec, tp: int) -> Elements:
    return _elements({p: n for p, n in layer.tally.items() if not p.is_expert}, tp)


def _expert_elements(layers: Sequence[LayerSpec], layout: ParallelConfig) -> Elements:
    """The experts' elements on the EP rank that trains the most, since --freeze may be uneven."""
    moes = (layer.mlp for layer in layers if isinstance(layer.mlp, MoeSpec))
    by_layer = [_expert_elements_by_rank(moe, layout.ep, layout.expert_tp) for moe in moes]
    by_rank = zip(*(trained for _, trained in by_layer), strict=True)
    return Elements(sum(held for held, _ in by_layer), max(map(sum, by_rank), default=0))


@lru_cache(maxsize=4096)
def _expert_elements_by_rank(moe: MoeSpec, ep: int, etp: int) -> tuple[int, list[int]]:
    """The number of elements that every EP rank holds, and the number that train on each."""
    held, trained, local = 0, [0] * moe.num_experts, moe.num_experts // ep
    for expert, numbers in moe.expert_kinds.items():
        held, each = _elements(dict.fromkeys(expert.parameters, 1), etp)
        for number in numbers:
            trained[number] = each
    return local * held, [sum(trained[rank * local : (rank + 1) * local]) for rank in range(ep)]


def _peak_activations(
    config: Config, activations: Activations, rank: int, chunks: Sequence[Sequence[LayerSpec]]
) -> int:
    layout, microbatches = config.layout, microbatches_per_step(config)
    depths, mtp_at = spec_of(config).mtp, mtp_stage(layout)
    stages = range(rank, layout.pp * len(chunks), layout.pp)
    mtp = [depths if stage == mtp_at else () for stage in stages]
    is_last = rank == layout.pp - 1
    transient = max(activations.transient(c, is_last, m) for c, m in zip(chunks, mtp, strict=True))
    if layout.pp > 1:  # MTP on a stage of its own sends on the states of every depth
        width = 1 + len(depths) * (mtp_at <= stages[-1] and mtp_at < layout.pp * len(chunks) - 1)
        # The loss has counted those states already, and here they are the message received.
        is_counted = is_last and width > 1 and mtp_at < stages[-1]
        transient += (MESSAGES_IN_FLIGHT - is_counted) * width * activations.hidden_bytes
    if config.training.skip_train:
        return transient
    kept = [activations.saved(layers, rank == i == 0, mtp[i]) for i, layers in enumerate(chunks)]
    if len(chunks) == 1:
        return min(microbatches, layout.pp - rank) * kept[0] + transient
    # The schedule repeats itself from the third group of microbatches on.
    group = layout.microbatch_group_size or layout.pp
    order = task_order(rank, layout.pp, len(chunks), min(microbatches, 3 * group), group)
    return int(peak_in_flight(order, kept)) + transient


def _heaviest_stage(config: Config) -> float:
    pp, sample = config.layout.pp, sample_counts(spec_of(config), config.training.seq_length)
    flops = [rank_flops(config, rank, sample) for rank in range(pp)]
    return max(flops) * pp / sum(flops)


def _memory_table(config: Config) -> Iterator[str]:
    device = "GPU" if config.cluster.distributed_backend == "nccl" else "CPU rank"
    routing = ", if tokens are routed evenly" if config.model.num_experts else ""
    yield f"peak tensor memory of each {device}, in {config.kernels.dtype}{routing}:"
    titles = ("weights", "gradients", "optimizer", "activations", "total")
    yield f"  {'stage':<8}" + "".join(f"{title:>13}" for title in titles)
    stage = 0
    for memory, alike in groupby(memory_per_stage(config)):
        count = len(list(alike))
        stages = f"{stage}-{stage + count - 1}" if count > 1 else str(stage)
        cells = (format_bytes(part) for part in (*astuple(memory), memory.total))
        yield f"  {stages:<8}" + "".join(f"{cell:>13}" for cell in cells)
        stage += count


def _savings(config: Config) -> Iterator[tuple[str, Config]]:
    layout = config.layout
    full = replace(
        layout, recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    )
    layouts = {
        "--use-distributed-optimizer": replace(layout, use_distributed_optimizer=True),
        "--recompute-granularity selective": replace(layout, recompute_granularity="selective"),
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1": full,
    }
    if config.training.seq_length % (layout.tp * layout.cp) == 0:
        layouts["--sequence-parallel"] = replace(layout, sequence_parallel=True)
    if config.model.num_experts:
        layouts.update(_expert_savings(config))
    for flags, changed in layouts.items():
        yield flags, replace(config, layout=changed)
    one_by_one = replace(config.training, micro_batch_size=1)
    yield "--micro-batch-size 1", replace(config, training=one_by_one)
    if config.kernels.dtype == "float32":
        yield "--bf16", replace(config, kernels=replace(config.kernels, dtype="bfloat16"))


def _expert_savings(config: Config) -> Iterator[tuple[str, ParallelConfig]]:
    """Recomputation, every larger EP, and trading ETP for EP, which sends each token only once."""
    layout, ep_flag = config.layout, "--expert-model-parallel-size"
    yield "--moe-layer-recompute", replace(layout, moe_layer_recompute=True)
    larger = [ep for ep in divisors(config.model.num_experts) if ep > layout.ep]
    layouts = {f"{ep_flag} {ep}": replace(layout, ep=ep) for ep in larger}
    if (ep := layout.ep * layout.expert_tp) > layout.ep:
        layouts[f"{ep_flag} {ep} --expert-tensor-parallel-size 1"] = replace(layout, ep=ep, etp=1)
    for flags, changed in layouts.items():
        try:
            check_layout(replace(config, layout=changed), batch_sizes=())
        except ConfigError:
            continue
        yield flags, changed
