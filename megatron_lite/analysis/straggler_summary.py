"""The straggler reports of a run, reduced to what fits on a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from megatron_lite.analysis.charts import HeatMapCell, HeatMapData
from megatron_lite.analysis.history import History, StragglerReport
from megatron_lite.telemetry.findings import StragglerFinding

MAX_HEAT_RATIO = 1.5  # times the median rank's busy time per FLOP
_MAX_ROWS, _MAX_COLUMNS = 64, 80


@dataclass(frozen=True)
class FindingGroup:
    """All findings with the same cause and ranks: the costliest, and when they were reported."""

    worst: StragglerFinding
    iterations: list[int]


def heat_map_data(history: History) -> HeatMapData | None:
    """Each rank's compute and data-loading time per FLOP, relative to the median rank's.

    Waiting is left out, or the peers of a slow rank would look slow too. Reports that share a
    column are averaged. A row of several ranks shows the slowest, so that one in thousands is
    visible.
    """
    ranks = np.array(sorted(history.hosts), dtype=np.int64)
    reports = [(i, report) for i, report in history.straggler_reports.items() if report.ranks]
    if not reports:
        return None
    rows = np.array_split(np.arange(len(ranks)), min(len(ranks), _MAX_ROWS))
    per_column = math.ceil(len(reports) / _MAX_COLUMNS)
    cells, column_labels = [], []
    for column, start in enumerate(range(0, len(reports), per_column)):
        merged = reports[start : start + per_column]
        ratios = np.stack([_busy_ratios(report, ranks) for _, report in merged])
        means = ratios.sum(0) / np.maximum(np.count_nonzero(ratios, axis=0), 1)
        iteration = merged[-1][0]
        column_labels.append(f"{iteration:,}")
        for row, members in enumerate(rows):
            slowest = members[means[members].argmax()]
            if ratio := float(means[slowest]):
                rank = int(ranks[slowest])
                tooltip = (
                    f"rank {rank} ({history.hosts[rank]}), iteration {iteration}: {ratio:.2f}x"
                )
                heat = min(max((ratio - 1) / (MAX_HEAT_RATIO - 1), 0.0), 1.0)
                cells.append(HeatMapCell(row, column, heat, tooltip))
    return HeatMapData(cells, [f"rank {ranks[members[0]]}" for members in rows], column_labels)


def step_time_breakdown(history: History) -> dict[str, float]:
    """Seconds of compute, data loading and waiting, over all ranks and reports."""
    reports = [report for _, report in history.straggler_reports.items()]
    return {
        "compute": sum(float(_sane_seconds(report.compute_s).sum()) for report in reports),
        "data loading": sum(float(_sane_seconds(report.data_s).sum()) for report in reports),
        "waiting on peers": sum(float(_sane_seconds(report.wait_s).sum()) for report in reports),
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


def _busy_ratios(report: StragglerReport, ranks: NDArray[np.int64]) -> NDArray[np.float64]:
    """Each rank's time per FLOP over the lower median, or 0 for a rank that is absent or idle."""
    busy = _sane_seconds(report.compute_s) + _sane_seconds(report.data_s)
    flops = np.asarray(report.flops)
    working = (busy > 1e-12) & (flops >= 1) & (flops < 1e30)
    ratios = np.zeros(len(ranks))
    if (cost := busy[working] / flops[working]).size:
        typical = np.sort(cost)[(len(cost) - 1) // 2]
        ratios[np.searchsorted(ranks, np.asarray(report.ranks)[working])] = cost / typical
    return ratios


def _sane_seconds(values: Sequence[float]) -> NDArray[np.float64]:
    seconds = np.asarray(values, dtype=np.float64)
    return np.where((seconds > 0) & (seconds < 1e12), seconds, 0.0)
