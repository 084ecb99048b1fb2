"""Attention kernels over packed sequences, and the choice among them."""
