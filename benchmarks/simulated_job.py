"""Simulated timings of a job of any size, with injected faults, for the straggler diagnosis.

A healthy rank computes for one second a step, and then runs one collective in each of its groups:
TP, CP, PP and DP. A collective ends when its last member has arrived and the transfer is done.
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
    noise: float = 0.03  # relative variation from step to step
    spread: float = 0.01  # lasting variation between ranks
    slow_devices: Mapping[int, float] = field(default_factory=dict)  # rank: factor
    slow_data: Mapping[int, float] = field(default_factory=dict)  # rank: seconds
    slow_links: Mapping[tuple[Axis, int], float] = field(default_factory=dict)  # axis, rank: s
    stage_work: Mapping[int, float] = field(default_factory=dict)  # stage: factor
    replica_work: Callable[[int], Mapping[int, float]] = lambda step: {}  # replica: factor

    @property
    def hosts(self) -> list[str]:
        return [f"node{rank // RANKS_PER_HOST}" for rank in range(self.layout.world_size)]

    def run(self, steps: int, random: np.random.Generator) -> JobTimings:
        shape = (steps, self.layout.world_size)
        work, data = self._work(steps), np.zeros(shape)
        slowdown = random.normal(1, self.spread, shape[1]) * random.lognormal(0, self.noise, shape)
        for rank, factor in self.slow_devices.items():
            slowdown[:, rank] *= factor
        for rank, seconds in self.slow_data.items():
            data[:, rank] = seconds
        now, waits = data + work * slowdown, {}
        for axis in ("tp", "cp", "pp", "dp"):
            after = self._collective(axis, now)
            now, waits[axis] = after, after - now
        lengths = np.broadcast_to(now.max(axis=1, keepdims=True), shape)
        columns = [
            FLOPS * work,
            lengths,
            work * slowdown,
            data,
            *(waits[axis] for axis in AXIS_GROUPS),
        ]
        return JobTimings(np.array(columns, dtype=np.float32))

    def _work(self, steps: int) -> np.ndarray:
        work = np.ones((steps, self.layout.world_size))
        for stage, factor in self.stage_work.items():
            work[:, rank_groups(self.layout, "tp", "cp", "dp")[stage]] *= factor
        for step in range(steps):
            for replica, factor in self.replica_work(step).items():
                work[step, rank_groups(self.layout, "tp", "cp", "pp")[replica]] *= factor
        return work

    def _collective(self, axis: Axis, arrivals: np.ndarray) -> np.ndarray:
        if getattr(self.layout, axis) == 1:
            return arrivals
        groups = np.array(rank_groups(self.layout, axis))
        transfers = np.full(len(groups), TRANSFER_SECONDS)
        for (slow_axis, member), seconds in self.slow_links.items():
            transfers[(groups == member).any(axis=1) & (slow_axis == axis)] += seconds
        departures = np.empty_like(arrivals)
        departures[:, groups] = (arrivals[:, groups].max(axis=-1) + transfers)[..., None]
        return departures
