"""Implementations of the linear layers, norms, attention and Adam."""
