"""What a run measures and reports."""
