"""Logging, timers, the profiler and the straggler detector."""
