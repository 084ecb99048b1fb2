"""Every rank's times over several steps: the input of `diagnose`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.spec.ranks import Axis

AnyArray = NDArray[Any]
Floats = NDArray[np.float32]

# For each parallel axis, the groups whose waits count towards it.
AXIS_GROUPS: Mapping[Axis, tuple[str, ...]] = {
    "tp": ("tp", "kv"),
    "cp": ("cp",),
    "dp": ("dp-cp", "dp-cp-within", "dp-cp-across"),
    "pp": ("pp",),
}
_DENSE_COLUMNS = 4 + len(AXIS_GROUPS)


def step_row(
    flops: float, seconds: float, compute: float, data: float, waits: Mapping[str, float]
) -> list[float]:
    """One rank's FLOPs and times for one step, with the waits summed by parallel axis."""
    links = (sum(waits.get(group, 0.0) for group in groups) for groups in AXIS_GROUPS.values())
    return [flops, seconds, compute, data, *links]


@dataclass(frozen=True)
class JobTimings:
    """A table of step times. Each property is [steps, ranks], in seconds or FLOPs."""

    values: Floats  # [column, step, rank]: those of `step_row`, and then of any `expert_work`

    @classmethod
    def from_rows(cls, ranks: Sequence[Floats]) -> JobTimings:
        """Stack each rank's rows. Skipped steps, which did no work, are left out."""
        values = np.stack(ranks).transpose(2, 1, 0)
        return cls(np.ascontiguousarray(values[:, values[0].any(axis=1)]))

    def followed_by(self, later: JobTimings) -> JobTimings:
        return JobTimings(np.concatenate([self.values, later.values], axis=1))

    def __getitem__(self, steps: slice) -> JobTimings:
        return JobTimings(self.values[:, steps])

    def __len__(self) -> int:
        return self.values.shape[1]

    @property
    def flops(self) -> Floats:
        return self.values[0]

    @property
    def compute(self) -> Floats:
        return self.values[2]

    @property
    def data(self) -> Floats:
        return self.values[3]

    def wait(self, axis: Axis) -> Floats:
        return self.values[4 + list(AXIS_GROUPS).index(axis)]

    @property
    def has_experts(self) -> bool:
        return len(self.values) > _DENSE_COLUMNS

    @property
    def expert_flops(self) -> Floats:
        """The part of `flops` for the tokens that the rank's routed experts received."""
        return self.values[_DENSE_COLUMNS]

    @property
    def other_flops(self) -> Floats:
        return np.maximum(self.flops - self.expert_flops, 0)

    @property
    def expert_excess(self) -> Floats:
        """The rank's share of the FLOPs that its EP group waits for because routing is uneven."""
        return self.values[_DENSE_COLUMNS + 1]

    @property
    def step_seconds(self) -> float:
        """The mean step time. Ranks agree on it, since every step ends in an all-reduce."""
        return float(self.values[1].mean())
