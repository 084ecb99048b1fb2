"""The heat map of each expert's load, by layer, reduced to what fits on a page."""

import math

import numpy as np

from megatron_lite.analysis.charts import HeatMapCell, HeatMapData
from megatron_lite.analysis.history import ExpertTokens

FULL_COLOUR_LOAD = 4  # times the mean, or that many times less
_MAX_ROWS, _MAX_COLUMNS = 64, 256


def expert_heat_map(table: ExpertTokens) -> HeatMapData:
    """Each expert's tokens over its layer's mean. A cell of several experts shows the busiest."""
    tokens = np.array(table.tokens).reshape(len(table.layers), -1)
    means = tokens.mean(axis=1, keepdims=True)
    loads = np.divide(tokens, means, out=np.zeros_like(tokens), where=means > 0)
    height, width = math.ceil(len(loads) / _MAX_ROWS), math.ceil(loads.shape[1] / _MAX_COLUMNS)
    tops, lefts = range(0, len(loads), height), range(0, loads.shape[1], width)
    cells = []
    for row, top in enumerate(tops):
        for column, left in enumerate(lefts):
            block = loads[top : top + height, left : left + width]
            down, across = divmod(int(block.argmax()), block.shape[1])
            load = float(block[down, across])
            heat = math.log(max(load, 1 / FULL_COLOUR_LOAD), FULL_COLOUR_LOAD)
            tooltip = f"layer {table.layers[top + down]}, expert {left + across}: {load:.2f}x"
            cells.append(HeatMapCell(row, column, min(heat, 1.0), tooltip))
    row_labels = [f"layer {table.layers[top]}" for top in tops]
    return HeatMapData(cells, row_labels, [f"expert {left}" for left in lefts])
