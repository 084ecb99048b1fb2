"""The learning-rate, batch-size and pipeline schedules, as pure functions. Imports no torch."""
