"""The peak tensor memory of each pipeline rank, and the plan of a run in words.

The estimate is for GPUs, unless the run asks for gloo. It leaves out what is not a tensor: the CUDA
context, NCCL's buffers, kernels' workspaces and the allocator's slack.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import groupby

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.activations import BYTES, Activations
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.schedules.pipeline import peak_in_flight, task_order
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.freeze import describe_frozen
from megatron_lite.spec.model import LayerSpec, ParamSpec, count_parameters, spec_of
from megatron_lite.spec.stages import layers_of_stages, layers_per_stage, rank_flops
from megatron_lite.state import TokenCounts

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


def memory_per_stage(config: Config) -> Iterator[MemoryEstimate]:
    """For each pipeline rank in turn. The config must have its vocabulary."""
    layout, spec, stages = config.layout, spec_of(config), layers_of_stages(config)
    activations = Activations(config, on_gpu=config.cluster.distributed_backend == "nccl")
    size = BYTES[config.kernels.dtype]
    main_size = max(4, size)
    moments = 2 if config.optimizer.optimizer == "adam" else 1
    state = (moments + (size < main_size)) * main_size  # with the master copy of 16-bit weights
    dp_cp_size = layout.dp * layout.cp if layout.use_distributed_optimizer else 1
    for rank in range(layout.pp):
        chunks = [spec.layers[own.start : own.stop] for own in stages[rank :: layout.pp]]
        ends = spec.end_parameters(first=rank == 0, last=rank == layout.pp - 1)
        counts = [_layer_elements(layer, layout.tp) for chunk in chunks for layer in chunk]
        held, trained = map(sum, zip(_elements(ends, layout.tp), *counts, strict=True))
        working = _peak_activations(config, activations, rank, chunks)
        if dp_cp_size > 1 and not activations.on_gpu:
            working = max(working, trained * main_size)  # gloo reduce-scatters a copy of them
        yield MemoryEstimate(
            weights=held * size,
            gradients=trained * main_size,
            optimizer=trained * state // dp_cp_size,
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
    sample = TokenCounts.of([config.training.seq_length])
    return largest_batch(config) * model_flops(spec_of(config), sample)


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
        "ranks": f"{layout.world_size} = TP {layout.tp} x CP {layout.cp} x DP {layout.dp} x PP "
        f"{layout.pp}",
        "batch": f"{largest_batch(config)} x {at_most}{training.seq_length} tokens; microbatches "
        f"of {config.micro_batch_size}, {at_most}{microbatches} a step on each replica",
        "FLOPs per step": f"{at_most}{flops_per_step(config):.4g}",
        "layers per stage": ", ".join(map(str, layers_per_stage(config))),
        "pipeline bubble": f"{pipeline_bubble(layout, microbatches):.1%} of each step",
    }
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


def _elements(parameters: Iterable[ParamSpec], tp: int) -> tuple[int, int]:
    """How many elements one TP rank holds, and how many of those train."""
    sizes = [(math.prod(parameter.local_shape(tp)), parameter.trains) for parameter in parameters]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


@lru_cache(maxsize=4096)  # the layout search asks again for each candidate
def _layer_elements(layer: LayerSpec, tp: int) -> tuple[int, int]:
    return _elements(layer.parameters, tp)


def _peak_activations(
    config: Config, activations: Activations, rank: int, chunks: Sequence[Sequence[LayerSpec]]
) -> int:
    layout, microbatches = config.layout, microbatches_per_step(config)
    transient = activations.transient(max(chunks, key=len), head=rank == layout.pp - 1)
    transient += MESSAGES_IN_FLIGHT * activations.hidden_bytes if layout.pp > 1 else 0
    if config.training.skip_train:
        return transient
    kept = [activations.saved(layers, embedding=rank == i == 0) for i, layers in enumerate(chunks)]
    if len(chunks) == 1:
        return min(microbatches, layout.pp - rank) * kept[0] + transient
    # The schedule repeats itself from the third group of microbatches on.
    group = layout.microbatch_group_size or layout.pp
    order = task_order(rank, layout.pp, len(chunks), min(microbatches, 3 * group), group)
    return int(peak_in_flight(order, kept)) + transient


def _heaviest_stage(config: Config) -> float:
    pp, sample = config.layout.pp, TokenCounts.of([config.training.seq_length])
    flops = [rank_flops(config, rank, sample) for rank in range(pp)]
    return max(flops) * pp / sum(flops)


def _memory_table(config: Config) -> Iterator[str]:
    device = "GPU" if config.cluster.distributed_backend == "nccl" else "CPU rank"
    yield f"peak tensor memory of each {device}, in {config.kernels.dtype}:"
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
    for flags, changed in layouts.items():
        yield flags, replace(config, layout=changed)
    one_by_one = replace(config.training, micro_batch_size=1)
    yield "--micro-batch-size 1", replace(config, training=one_by_one)
    if config.kernels.dtype == "float32":
        yield "--bf16", replace(config, kernels=replace(config.kernels, dtype="bfloat16"))
