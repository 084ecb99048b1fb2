"""The `megatron-lite` commands: argument parsing and process set-up."""
