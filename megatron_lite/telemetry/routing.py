"""What is logged about a sparse model's routers: scalars, and `routing` records.

All of it comes from the step's one all-reduce, so nothing here waits for the device.
Shapes: L sparse layers, E experts.
"""

import math

import numpy as np
from numpy.typing import NDArray

from megatron_lite.state import Routing, Step
from megatron_lite.telemetry.metrics_file import MetricsRecord

_RECORD_SPACING = 1.25  # so a million iterations take at most 60 `routing` records


def routing_scalars(routing: Routing | None, per_layer: bool) -> dict[str, float]:
    """One step's scalars, under Megatron's tags. A step with no tokens has none."""
    if routing is None or not routing.assignments:
        return {}
    by_layer = {**routing.losses, "max_expert_load": routing.max_loads} if per_layer else {}
    return routing.metrics | {
        f"moe/{key}_layer_{layer}": value
        for key, values in by_layer.items()
        for layer, value in zip(routing.layers, values, strict=True)
    }


class RoutingRecords:
    """Each expert's tokens over a log window. A record is large, so they come ever more seldom."""

    def __init__(self) -> None:
        self._tokens_LE: NDArray[np.int64] | int = 0
        self._unwritten: MetricsRecord | None = None
        self._written_at = 0

    def add(self, step: Step) -> None:
        # With NaN scores, the top k are the same few experts, which would look like a collapse.
        if step.routing and math.isfinite(step.loss or 0):
            self._tokens_LE = self._tokens_LE + np.array(step.routing.expert_tokens)

    def end_window(self, step: Step) -> MetricsRecord | None:
        """The record of the window that ends at `step`, if one is due."""
        tokens_LE, self._tokens_LE = np.asarray(self._tokens_LE), 0
        if step.routing is None or not tokens_LE.any():
            return None
        self._unwritten = {
            "event": "routing",
            "iteration": step.iteration,
            "layers": step.routing.layers,
            "expert_tokens": tokens_LE.tolist(),
        }
        if step.iteration < _RECORD_SPACING * self._written_at:
            return None
        self._written_at = step.iteration
        return self.take_unwritten()

    def take_unwritten(self) -> MetricsRecord | None:
        """The last window's record, unless it was written already."""
        record, self._unwritten = self._unwritten, None
        return record
