"""Which ranks form each process group, in Megatron's order."""

from collections.abc import Mapping, Sequence
from typing import Literal

from megatron_lite.config import ParallelConfig

Axis = Literal["tp", "cp", "dp", "pp"]
ExpertAxis = Literal["etp", "ep", "edp", "pp"]


def rank_groups(layout: ParallelConfig, *axes: Axis) -> list[tuple[int, ...]]:
    """The groups of ranks that differ only along `axes`, each ascending, by lowest member."""
    return _groups(layout, {"tp": layout.tp, "cp": layout.cp}, {"dp": layout.dp}, axes)


def expert_rank_groups(layout: ParallelConfig, *axes: ExpertAxis) -> list[tuple[int, ...]]:
    """The experts' rank groups, for which each pipeline stage is divided into ETP x EP x EDP."""
    inner = {"etp": layout.expert_tp, "ep": layout.ep}
    return _groups(layout, inner, {"edp": layout.expert_dp}, axes)


def instance_groups(
    replicas: Sequence[tuple[int, ...]], count: int
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The groups within, and across, `count` optimizer instances of each group of replicas.

    An instance has consecutive replicas, so that it lies on as few nodes as it can.
    """
    size = len(replicas[0]) // count
    within = [ranks[i * size : (i + 1) * size] for ranks in replicas for i in range(count)]
    return within, [ranks[i::size] for ranks in replicas for i in range(size)]


def _groups(
    layout: ParallelConfig, inner: Mapping[str, int], data: Mapping[str, int], axes: Sequence[str]
) -> list[tuple[int, ...]]:
    members, firsts, stride = [0], [0], 1
    outer = {"pp": layout.pp, **data} if layout.use_tp_pp_dp_mapping else {**data, "pp": layout.pp}
    for axis, size in {**inner, **outer}.items():  # from the fastest to the slowest
        steps = range(0, stride * size, stride)
        if axis in axes:
            members = [step + rank for step in steps for rank in members]
        else:
            firsts = [step + rank for step in steps for rank in firsts]
        stride = steps.stop
    return [tuple(first + rank for rank in members) for first in firsts]
