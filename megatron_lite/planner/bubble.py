"""The pipeline bubble of each schedule. Tests hold these formulas to a simulation of the plans."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.steps import microbatches_per_step
from megatron_lite.spec.flops import sample_counts
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import rank_flops
from megatron_lite.spec.wgrads import deferred_flops_per_token, deferring_layers


def pipeline_bubble(
    layout: ParallelConfig, microbatches: int, deferred: Sequence[float] = ()
) -> float:
    """The share of a step for which each rank is idle, were all stages equally fast.

    `deferred` is, for each pipeline rank, the share of its time that is deferred weight gradients.
    """
    # Each further chunk waits for the microbatches that the last group lacks. Behind a whole group
    # only backward passes wait, and they are two thirds of the work.
    lacking = -microbatches % layout.pp * (2 / 3 if microbatches > layout.pp else 1)
    idle = layout.pp - 1 + (layout.virtual_stages - 1) * lacking
    if deferred:
        # The last backward pass leaves the last rank early by all the products that this still
        # owes, and goes through each middle rank without waiting for that one's.
        owed = min(microbatches * layout.virtual_stages, layout.pp)
        idle -= owed * deferred[-1] + sum(deferred[1:-1])
    return idle / (idle + layout.virtual_stages * microbatches)


def bubble_of(config: Config) -> float:
    return pipeline_bubble(config.layout, microbatches_per_step(config), deferred_shares(config))


def deferred_shares(config: Config) -> list[float]:
    """Each pipeline rank's deferred FLOPs over the busiest rank's FLOPs. Empty under 1F1B."""
    layout, length = config.layout, config.training.seq_length
    if not any(stages := deferring_layers(config)):
        return []
    sample = sample_counts(spec_of(config), length)
    busiest = max(rank_flops(config, rank, sample) for rank in range(layout.pp))
    flops = [sum(deferred_flops_per_token(layer, layout) for layer in each) for each in stages]
    share = length / (layout.tp * layout.cp) / busiest
    return [sum(flops[rank :: layout.pp]) * share for rank in range(layout.pp)]


def with_zero_bubble(config: Config) -> Config:
    return replace(config, layout=replace(config.layout, pipeline_schedule="zero-bubble"))
