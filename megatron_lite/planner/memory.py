"""The peak tensor memory of each pipeline rank, and the plan of a run in words.

The estimate is for GPUs, unless the run asks for gloo. It leaves out what is not a tensor: the CUDA
context, NCCL's buffers, kernels' workspaces and the allocator's slack.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import groupby

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.activations import BYTES, Activations
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.schedules.pipeline import peak_in_flight, task_order
from megatron_lite.spec.flops import layer_flops, model_flops, output_flops
from megatron_lite.spec.model import count_parameters, layer_shapes
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.state import TokenCounts

GIB = 2**30
GPT2_VOCABULARY = 50257
LLAMA2_VOCABULARY = 32000
# A pipeline rank holds a message that it has received, and two that are being sent.
MESSAGES_UNDER_WAY = 3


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
    layout, counts = config.layout, layers_per_stage(config)
    activations = Activations(config, on_gpu=config.cluster.distributed_backend == "nccl")
    size = BYTES[config.kernels.dtype]
    wide = max(4, size)
    moments = 0 if config.training.skip_train else 2 if config.optimizer.optimizer == "adam" else 1
    state = (moments + (size < wide)) * wide  # with the master copy, if weights are narrower
    dp_cp_size = layout.dp * layout.cp if layout.use_distributed_optimizer else 1
    per_layer, microbatches = _layer_parameters(config), microbatches_per_step(config)
    for rank in range(layout.pp):
        chunks = counts[rank :: layout.pp]
        parameters = sum(chunks) * per_layer + _end_parameters(config, rank)
        working = _peak_activations(config, activations, rank, chunks, microbatches)
        if (
            dp_cp_size > 1 and not activations.on_gpu
        ):  # gloo reduce-scatters a copy of the gradients
            working = max(working, parameters * wide)
        yield MemoryEstimate(
            weights=parameters * size,
            gradients=parameters * wide,
            optimizer=parameters * state // dp_cp_size,
            activations=working,
        )


def peak_memory(config: Config) -> int:
    return max(memory.total for memory in memory_per_stage(config))


def microbatches_per_step(config: Config) -> int:
    """At the largest batch size; in SFT, if no two conversations could be packed together."""
    training = config.training
    return math.ceil(largest_batch(config) / (training.micro_batch_size * config.layout.dp))


def largest_batch(config: Config) -> int:
    return all_batch_sizes(config.training)[-1]


def flops_per_step(config: Config) -> int:
    return largest_batch(config) * model_flops(
        config.model, TokenCounts.of([config.training.seq_length])
    )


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
    config = _with_any_vocabulary(config)
    model, layout, training = config.model, config.layout, config.training
    microbatches = microbatches_per_step(config)
    at_most = "at most " if config.recipe.packs_samples else ""
    padding = f"padded to {model.padded_vocab_size}"
    facts = {
        "parameters": f"{count_parameters(model):,} (vocabulary {model.vocab_size}, {padding})",
        "ranks": f"{layout.world_size} = TP {layout.tp} x CP {layout.cp} x DP {layout.dp} x PP "
        f"{layout.pp}",
        "batch": f"{largest_batch(config)} x {at_most}{training.seq_length} tokens; microbatches "
        f"of {training.micro_batch_size}, {at_most}{microbatches} a step on each replica",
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
    config = _with_any_vocabulary(config)
    now = peak_memory(config)
    peaks = sorted((peak_memory(changed), flags) for flags, changed in _savings(config))
    lines = [f"  {flags}: {format_bytes(peak)}" for peak, flags in peaks if peak < 0.99 * now]
    if lines:
        lines.insert(0, f"Each of these lowers the estimated peak from {format_bytes(now)}:")
    lines.append(
        f"To list the layouts that fit, add --dry-run --world-size {config.layout.world_size} "
        "--gpu-memory-gb G to the same flags."
    )
    return "\n".join(lines)


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"


def _layer_parameters(config: Config) -> int:
    model, tp = config.model, config.layout.tp
    total = 0
    for name, shape in layer_shapes(model).items():
        if "norm" in name or name in ("attention.proj.bias", "mlp.down.bias"):
            shards = 1
        elif name.startswith(("attention.k.", "attention.v.")):
            shards = min(tp, model.num_query_groups)
        else:
            shards = tp
        total += math.prod(shape) // shards
    return total


def _end_parameters(config: Config, rank: int) -> int:
    model, layout = config.model, config.layout
    first, last = rank == 0, rank == layout.pp - 1
    tables = (first or last) if model.tied_embeddings else first + last
    rows = tables * model.padded_vocab_size // layout.tp
    if first and model.position_embedding_type == "learned_absolute":
        rows += model.max_position_embeddings
    if last:
        rows += 2 if model.normalization == "LayerNorm" else 1
    return rows * model.hidden_size


def _peak_activations(
    config: Config, activations: Activations, rank: int, chunks: Sequence[int], microbatches: int
) -> int:
    layout = config.layout
    passing = activations.passing(max(chunks), head=rank == layout.pp - 1)
    passing += MESSAGES_UNDER_WAY * activations.message if layout.pp > 1 else 0
    if config.training.skip_train:
        return passing
    kept = [activations.kept(n, embedding=rank == chunk == 0) for chunk, n in enumerate(chunks)]
    if len(chunks) == 1:
        return min(microbatches, layout.pp - rank) * kept[0] + passing
    # The schedule repeats itself from the third group of microbatches on.
    group = layout.microbatch_group_size or layout.pp
    order = task_order(rank, layout.pp, len(chunks), min(microbatches, 3 * group), group)
    return int(peak_in_flight(order, kept)) + passing


def _heaviest_stage(config: Config) -> float:
    pp, counts = config.layout.pp, layers_per_stage(config)
    work = TokenCounts.of([config.training.seq_length])
    flops = [sum(counts[rank::pp]) * layer_flops(config.model, work) for rank in range(pp)]
    flops[-1] += output_flops(config.model, work)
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


def _with_any_vocabulary(config: Config) -> Config:
    """A run can fail before its tokenizer has been opened."""
    if config.model.padded_vocab_size:
        return config
    return config.with_vocabulary(guess_vocabulary(config))
