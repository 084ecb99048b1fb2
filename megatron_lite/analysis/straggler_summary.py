"""A run's straggler reports, summed up: where the time went, and the findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from megatron_lite.analysis.history import History
from megatron_lite.telemetry.findings import StragglerFinding


@dataclass(frozen=True)
class FindingGroup:
    """All findings with the same cause and ranks: the costliest, and when they were reported."""

    worst: StragglerFinding
    iterations: list[int]


def step_time_breakdown(history: History) -> dict[str, float]:
    """Seconds of compute, data loading and waiting, over all ranks and reports."""
    reports = [report for _, report in history.straggler_reports.items()]
    return {
        "compute": sum(float(sane_seconds(report.compute_s).sum()) for report in reports),
        "data loading": sum(float(sane_seconds(report.data_s).sum()) for report in reports),
        "waiting on peers": sum(float(sane_seconds(report.wait_s).sum()) for report in reports),
    }


def group_findings(history: History) -> list[FindingGroup]:
    """Group the findings by cause and ranks, the costliest group first."""
    seen: dict[tuple[str, tuple[int, ...]], list[tuple[int, StragglerFinding]]] = {}
    for iteration, report in history.straggler_reports.items():
        for finding in report.findings:
            seen.setdefault((finding.cause, finding.ranks), []).append((iteration, finding))
    found = [
        FindingGroup(max((f for _, f in group), key=_lost_fraction), [i for i, _ in group])
        for group in seen.values()
    ]
    return sorted(found, key=lambda group: -_lost_fraction(group.worst) * len(group.iterations))


def rank_ranges(ranks: Sequence[int]) -> list[str]:
    """Join consecutive ranks into ranges, as in ["0-7", "12"]."""
    runs = (
        [rank for _, rank in run]
        for _, run in groupby(enumerate(sorted(set(ranks))), key=lambda item: item[1] - item[0])
    )
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]


def _lost_fraction(finding: StragglerFinding) -> float:
    return finding.lost_fraction if math.isfinite(finding.lost_fraction) else 0.0


def sane_seconds(values: Sequence[float]) -> NDArray[np.float64]:
    """The times as an array, with 0 for any that is unknown or absurd."""
    seconds = np.asarray(values, dtype=np.float64)
    return np.where((seconds > 0) & (seconds < 1e12), seconds, 0.0)
