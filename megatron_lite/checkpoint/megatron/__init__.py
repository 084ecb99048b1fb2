"""Megatron's `torch_dist` checkpoints, in and out, with Megatron not installed."""
