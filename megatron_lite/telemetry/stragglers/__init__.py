"""The straggler detector: which ranks slow the job down, why, and by how much."""

from megatron_lite.telemetry.stragglers.detector import StragglerDetector

__all__ = ["StragglerDetector"]
