"""Keeps watch over a run: stops it on request, and names the rank that hangs or fails."""
