"""Who holds the job up, why, and what it costs."""

from megatron_lite.telemetry.stragglers.detector import Stragglers

__all__ = ["Stragglers"]
