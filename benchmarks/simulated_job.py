"""Simulated timings of a job of any size, with injected faults, for the straggler diagnosis.

A healthy rank computes for one second a step, and then runs one collective in each of its groups:
TP, CP, PP and DP. A collective ends when its last member has arrived and the transfer is done.
In a sparse model the ranks of an EP group also meet before and after each layer's experts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.ranks import Axis, expert_rank_groups, rank_groups
from megatron_lite.telemetry.stragglers.experts import share_of_excess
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
    # For a step, the load of each layer's EP ranks, with a mean of 1. None is a dense model.
    routing: Callable[[int], Sequence[Sequence[float]]] | None = None
    expert_share: float | Sequence[float] = 0.5  # of the FLOPs, for all stages or for each
    expert_price: float = 1.0  # the time of an expert's FLOP over that of any other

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
        compute, waits, expert_columns = work * slowdown, {}, []
        now = data + compute
        if self.routing:
            other, experts, excess = self._route(work, [self.routing(n) for n in range(steps)])
            now = self._layers(data, other * slowdown, self.expert_price * experts * slowdown)
            experts = experts.sum(axis=0)
            work, compute = other + experts, (other + self.expert_price * experts) * slowdown
            expert_columns = [FLOPS * experts, FLOPS * excess]
        for axis in ("tp", "cp", "pp", "dp"):
            after = self._collective(axis, now)
            now, waits[axis] = after, after - now
        lengths = np.broadcast_to(now.max(axis=1, keepdims=True), shape)
        columns = [FLOPS * work, lengths, compute, data, *(waits[axis] for axis in AXIS_GROUPS)]
        return JobTimings(np.array(columns + expert_columns, dtype=np.float32))

    def _route(self, work: np.ndarray, loads: Sequence[object]) -> tuple[np.ndarray, ...]:
        """Split the work: outside the experts, in each layer's experts, and their excess."""
        layout, share = self.layout, np.empty(self.layout.world_size)
        share[np.array(rank_groups(layout, "tp", "cp", "dp"))] = np.c_[np.ravel(self.expert_share)]
        groups = np.array(expert_rank_groups(layout, "etp", "ep"))
        by_layer = np.array(loads, dtype=float).transpose(1, 0, 2)
        even = (share * work)[:, groups].mean(axis=-1, keepdims=True) / len(by_layer)
        experts, excess = np.empty((2, len(by_layer), *work.shape))
        for result, load in ((experts, by_layer), (excess, share_of_excess(by_layer))):
            result[..., groups] = even * load.repeat(layout.expert_tp, axis=-1)[:, :, None]
        return (1 - share) * work, experts, excess.sum(axis=0)

    def _layers(self, start: np.ndarray, other: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """When each rank finishes its layers, given the seconds that their parts take."""
        now, groups = start.copy(), np.array(expert_rank_groups(self.layout, "etp", "ep"))
        for layer in experts:
            for part in (other / len(experts), layer):
                now[:, groups] = (now + part)[:, groups].max(axis=-1, keepdims=True)
        return now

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
