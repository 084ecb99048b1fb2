"""One self-contained HTML page about one or more runs. It has no script and loads nothing."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from html import escape
from itertools import count
from statistics import median

from megatron_lite.analysis.charts import (
    ChartLine,
    format_si,
    heat_legend_entry,
    heat_map,
    legend_entry,
    line_chart,
)
from megatron_lite.analysis.check import Outcome
from megatron_lite.analysis.comparison import check_drift
from megatron_lite.analysis.expert_load import FULL_COLOUR_LOAD, expert_heat_map
from megatron_lite.analysis.generations import generations_figure
from megatron_lite.analysis.history import REWARDS, History, Series
from megatron_lite.analysis.rank_heat_map import MAX_HEAT_RATIO, describe_baseline, rank_heat_map
from megatron_lite.analysis.straggler_summary import (
    FindingGroup,
    group_findings,
    rank_ranges,
    step_time_breakdown,
)
from megatron_lite.analysis.style import STYLE
from megatron_lite.telemetry.findings import join_first_few

_MAX_FINDINGS = 20
_WALL_TIME = {
    "train_s": "training",
    "startup_s": "start-up",
    "eval_s": "evaluation",
    "checkpoint_s": "checkpoints",
}


def render_report(runs: Mapping[str, History]) -> str:
    """The page's HTML. `runs` maps each run's display name to its history."""
    title = escape(next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs")
    sections = [f"<h1>Training report: {title}</h1>", _overview(runs), _curves(runs)]
    for name, run in runs.items():
        if len(runs) > 1:
            sections.append(f"<h2>{escape(name)}</h2>")
        sections += [_expert_load(run), _breakdown(run), _heat_map(run), _findings(run)]
        sections.append(generations_figure(run))
    body = "\n".join(sections)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Training report: {title}</title>
<style>{STYLE}</style>
</head>
<body>
{body}
</body>
</html>
"""


def _overview(runs: Mapping[str, History]) -> str:
    headings = (
        *("Run", "Status", "Iteration", "Last loss", "Median tokens/s", "Median TFLOP/s/GPU"),
        *("Median MFU", "Wall time", "Goodput"),
    )
    rows = []
    for colour, (name, run) in enumerate(runs.items()):
        wall = run.seconds.get("wall_s")
        figures = (
            run.status or "no summary",
            f"{run.loss.last_iteration:,}",
            f"{run.loss.points[-1].value:.5g}" if run.loss.points else "-",
            _median(run.tokens_per_s, format_si),
            _median(run.tflops, format_si),
            _median(run.mfu, "{:.1%}".format),
            _format_duration(wall) if wall else "-",
            f"{run.seconds.get('train_s', 0) / wall:.1%}" if wall else "-",
        )
        rows.append([legend_entry(colour, name), *map(escape, figures)])
    return f'<div class="card">{_table(headings, rows)}</div>'


def _curves(runs: Mapping[str, History]) -> str:
    edges = [edge for run in runs.values() for point in run.loss.points for edge in point[:2]]
    iterations = min(edges, default=0), max(edges, default=0)

    def chart(title: str, pick: Callable[[History], Series], from_zero: bool = False) -> str:
        lines = [
            ChartLine(name if len(runs) > 1 else "", pick(run).known, colour)
            for colour, (name, run) in enumerate(runs.items())
        ]
        return line_chart(title, lines, iterations, from_zero)

    def unless_zero(title: str, pick: Callable[[History], Series]) -> str:
        is_zero = not any(point.value for run in runs.values() for point in pick(run).known)
        return "" if is_zero else chart(title, pick, from_zero=True)

    # A run's first dataset gets the run's colour. Further datasets get colours that no run uses.
    evaluations, spare = [], len(runs)
    for colour, (name, run) in enumerate(runs.items()):
        for index, (dataset, series) in enumerate(run.evaluations.items()):
            label = f"{name}, {dataset}" if len(runs) > 1 else dataset
            evaluations.append(ChartLine(label, series.known, spare if index else colour))
            spare += bool(index)
    other_keys = dict.fromkeys(key for run in runs.values() for key in run.other_metrics)
    charts = (
        chart("Training loss", lambda run: run.loss),
        line_chart("Validation loss", evaluations, iterations),
        chart("Learning rate", lambda run: run.lr, from_zero=True),
        unless_zero("Gradient norm", lambda run: run.grad_norm),  # it is 0 under --clip-grad 0
        *(
            line_chart(title, _reward_lines(runs, key), iterations)
            for key, title in REWARDS.items()
        ),
        chart("TFLOP/s per GPU", lambda run: run.tflops, from_zero=True),
        chart("Tokens/s", lambda run: run.tokens_per_s, from_zero=True)
        or chart("Seconds per iteration", lambda run: run.step_seconds, from_zero=True),
        chart("Busiest expert's tokens over the mean", lambda run: run.max_expert_load, True),
        unless_zero("Share of tokens dropped", lambda run: run.dropped_token_fraction),
        *(chart(key, partial(_other_metric, key)) for key in other_keys),
    )
    note = ""
    if any(run.has_more_metrics for run in runs.values()):
        note = '<p class="note">The metrics file has more metrics than are drawn here.</p>'
    return f'<div class="pairs">{"".join(charts)}</div>{note}'


def _other_metric(key: str, run: History) -> Series:
    return run.other_metrics.get(key, Series())


def _reward_lines(runs: Mapping[str, History], key: str) -> list[ChartLine]:
    """A run's training curve has the run's colour, and its sets have colours that no run uses."""
    lines, spare = [], count(len(runs))
    for colour, (name, run) in enumerate(runs.items()):
        for (metric, where), series in run.rewards.items():
            if metric == key and series.known:
                label = f"{name}, {where}" if len(runs) > 1 else where
                own = colour if where == "train" else next(spare)
                lines.append(ChartLine(label, series.known, own))
    return lines


def _expert_load(run: History) -> str:
    iteration = run.expert_tokens.last_iteration
    if (table := run.expert_tokens.get(iteration)) is None:
        return ""
    data = expert_heat_map(table)
    legend = [
        heat_legend_entry(-1, f"{1 / FULL_COLOUR_LOAD:g}x or less"),
        heat_legend_entry(0, "the layer's mean"),
        heat_legend_entry(1, f"{FULL_COLOUR_LOAD}x or more"),
    ]
    if len(data.cells) < len(table.tokens):
        legend.append(
            "<span>A cell shows the busiest of its experts; point at it to see it.</span>"
        )
    title = f"Tokens by layer and expert, in the log window that ends at iteration {iteration:,}"
    return heat_map(title, data, legend)


def _breakdown(run: History) -> str:
    wall = {label: run.seconds.get(part, 0.0) for part, label in _WALL_TIME.items()}
    step = step_time_breakdown(run)
    wall_bar = _bar("Where the wall time went", wall, with_durations=True)
    step_bar = _bar("Where a step's time goes, over all ranks", step, with_durations=False)
    return f'<div class="pairs">{wall_bar}{step_bar}</div>'


def _bar(title: str, seconds: Mapping[str, float], with_durations: bool) -> str:
    total = sum(seconds.values())
    if not 0 < total < math.inf:
        return ""
    pieces, keys = [], []
    for colour, (label, part) in enumerate(seconds.items()):
        pieces.append(f'<div class="c{colour}" style="width:{part / total:.2%}"></div>')
        duration = f" ({_format_duration(part)})" if with_durations else ""
        keys.append(legend_entry(colour, f"{label} {part / total:.0%}{duration}"))
    return (
        f'<figure><figcaption>{title}</figcaption><div class="bar">{"".join(pieces)}</div>'
        f'<p class="legend">{"".join(keys)}</p></figure>'
    )


def _heat_map(run: History) -> str:
    data = rank_heat_map(run)
    if data is None:
        return ""
    legend = [
        heat_legend_entry(heat, label)
        for heat, label in (
            (0, f"{describe_baseline(run)}, or less"),
            (0.5, f"{(1 + MAX_HEAT_RATIO) / 2:g}x"),
            (1, f"{MAX_HEAT_RATIO:g}x or more"),
        )
    ]
    if len(data.row_labels) < len(run.hosts):
        legend.append(
            "<span>A row shows the slowest of its ranks; point at a cell to see it.</span>"
        )
    title = "Time in compute and data loading per FLOP, by rank and iteration"
    return heat_map(title, data, legend)


def _findings(run: History) -> str:
    found, drift = group_findings(run), check_drift(run)
    parts = []
    if drift.outcome is Outcome.FAIL:
        parts.append(f"<p>{escape(drift.detail)}.</p>")
    if found:
        headings = (
            *("Cause", "Ranks", "Hosts", "Iterations", "Step time lost, at worst"),
            *("Evidence", "Advice"),
        )
        parts.append(_table(headings, [_finding_row(run, e) for e in found[:_MAX_FINDINGS]]))
    if len(found) > _MAX_FINDINGS:
        parts.append(f'<p class="note">And {len(found) - _MAX_FINDINGS} that cost less.</p>')
    if parts:
        return f'<figure class="alert"><figcaption>Findings</figcaption>{"".join(parts)}</figure>'
    note = "None: no straggler was found."
    if not run.straggler_reports.items():
        note = "Stragglers were not looked for: that needs --log-straggler and --metrics-file."
    return f'<figure><figcaption>Findings</figcaption><p class="note">{note}</p></figure>'


def _finding_row(run: History, group: FindingGroup) -> list[str]:
    finding, first, last = group.worst, group.iterations[0], group.iterations[-1]
    hosts = dict.fromkeys(run.hosts[rank] for rank in finding.ranks if rank in run.hosts)
    cells = (
        finding.cause.replace("_", " "),
        join_first_few(rank_ranges(finding.ranks), 6),
        join_first_few(list(hosts), 6),
        f"{first:,} to {last:,}" if last > first else f"{first:,}",
        f"{finding.lost_fraction:.0%}" if math.isfinite(finding.lost_fraction) else "-",
        finding.evidence,
        finding.advice,
    )
    return [escape(cell) for cell in cells]


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """An HTML table. The cells must already be escaped."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _median(series: Series, show: Callable[[float], str]) -> str:
    return show(median(point.value for point in series.known)) if series.known else "-"


def _format_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"
