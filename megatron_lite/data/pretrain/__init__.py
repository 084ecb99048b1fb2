"""Megatron's pretraining data: from indexed datasets to the samples of each step."""
