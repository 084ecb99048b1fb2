"""Line charts and a heat map as inline SVG, of bounded size however long the run is."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from megatron_lite.analysis.history import Point

COLOURS = 8  # the style sheet's classes c0, c1, ...
_MAX_BINS = 400
_WIDTH, _HEIGHT = 520, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 8, 22


@dataclass(frozen=True)
class ChartLine:
    """One curve. `colour` numbers a class of the style sheet."""

    label: str
    points: Sequence[Point]
    colour: int


@dataclass(frozen=True)
class HeatMapCell:
    """One rectangle of a heat map."""

    row: int
    column: int
    heat: float  # up to 1. Down to -1 is below the norm, and has another colour.
    tooltip: str


@dataclass(frozen=True)
class HeatMapData:
    """The cells and axis labels of a heat map."""

    cells: list[HeatMapCell]
    row_labels: list[str]
    column_labels: list[str]


def format_si(value: float) -> str:
    """Three significant digits, with k, M, G or T for the thousands."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 0.9995 * size <= abs(value) < 999.5 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def line_chart(
    title: str, lines: Sequence[ChartLine], iterations: tuple[int, int], from_zero: bool = False
) -> str:
    """A chart whose x axis spans at least `iterations`. The empty string if there are no points."""
    drawn = [(line, _downsample(line.points)) for line in lines]
    drawn = [(line, points) for line, points in drawn if points]
    if not drawn:
        return ""
    everything = [point for _, points in drawn for point in points]
    values = [point.value for point in everything] + ([0.0] if from_zero else [])
    ends = [*iterations, *(point.end for point in everything)]
    y_ticks, first, last = _ticks(min(values), max(values)), min(ends), max(ends)
    x = _scale(first, last, _LEFT, _WIDTH - _RIGHT)
    y = _scale(y_ticks[0], y_ticks[-1], _HEIGHT - _BOTTOM, _TOP)

    parts = []
    for tick, label in zip(y_ticks, _tick_labels(y_ticks), strict=True):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(_svg_text(_LEFT - 6, y(tick) + 4, label, "end"))
    x_ticks = [t for t in _ticks(first, last) if first <= t <= last and t.is_integer()] or [first]
    for tick, label in zip(x_ticks, _tick_labels(x_ticks), strict=True):
        parts.append(_svg_text(x(tick), _HEIGHT - 5, label, "middle"))
    for line, points in drawn:
        path = " ".join(f"{x(p.end):.1f},{y(p.value):.1f}" for p in points)
        parts.append(f'<g class="c{line.colour % COLOURS}"><polyline points="{path}"/>')
        if len(points) <= 30:
            parts += [
                f'<circle cx="{x(p.end):.1f}" cy="{y(p.value):.1f}" r="2.5">'
                f"<title>iteration {p.end}: {p.value:.6g}</title></circle>"
                for p in points
            ]
        parts.append("</g>")
    entries = [legend_entry(line.colour, line.label) for line, _ in drawn if line.label]
    return _figure(title, _WIDTH, _HEIGHT, parts, entries)


def heat_map(title: str, data: HeatMapData, legend: Sequence[str]) -> str:
    row_labels, column_labels = data.row_labels, data.column_labels
    width, left = 2 * _WIDTH + 40, max(96, 7 * max(map(len, row_labels)))
    # In whole tenths, as they are written, or hairlines would show between cells.
    cell_width = 10 * (width - left - _RIGHT) // len(column_labels) / 10
    cell_height = min(20.0, 3200 // len(row_labels) / 10)
    bottom = _TOP + cell_height * len(row_labels)
    gap = 1 if min(cell_width, cell_height) >= 8 else 0
    parts = [
        f'<rect {_heat_style(cell.heat)} x="{left + cell.column * cell_width:.1f}" '
        f'y="{_TOP + cell.row * cell_height:.1f}" width="{cell_width - gap:.1f}" '
        f'height="{cell_height - gap:.1f}">'
        f"<title>{escape(cell.tooltip)}</title></rect>"
        for cell in data.cells
    ]
    for row in range(0, len(row_labels), math.ceil(16 / cell_height)):
        middle = _TOP + (row + 0.5) * cell_height
        parts.append(_svg_text(left - 6, middle + 4, row_labels[row], "end"))
    for column in range(0, len(column_labels), math.ceil(70 / cell_width)):
        middle = left + (column + 0.5) * cell_width
        parts.append(_svg_text(middle, bottom + 16, column_labels[column], "middle"))
    return _figure(title, width, math.ceil(bottom + _BOTTOM), parts, legend)


def legend_entry(colour: int, label: str) -> str:
    return f'<span><i class="c{colour % COLOURS}"></i>{escape(label)}</span>'


def heat_legend_entry(heat: float, label: str) -> str:
    return f"<span><i {_heat_style(heat)}></i>{escape(label)}</span>"


def _heat_style(heat: float) -> str:
    return f'class="heat{" low" * (heat < 0)}" style="--heat:{abs(heat):.0%}"'


def _figure(title: str, width: int, height: int, parts: list[str], entries: Sequence[str]) -> str:
    legend = f'<p class="legend">{"".join(entries)}</p>' if entries else ""
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg>{legend}</figure>"
    )


def _svg_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _downsample(points: Sequence[Point]) -> list[Point]:
    """Keep each bin's lowest and highest point, so that a one-step spike still shows."""
    drawable = [point for point in points if abs(point.value) < 1e100]
    size = math.ceil(len(drawable) / _MAX_BINS)
    if size <= 2:
        return drawable
    kept = {drawable[0], drawable[-1]}
    for start in range(0, len(drawable), size):
        column = sorted(drawable[start : start + size], key=lambda point: point.value)
        kept |= {column[0], column[-1]}
    return sorted(kept, key=lambda point: point.end)


def _scale(low: float, high: float, start: float, stop: float) -> Callable[[float], float]:
    if high == low:
        return lambda _: (start + stop) / 2
    return lambda value: start + (value - low) / (high - low) * (stop - start)


def _ticks(low: float, high: float) -> list[float]:
    """About six round numbers that enclose the range."""
    span = max(high - low, 1e-4 * max(abs(low), abs(high)), 1e-12)
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(m * power for m in (1, 2, 5, 10, 20) if m * power >= span / 6)
    return [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _tick_labels(ticks: Sequence[float]) -> list[str]:
    labels = [format_si(tick) for tick in ticks]
    if any("e-" in label for label in labels):  # then all get an exponent, as learning rates do
        labels = [re.sub(r"\.?0*e([+-])0?", r"e\1", f"{t:.2e}") if t else "0" for t in ticks]
    return labels if len(set(labels)) == len(labels) else [f"{tick:.6g}" for tick in ticks]
