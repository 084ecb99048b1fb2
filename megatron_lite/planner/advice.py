"""The `plan` record of --dry-run, and its advice on whether a job fits a GPU's memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from megatron_lite.config import Config
from megatron_lite.planner import memory
from megatron_lite.planner.bubble import bubble_of, deferred_flops
from megatron_lite.planner.forecast import Forecast
from megatron_lite.planner.layout_search import (
    USABLE_SHARE,
    best_layouts,
    layout_flags,
    narrower_layouts,
)
from megatron_lite.planner.memory import GIB, format_bytes
from megatron_lite.planner.savings import BF16_GRADS, ROUNDING, describe_savings
from megatron_lite.planner.step_time import DEFERRAL_COST, stage_loads, step_seconds
from megatron_lite.planner.steps import flops_per_step, microbatches_per_step
from megatron_lite.planner.summary import describe_sharding
from megatron_lite.spec.model import count_active_parameters, count_parameters
from megatron_lite.spec.stages import layers_per_stage

LISTED_LAYOUTS = 5
# Shell patterns of the flags that the search decides, and that not every line has.
_LAYOUT_FLAGS = """
    --sequence-parallel --*-virtual-* --decoder-*-pipeline-num-layers --account-for-*
    --pipeline-model-parallel-layout --pipeline-schedule --*recompute* --activations-checkpoint-*
    --use-*-fsdp* --torch-fsdp2-* --*-sharding-strategy --enable-full-sharding-in-hsdp
    --*-optimizer-instances --megatron-fsdp-*-dtype
"""
_ALIASES = {"--recompute-activations": "--recompute-granularity selective"}


def plan_record(config: Config, times: Forecast | None = None) -> dict[str, object]:
    return {
        "event": "plan",
        "parameters": count_parameters(config.model),
        "active_parameters": count_active_parameters(config.model),
        "flops_per_step": flops_per_step(config),
        "layers_per_stage": layers_per_stage(config),
        "memory_bytes_per_stage": [stage.total for stage in memory.memory_per_stage(config)],
        "pipeline_bubble": bubble_of(config),
        "vocab_size": config.model.vocab_size,
        "step_seconds": times and times.step_seconds,
        "gpu_hours": times and times.gpu_hours,
    }


def describe_fit(config: Config, gib: float) -> str:
    peak = memory.peak_memory(config)
    needs = f"its fullest stage needs {format_bytes(peak)}"
    if peak <= USABLE_SHARE * gib * GIB:
        return f"This layout fits in {gib:g} GiB: {needs}."
    verdict = f"This layout does not fit in {gib:g} GiB: {needs}."
    if peak <= gib * GIB:
        verdict = (
            f"This layout only just fits in {gib:g} GiB: {needs}, which may leave too little for "
            "CUDA and NCCL."
        )
    return "\n".join([verdict, *describe_savings(config)])


def describe_faster_schedule(config: Config, gib: float | None) -> str:
    """Recommend the zero-bubble schedule where it is likely to be faster, and still fits."""
    other = replace(config, layout=replace(config.layout, pipeline_schedule="zero-bubble"))
    if other == config or not (deferred := deferred_flops(other)):
        return ""
    if config.layout.tp == 1:
        gain = (1 - bubble_of(other)) / (1 - bubble_of(config)) / (1 + DEFERRAL_COST)
    else:  # the smaller bubble must make up for the overlap that TP loses
        batch = (stage_loads(config), config.micro_batch_size, microbatches_per_step(config))
        before = step_seconds(config, config.layout, *batch)
        gain = before / step_seconds(other, other.layout, *batch, deferred)
    peak, peak_before = memory.peak_memory(other), memory.peak_memory(config)
    if gain <= 1 or (gib and peak > max(peak_before, USABLE_SHARE * gib * GIB)):
        return ""
    return (
        f"Add --pipeline-schedule zero-bubble: the bubble falls to {bubble_of(other):.1%}, and the "
        f"fullest stage {'still ' * (peak == peak_before)}needs {format_bytes(peak)}."
    )


def describe_best_layouts(config: Config, gib: float, given: Sequence[str]) -> Iterator[str]:
    """`given` are the names of the command's own flags."""
    world, spare = config.layout.world_size, f"with {1 - USABLE_SHARE:.0%} to spare"
    exact = best_layouts(config, gib * GIB, LISTED_LAYOUTS)
    narrower = list(narrower_layouts(config, gib * GIB, exact[0].seconds if exact else math.inf))
    candidates = exact[: LISTED_LAYOUTS - len(narrower)] + narrower
    if not candidates:
        fp32 = ", --bf16" if config.kernels.dtype == "float32" else ""
        yield (
            f"No layout of this batch fits {spare} at --world-size {world}; try more ranks{fp32} "
            "or a shorter --seq-length."
        )
        return
    lines = [f"{layout_flags(each.config)} {each.rounding_flags}".rstrip() for each in candidates]
    if "--megatron-fsdp-main-grads-dtype" in given and config.optimizer.main_grads_dtype == "bf16":
        lines = [f"{line} {BF16_GRADS}" for line in lines]  # which holds under any sharding
    yield f"The best layouts that fit {spare}, likely fastest first."
    leftovers = [_flags_to_remove(given, line) for line in lines]
    always = [name for name in leftovers[0] if all(name in each for each in leftovers)]
    yield "Add one line to your flags" + (f", and remove {', '.join(always)}:" if always else ":")
    for candidate, line, to_remove in zip(candidates, lines, leftovers, strict=True):
        layout, bubble = candidate.config.layout, bubble_of(candidate.config)
        facts = [f"DP {layout.dp}", *[f"EDP {layout.expert_dp}"] * bool(config.model.num_experts)]
        facts += [describe_sharding(layout) * layout.shards_grads]
        facts += [format_bytes(candidate.peak_bytes), f"bubble {bubble:.1%}"]
        caveat = ""
        if candidate.rounding_flags:
            caveat = f"; faster still, but {ROUNDING}" if exact else f"; {ROUNDING}"
        yield f"\n  # {', '.join(filter(None, facts))}{caveat}"
        if own := [name for name in to_remove if name not in always]:
            yield f"  # for this line, remove {', '.join(own)}"
        yield f"  {line}"


def _flags_to_remove(given: Sequence[str], line: str) -> list[str]:
    """The command's layout flags that the line neither repeats, in any spelling, nor overrides."""
    patterns = _LAYOUT_FLAGS.split()
    chosen = (name for name in given if any(fnmatchcase(name, each) for each in patterns))
    return [name for name in chosen if f" {_ALIASES.get(name, name)} " not in f" {line} "]
