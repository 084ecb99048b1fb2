"""The timings of a job of any size, with chosen faults: input for the straggler diagnosis.

A healthy rank computes for one second a step. Then its groups meet, from the innermost out: each
member waits for the last to arrive, and all of them for the transfer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.ranks import Axis, rank_groups
from megatron_lite.telemetry.stragglers.timings import AXIS_GROUPS, JobTimings

FLOPS = 4e14
TRANSFER_SECONDS = 0.02
RANKS_PER_HOST = 8


@dataclass(frozen=True)
class SimulatedJob:
    layout: ParallelConfig
    noise: float = 0.03  # from step to step
    spread: float = 0.01  # between ranks, for good
    slow_devices: Mapping[int, float] = field(default_factory=dict)  # rank: factor
    slow_data: Mapping[int, float] = field(default_factory=dict)  # rank: seconds
    slow_links: Mapping[tuple[Axis, int], float] = field(default_factory=dict)  # a member: seconds
    stage_work: Mapping[int, float] = field(default_factory=dict)  # stage: factor
    replica_work: Callable[[int], Mapping[int, float]] = lambda step: {}  # replica: factor

    @property
    def hosts(self) -> list[str]:
        return [f"node{rank // RANKS_PER_HOST}" for rank in range(self.layout.world_size)]

    def run(self, steps: int, random: np.random.Generator) -> JobTimings:
        shape = (steps, self.layout.world_size)
        work, data = self._work(steps), np.zeros(shape)
        pace = random.normal(1, self.spread, shape[1]) * random.lognormal(0, self.noise, shape)
        for rank, factor in self.slow_devices.items():
            pace[:, rank] *= factor
        for rank, seconds in self.slow_data.items():
            data[:, rank] = seconds
        now, waits = data + work * pace, {}
        for axis in ("tp", "cp", "pp", "dp"):
            after = self._meet(axis, now)
            now, waits[axis] = after, after - now
        lengths = np.broadcast_to(now.max(axis=1, keepdims=True), shape)
        columns = [FLOPS * work, lengths, work * pace, data, *(waits[axis] for axis in AXIS_GROUPS)]
        return JobTimings(np.array(columns, dtype=np.float32))

    def _work(self, steps: int) -> np.ndarray:
        work = np.ones((steps, self.layout.world_size))
        for stage, factor in self.stage_work.items():
            work[:, rank_groups(self.layout, "tp", "cp", "dp")[stage]] *= factor
        for step in range(steps):
            for replica, factor in self.replica_work(step).items():
                work[step, rank_groups(self.layout, "tp", "cp", "pp")[replica]] *= factor
        return work

    def _meet(self, axis: Axis, arrivals: np.ndarray) -> np.ndarray:
        if getattr(self.layout, axis) == 1:
            return arrivals
        groups = np.array(rank_groups(self.layout, axis))
        transfers = np.full(len(groups), TRANSFER_SECONDS)
        for (slow_axis, member), seconds in self.slow_links.items():
            transfers[(groups == member).any(axis=1) & (slow_axis == axis)] += seconds
        departures = np.empty_like(arrivals)
        departures[:, groups] = (arrivals[:, groups].max(axis=-1) + transfers)[..., None]
        return departures
