"""Estimates of memory and step time, and the layout search behind --dry-run. Imports no torch."""
