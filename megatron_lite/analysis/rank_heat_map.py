"""The heat map of each rank's speed over a run, reduced to what fits on a page."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from megatron_lite.analysis.charts import HeatMapCell, HeatMapData
from megatron_lite.analysis.history import History, StragglerReport
from megatron_lite.analysis.straggler_summary import sane_seconds

MAX_HEAT_RATIO = 1.5  # times the busy time per FLOP of the stage's median rank
_MAX_ROWS, _MAX_COLUMNS = 64, 80

Floats = NDArray[np.float64]
Ranks = NDArray[np.int64]


def rank_heat_map(history: History) -> HeatMapData | None:
    """Each rank's compute and data-loading time per FLOP, relative to its stage's median rank's.

    Waiting is left out, or the peers of a slow rank would look slow too. Reports that share a
    column are averaged. A row of several ranks shows the slowest, so that one in thousands is
    visible. A rank that is alone in its stage has no peer, and is compared with its own median.
    """
    ranks = np.array(sorted(history.hosts), dtype=np.int64)
    reports = [(i, report) for i, report in history.straggler_reports.items() if report.ranks]
    if not reports:
        return None
    rows = np.array_split(np.arange(len(ranks)), min(len(ranks), _MAX_ROWS))
    own_medians = _own_medians([report for _, report in reports], ranks)
    stage_of = _stages_by_rank(reports[-1][1])
    per_column = math.ceil(len(reports) / _MAX_COLUMNS)
    cells, column_labels = [], []
    for column, start in enumerate(range(0, len(reports), per_column)):
        merged = reports[start : start + per_column]
        ratios = np.stack([_busy_ratios(report, ranks, own_medians) for _, report in merged])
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
    firsts = (int(ranks[members[0]]) for members in rows)
    row_labels = [
        f"stage {stage_of[r]}, rank {r}" if r in stage_of else f"rank {r}" for r in firsts
    ]
    return HeatMapData(cells, row_labels, column_labels)


def describe_baseline(history: History) -> str:
    """What the heat map compares a rank with, for its legend."""
    stages = history.straggler_reports.items()[-1][1].stages
    if stages is None:
        return "as the median rank"
    alone = len(set(stages)) == len(stages)
    return "as the rank's own median" if alone else "as the median rank of its pipeline stage"


def _stages_by_rank(report: StragglerReport) -> dict[int, int]:
    """Empty where there is no pipeline, or the record does not say."""
    stages = report.stages or ()
    return dict(zip(report.ranks, stages, strict=True)) if any(stages) else {}


def _busy_ratios(report: StragglerReport, ranks: Ranks, own_medians: Floats) -> Floats:
    """Each rank's time per FLOP over its stage's lower median; 0 for one that is absent or idle."""
    costs, places = _costs(report), np.searchsorted(ranks, report.ranks)
    stages = np.asarray(report.stages) if report.stages else np.zeros(len(costs))
    ratios = np.zeros(len(ranks))
    for stage in np.unique(stages[costs > 0]):
        members = stages == stage
        typical = own_medians[places[members]] if members.sum() == 1 else _median(costs[members])
        ratios[places[members]] = costs[members] / typical
    return ratios


def _own_medians(reports: Sequence[StragglerReport], ranks: Ranks) -> Floats:
    """Each rank's lower median time per FLOP over the run, where it is alone in its stage."""
    costs: dict[int, list[float]] = {}
    for report in reports:
        stages = report.stages or [0] * len(report.ranks)
        alone = {stage for stage, size in Counter(stages).items() if size == 1}
        if alone:
            for rank, stage, cost in zip(report.ranks, stages, _costs(report), strict=True):
                if stage in alone and cost:
                    costs.setdefault(rank, []).append(cost)
    return np.array([median_low(costs.get(rank, [0.0])) for rank in ranks.tolist()])


def _costs(report: StragglerReport) -> Floats:
    """Each rank's busy seconds per FLOP, or 0 where it did no work."""
    busy = sane_seconds(report.compute_s) + sane_seconds(report.data_s)
    flops = np.asarray(report.flops)
    working = (busy > 1e-12) & (flops >= 1) & (flops < 1e30)
    return np.divide(busy, flops, out=np.zeros(len(busy)), where=working)


def _median(costs: Floats) -> float:
    working = np.sort(costs[costs > 0])
    return float(working[(len(working) - 1) // 2])
