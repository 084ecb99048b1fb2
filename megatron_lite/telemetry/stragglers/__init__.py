"""Who holds the job up, why, and what it costs."""

from megatron_lite.telemetry.stragglers.detector import StragglerDetector

__all__ = ["StragglerDetector"]
