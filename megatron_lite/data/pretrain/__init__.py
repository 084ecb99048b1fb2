"""Megatron's token stream: from indexed datasets to the samples of each step."""
