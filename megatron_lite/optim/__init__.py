"""Gradient buckets, their reduction, and the update of the weights."""
