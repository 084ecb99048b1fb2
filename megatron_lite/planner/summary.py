"""The plan of a run in words, for --dry-run and for a job that ran out of memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.bubble import bubble_of, pipeline_bubble
from megatron_lite.planner.forecast import Forecast, length_facts, time_facts
from megatron_lite.planner.memory import format_bytes, memory_per_stage
from megatron_lite.planner.steps import flops_per_step, largest_batch, microbatches_per_step
from megatron_lite.spec.flops import sample_counts
from megatron_lite.spec.freeze import describe_frozen
from megatron_lite.spec.model import count_active_parameters, count_parameters, spec_of
from megatron_lite.spec.stages import layers_per_stage, mtp_stage, rank_flops

GPT2_VOCABULARY = 50257
LLAMA2_VOCABULARY = 32000


def guess_vocabulary(config: Config) -> int:
    """The best guess that needs no file."""
    tokenizer = config.tokenizer
    usual = GPT2_VOCABULARY if tokenizer.tokenizer_type == "GPT2BPETokenizer" else LLAMA2_VOCABULARY
    return config.model.vocab_size or tokenizer.vocab_size or tokenizer.padded_vocab_size or usual


def describe_plan(config: Config, times: Forecast | None = None) -> str:
    model, layout = config.model, config.layout
    pairs = " pairs" * (config.recipe.sequences_per_sample > 1)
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
        "batch": f"{largest_batch(config)}{pairs} x {at_most}{config.sample_length} tokens; "
        f"microbatches of {config.micro_batch_size}, {at_most}{microbatches} a step on each "
        "replica",
        "FLOPs per step": f"{at_most}{flops_per_step(config):.4g}",
        "layers per stage": ", ".join(map(str, layers_per_stage(config))),
        "pipeline bubble": f"{bubble_of(config):.1%} of each step",
    }
    if layout.pipeline_schedule == "zero-bubble":
        facts["pipeline bubble"] += f" ({pipeline_bubble(layout, microbatches):.1%} under 1F1B)"
    if pairs:
        forward = flops_per_step(
            replace(config, training=replace(config.training, skip_train=True))
        )
        facts["reference pass"] = f"at most {forward:.4g} FLOPs for each batch of pairs, once"
    if sharding := describe_sharding(layout):
        facts["ranks"] += f"; {sharding}"
    if depths := len(spec_of(config).mtp):
        facts["layers per stage"] += f"; and {depths} of MTP on stage {mtp_stage(layout)}"
    if not model.num_experts:
        del facts["active"], facts["expert ranks"]
    if (excess := _heaviest_stage(config)) >= 1.05:
        facts["pipeline bubble"] += f"; the busiest stage has {excess:.2f}x the mean work"
    facts |= length_facts(config) | (time_facts(config, times) if times else {})
    lines = [f"{name + ':':<18}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", *_memory_table(config)])


def describe_sharding(layout: ParallelConfig) -> str:
    """As in "ZeRO-3 over 8 ranks". Empty if nothing is sharded."""
    stage = layout.use_distributed_optimizer + layout.shards_grads + layout.shards_params
    ranks = layout.dp * layout.cp // layout.optimizer_instances
    return f"ZeRO-{stage} over {ranks} ranks" if stage and ranks > 1 else ""


def _heaviest_stage(config: Config) -> float:
    pp, sample = config.layout.pp, sample_counts(spec_of(config), config.training.seq_length)
    flops = [rank_flops(config, rank, sample) for rank in range(pp)]
    return max(flops) * pp / sum(flops)


def _memory_table(config: Config) -> Iterator[str]:
    device = "GPU" if config.cluster.distributed_backend == "nccl" else "CPU rank"
    routing = ", if tokens are routed evenly" if config.model.num_experts else ""
    yield f"peak tensor memory of each {device}, in {config.kernels.dtype}{routing}:"
    estimates = list(memory_per_stage(config))
    titles = ["weights", "gradients", "optimizer", "activations", "gathered", "total"]
    if not any(memory.gathered for memory in estimates):
        titles.remove("gathered")
    yield f"  {'stage':<8}" + "".join(f"{title:>13}" for title in titles)
    stage = 0
    for memory, alike in groupby(estimates):
        count = len(list(alike))
        stages = f"{stage}-{stage + count - 1}" if count > 1 else str(stage)
        cells = (format_bytes(getattr(memory, title)) for title in titles)
        yield f"  {stages:<8}" + "".join(f"{cell:>13}" for cell in cells)
        stage += count
