"""Which ranks form each process group, in Megatron's order."""

from typing import Literal

from megatron_lite.config import ParallelConfig

Axis = Literal["tp", "cp", "dp", "pp"]


def rank_groups(layout: ParallelConfig, *axes: Axis) -> list[tuple[int, ...]]:
    """The groups of ranks that differ only along `axes`, each ascending, by lowest member."""
    members, firsts, stride = [0], [0], 1
    outer = ("pp", "dp") if layout.use_tp_pp_dp_mapping else ("dp", "pp")
    for axis in ("tp", "cp", *outer):  # from the fastest to the slowest
        steps = range(0, stride * getattr(layout, axis), stride)
        if axis in axes:
            members = [step + rank for step in steps for rank in members]
        else:
            firsts = [step + rank for step in steps for rank in firsts]
        stride = steps.stop
    return [tuple(first + rank for rank in members) for first in firsts]
