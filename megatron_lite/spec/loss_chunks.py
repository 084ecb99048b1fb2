"""How many rows of logits the fused loss holds at a time."""

import math

# Each chunk reads the output matrix twice and rewrites its gradient, so it needs enough rows for
# the arithmetic to outweigh that traffic. A GPU has far more arithmetic for each byte.
CPU_ROWS = 512
GPU_ROWS = 4096
GPU_LOGITS = 2**28


def loss_chunk_rows(targets: int, vocabulary_rows: int, on_gpu: bool) -> int:
    """The size that cuts `targets` into equal chunks within the limit; 1 at the least."""
    limit = _most_rows(vocabulary_rows, on_gpu)
    if targets <= limit:
        return max(1, targets)
    # A multiple of 8 keeps the matrix products on tensor cores.
    return 8 * math.ceil(targets / math.ceil(targets / limit) / 8)


def pair_chunk_rows(vocabulary_rows: int, on_gpu: bool) -> int:
    """The limit for a chunk of whole pairs. It is larger, since rows past it are computed twice."""
    return 2 * _most_rows(vocabulary_rows, on_gpu)


def _most_rows(vocabulary_rows: int, on_gpu: bool) -> int:
    return max(CPU_ROWS, min(GPU_ROWS, GPU_LOGITS // vocabulary_rows)) if on_gpu else CPU_ROWS
