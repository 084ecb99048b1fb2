"""The pipeline bubble of each schedule. Tests hold these formulas to a simulation of the plans."""

from collections.abc import Sequence

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.steps import microbatches_per_step
from megatron_lite.spec.flops import sample_counts
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import rank_flops
from megatron_lite.spec.wgrads import deferred_flops_of_stages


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
    layout, sample = config.layout, sample_counts(spec_of(config), config.training.seq_length)
    busiest = max(rank_flops(config, rank, sample) for rank in range(layout.pp))
    shares = [flops / (layout.tp * layout.cp) / busiest for flops in deferred_flops(config)]
    return pipeline_bubble(layout, microbatches_per_step(config), shares)


def deferred_flops(config: Config) -> list[float]:
    """Each pipeline rank's for one sample, before TP and CP split them. Empty if it has none."""
    flops, pp = deferred_flops_of_stages(config), config.layout.pp
    by_rank = [config.training.seq_length * sum(flops[rank::pp]) for rank in range(pp)]
    return by_rank if any(by_rank) else []
