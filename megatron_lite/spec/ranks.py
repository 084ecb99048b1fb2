"""Where each rank sits in the layout, and which ranks form its groups: Megatron's order."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config import ParallelConfig

Axis = Literal["tp", "cp", "dp", "pp"]


@dataclass(frozen=True)
class Coordinates:
    tp: int
    cp: int
    dp: int
    pp: int


def coordinates(layout: ParallelConfig, rank: int) -> Coordinates:
    position: dict[str, int] = {}
    for axis in _fastest_first(layout):
        rank, position[axis] = divmod(rank, getattr(layout, axis))
    return Coordinates(**position)


def rank_groups(layout: ParallelConfig, *axes: Axis) -> list[tuple[int, ...]]:
    """The groups of ranks that differ only along `axes`, each ascending, by lowest member."""
    members, firsts, stride = [0], [0], 1
    for axis in _fastest_first(layout):
        steps = range(0, stride * getattr(layout, axis), stride)
        if axis in axes:
            members = [step + rank for step in steps for rank in members]
        else:
            firsts = [step + rank for step in steps for rank in firsts]
        stride = steps.stop
    return [tuple(first + rank for rank in members) for first in firsts]


def _fastest_first(layout: ParallelConfig) -> tuple[Axis, ...]:
    return ("tp", "cp", "pp", "dp") if layout.use_tp_pp_dp_mapping else ("tp", "cp", "dp", "pp")
