"""One module for each `megatron-lite` command."""
